"""Which forkserver suits a job."""

from __future__ import annotations

import re
import sys
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from farside.model.spec import JobSpec
from farside.node.function.fork_safety import IMPORT_TIME_VARIABLES
from farside.node.machine import LINUX
from farside.node.runner.launch import python_command, startup_variables
from farside.state.home import Home

BARE_PYTHON = (sys.executable, "-I", "-S")
# These differ from one command to the next, and no library reads them as it is imported.
_VOLATILE = ("_", "PWD", "OLDPWD", "SHLVL", "COLUMNS", "LINES", "PYTEST_CURRENT_TEST")
_READ_AT_START = rf"^(?:PYTHON|LD_|MALLOC_|LC_|LANG$|TZ$|TMPDIR$)|{IMPORT_TIME_VARIABLES}"


class ForkserverKey(NamedTuple):
    """All that goes into a forkserver before it forks. Jobs share one only if this is equal.

    One with no environment is bare: it has the agent's, and its jobs execute a program.
    """

    python: tuple[str, ...]
    environment: frozenset[tuple[str, str]] | None = None
    library_path: tuple[str, ...] = ()
    libraries: frozenset[str] = frozenset()
    cores: tuple[int, ...] = ()  # Libraries size their thread pools by these.

    @property
    def warm(self) -> bool:
        return self.environment is not None

    def process(self, home: Home) -> tuple[list[str], dict[str, str] | None]:
        command = python_command(self.python, "farside.node.agent.forkserver", home.path)
        return command, None if self.environment is None else dict(self.environment)


def forkserver_key(
    spec: JobSpec, python: Sequence[str] | None, environment: Mapping[str, str], cores: int
) -> ForkserverKey:
    """For a command, or for a function from `python`, before any libraries are chosen."""
    # macOS's own libraries break in a fork, and a module may read a secret as it is imported.
    unsafe = not LINUX or (spec.secrets and spec.named_preloads)
    # A forkserver is started with no secrets, and these would come too late.
    too_late = any(re.search(_READ_AT_START, name) for name in spec.secrets)
    if not python or spec.preload is False or unsafe or too_late:
        return ForkserverKey(BARE_PYTHON)
    variables = {**environment, **startup_variables(spec, cores)}
    for name in (*_VOLATILE, *spec.secrets):
        variables.pop(name, None)
    return ForkserverKey(tuple(python), frozenset(variables.items()))
