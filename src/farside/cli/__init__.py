"""The `farside` command. A process loads only the command that it runs."""

from __future__ import annotations

import gc
import sys

# Nearly all that imports make is kept, so a collection among them is in vain. This is more
# objects than a command's imports make; Python's own threshold is 700 or 2,000.
_OBJECTS_BETWEEN_COLLECTIONS = 100_000


def main() -> None:
    """Carry out this process's command line, and end the process."""
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    from farside.cli.exiting import errors_as_exits, without_teardown

    words = sys.argv[1:]
    with without_teardown():
        if _is_run_without_flags(words):  # Then there is nothing for click to parse.
            from farside.cli.submitting import given_task, run_task

            command = tuple(words[1:])
            with errors_as_exits():
                run_task(given_task(command, {}), command, detach=False)
        else:
            from farside.cli.commands import root

            root(prog_name="farside")


def _is_run_without_flags(words: list[str]) -> bool:
    """Whether a line is `run COMMAND...`. Any flags after the command's first word are its own."""
    return len(words) > 1 and words[0] == "run" and not words[1].startswith("-")
