"""The agent's first moments. They import almost nothing, so that the first job's forkserver,
which the starter may describe, loads beside the agent and not after it."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import gc
import marshal
import os
import sys

from farside.node.agent.forkserver_process import Spawned


def main() -> None:
    gc.disable()
    home = sys.argv[-1]
    listener, hint, *locks = map(int, sys.argv[1:-1])
    for descriptor in (listener, hint, *locks):
        os.set_inheritable(descriptor, False)
    # Jobs inherit from here, and must not find signals as the agent's starter had them.
    _signal.pthread_sigmask(_signal.SIG_SETMASK, [])
    for number in _signal.valid_signals() - {_signal.SIGPIPE, _signal.SIGXFSZ}:
        if _signal.getsignal(number) == _signal.SIG_IGN:
            _signal.signal(number, _signal.SIG_DFL)
    os.umask(0o077)
    with open(hint, "rb") as file:
        wanted = file.read()
    first = Spawned(*marshal.loads(wanted)) if wanted else None

    from farside.node.agent.server import serve

    gc.enable()
    serve(home, listener, first)
