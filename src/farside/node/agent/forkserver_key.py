"""Which forkserver suits a job."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from farside.model.spec import JobSpec
from farside.node.boot.sitecustomize import FORKSERVER_VARIABLE
from farside.node.function.fork_safety import READ_AT_START
from farside.node.gpus.tools import driver_paths
from farside.node.isolation.cgroup import ceiling_prefix
from farside.node.machine import LINUX
from farside.node.runner.launch import ROOT, python_command, startup_variables
from farside.state.home import Home

BARE_PYTHON = (sys.executable, "-I", "-S")
# These differ from one command to the next, and no library reads them as it is imported.
_VOLATILE = ("_", "PWD", "OLDPWD", "SHLVL", "COLUMNS", "LINES", "PYTEST_CURRENT_TEST")
_SCRIPT_FORKSERVER = "farside.node.agent.script_forkserver"
GIVEN_PYTHONPATH = "FARSIDE_GIVEN_PYTHONPATH"  # What that puts back once it has started.


class ForkserverKey(NamedTuple):
    """All that goes into a forkserver before it forks. Jobs share one only if this is equal.

    One with no environment is bare: it has the agent's, and its jobs execute a program.
    """

    python: tuple[str, ...]
    environment: frozenset[tuple[str, str]] | None = None
    library_path: tuple[str, ...] = ()
    libraries: frozenset[str] = frozenset()
    cores: tuple[int, ...] = ()  # Libraries size their thread pools by these.
    script_imports: tuple[str, ...] = ()  # Only for scripts: all that it imports, in order.

    @property
    def warm(self) -> bool:
        return self.environment is not None

    def process(self, home: Home) -> tuple[list[str], dict[str, str] | None]:
        """The command and the environment that start it, as a plain tuple for `marshal`."""
        python = [*ceiling_prefix(home), *self.python]
        if not self.script_imports:
            environment = None if self.environment is None else dict(self.environment)
            return python_command(python, "farside.node.agent.forkserver", home.path), environment
        variables = dict(self.environment or ())
        if "PYTHONPATH" in variables:
            variables[GIVEN_PYTHONPATH] = variables["PYTHONPATH"]
        variables["PYTHONPATH"] = os.pathsep.join([f"{ROOT}/farside/node/boot", *self.library_path])
        variables[FORKSERVER_VARIABLE] = _SCRIPT_FORKSERVER
        # ROOT is among the words so that `farside gc` sees it to be in use.
        return [*python, "-m", _SCRIPT_FORKSERVER, ROOT, home.path], variables


def _can_start_warm(spec: JobSpec) -> bool:
    if spec.preload is False:
        return False
    if not LINUX:  # macOS's own libraries break in a fork.
        return False
    # A forkserver is started with no secrets. Those would come too late for a module of the user's
    # choice, which may read one as it is imported, and so would any that is read at the start.
    if spec.secrets and spec.named_preloads:
        return False
    return not any(re.search(READ_AT_START, name) for name in spec.secrets)


def forkserver_key(
    spec: JobSpec, python: Sequence[str] | None, environment: Mapping[str, str], cores: int
) -> ForkserverKey:
    """A job's key before any libraries are chosen. `python` is None for a cold start."""
    if not python or not _can_start_warm(spec):
        return ForkserverKey(BARE_PYTHON)
    variables = {**environment, **startup_variables(spec, cores)}
    if spec.resources.gpus:  # The loader reads its path only as a process starts.
        variables.update(driver_paths(variables))
    for name in (*_VOLATILE, *spec.secrets):
        variables.pop(name, None)
    return ForkserverKey(python=tuple(python), environment=frozenset(variables.items()))
