"""How the command's process ends: the status for each error, and a quick exit."""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
import threading
from collections.abc import Iterator

from farside.model.errors import Error
from farside.model.status import EXIT_REFUSED

# As a shell reports a program that these signals killed: 128 + SIGINT, and 128 + SIGPIPE.
_EXIT_INTERRUPTED = 130
_EXIT_BROKEN_PIPE = 141


@contextlib.contextmanager
def errors_as_exits() -> Iterator[None]:
    """Turn a command's errors into messages and exit statuses.

    A job's own exit statuses pass through, so all refusals share one.
    """
    try:
        yield
    except KeyboardInterrupt:
        sys.exit(_EXIT_INTERRUPTED)
    except BrokenPipeError:
        # Python flushes stdout as it exits, and would complain of the pipe again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(_EXIT_BROKEN_PIPE)
    except (Error, OSError) as problem:
        from farside.client.console import say

        say(str(problem))
        sys.exit(EXIT_REFUSED)


@contextlib.contextmanager
def without_teardown() -> Iterator[None]:
    """At a `sys.exit`, end the process without freeing its objects, which takes as long as a job.

    As at any exit, threads are waited for, exit handlers run, and the streams are flushed.
    """
    try:
        yield
    except SystemExit as ending:
        if not isinstance(ending.code, int):
            raise
        threading._shutdown()  # type: ignore[attr-defined]
        atexit._run_exitfuncs()
        if not _flush_streams():
            raise  # Python's own exit reports that.
        os._exit(ending.code)


def _flush_streams() -> bool:
    """Flush stdout and stderr, and return whether that worked."""
    try:
        for stream in (sys.stdout, sys.stderr):
            if stream is not None:
                stream.flush()
    except (OSError, ValueError):
        return False
    return True
