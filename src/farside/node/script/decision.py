"""Which commands may start warm, and with which libraries imported. All of it is pure.

The rule is that importing ahead must not matter. So it covers only the tested libraries that a
script imports before it does anything else, and any doubt means a cold start.
"""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from farside.model.record import Record

_PYTHON_NAME = r"python(3(\.\d+)?)?"
# The PYTHON variables that a forkserver can have in place of its jobs. Any other changes how Python
# starts or ends, as PYTHONINSPECT does, or reports on the imports.
_HARMLESS_PYTHON_VARIABLES = (
    "PYTHONBREAKPOINT",
    "PYTHONDONTWRITEBYTECODE",
    "PYTHONFAULTHANDLER",
    "PYTHONHASHSEED",
    "PYTHONIOENCODING",
    "PYTHONNOUSERSITE",
    "PYTHONPATH",
    "PYTHONSTARTUP",
    "PYTHONUNBUFFERED",
    "PYTHONUTF8",
    "PYTHONWARNINGS",
)
# PyTorch opens this file as it is imported, from the working directory.
_LOG_FILE_VARIABLE = "TORCH_LOGS_OUT"
# These have a tool, such as a profiler, follow each process from its start.
_TOOL_VARIABLES = r"LD_(PRELOAD|AUDIT|DEBUG|PROFILE)|COVERAGE_PROCESS_|COV_CORE_"


class ScriptCommand(NamedTuple):
    """A command of the form `python SCRIPT.py ...` or `python -m MODULE ...`."""

    python: str
    target: str  # The script's path or the module's name.
    is_module: bool
    arguments: Sequence[str]


def script_command(words: Sequence[str]) -> ScriptCommand | None:
    """The parts of a command that runs a script or a module, with no flag for Python but `-u`."""
    python, *rest = words
    if not re.fullmatch(_PYTHON_NAME, os.path.basename(python)):
        return None
    if rest[:1] == ["-u"]:  # A job's streams are unbuffered anyway.
        rest = rest[1:]
    if len(rest) > 1 and rest[0] == "-m":
        return ScriptCommand(python, target=rest[1], is_module=True, arguments=rest[2:])
    if rest and rest[0].endswith(".py") and not rest[0].startswith("-"):
        return ScriptCommand(python, target=rest[0], is_module=False, arguments=rest[1:])
    return None


def job_may_start_warm(record: Record, *, in_container: bool, in_allocation: bool) -> bool:
    """Whether a job's options let its script start warm."""
    spec = record.spec
    if in_container or spec.distributed:  # Another program starts its Python.
        return False
    if record.interaction:  # Python asks only as it starts what kind of file its stdin is.
        return False
    if in_allocation:  # It ends with its job, unless it is kept warm.
        return bool(spec.keep_warm)
    return spec.keep_warm != 0


def variables_allow_warm_start(variables: Mapping[str, str]) -> bool:
    """Whether a Python with these variables is the same wherever and whenever it was started."""
    if not variables.get("PYTHONUNBUFFERED"):  # Its buffering then depends on its terminal.
        return False
    library_folders = filter(None, variables.get("LD_LIBRARY_PATH", "").split(os.pathsep))
    if not all(map(os.path.isabs, library_folders)):
        return False
    names = [name for name, value in variables.items() if value]
    return not any(map(_needs_own_start, names))


def _needs_own_start(variable: str) -> bool:
    if re.match(r"PYTHON[A-Z]", variable):
        return variable not in _HARMLESS_PYTHON_VARIABLES
    return variable == _LOG_FILE_VARIABLE or bool(re.match(_TOOL_VARIABLES, variable))
