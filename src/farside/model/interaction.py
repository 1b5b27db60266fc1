"""How a job's user takes part in it: through its stdin, a terminal, or Jupyter."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from typing import NamedTuple

PIPE = "pipe"
TERMINAL = "terminal"
JUPYTER = "jupyter"

NOTEBOOKS = "**/*.ipynb"  # Added to the outputs of Jupyter in a copy of the project.

LINGER = 600.0  # Seconds for which a job waits for a user who has gone, unless it says otherwise.
JUPYTER_LINGER = 3600.0

_SHELL = r"(ba|da|z|k|fi|t?c)?sh"
_PYTHON = r"i?python[\d.]*"
_DEBUGGERS = ("pdb", "ipdb")
_FLAGS_THAT_RUN_NOTHING = {"-i", "-l", "-u", "-q", "--login", "--norc", "--noprofile"}


class Interaction(NamedTuple):
    """What a job that needs its user records about that."""

    kind: str  # PIPE, TERMINAL or JUPYTER.
    linger: float  # Seconds with nobody attached, after which the job is ended.
    # These describe the user's terminal as of the submit.
    term: str = ""
    columns: int = 0
    rows: int = 0


def _is_bare(command: Sequence[str], program: str) -> bool:
    """Whether a command is one of some programs, and gives that nothing to run."""
    if not command or not re.fullmatch(program, os.path.basename(command[0])):
        return False
    return _FLAGS_THAT_RUN_NOTHING.issuperset(command[1:])


def is_bare_shell(command: Sequence[str]) -> bool:
    return _is_bare(command, _SHELL)


def _is_bare_debugger(command: Sequence[str]) -> bool:
    """Whether a command is `python -m pdb SCRIPT`, with no commands of its own for pdb."""
    if len(command) < 4 or not re.fullmatch(_PYTHON, os.path.basename(command[0])):
        return False
    _, flag, module, first_argument, *_ = command
    has_commands = first_argument.startswith("-") and first_argument != "-m"
    return flag == "-m" and module in _DEBUGGERS and not has_commands


def only_reads_stdin(command: Sequence[str]) -> bool:
    """Whether a command is a shell, a Python or a debugger that does only what it reads."""
    return is_bare_shell(command) or _is_bare(command, _PYTHON) or _is_bare_debugger(command)
