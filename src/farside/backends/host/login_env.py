"""The variables and limits that a job gets from the user's login where it is queued."""

from __future__ import annotations

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Mapping
from functools import cache

from farside.model.debug_log import debug
from farside.model.errors import TargetError
from farside.node.runner.launch import SubmitContext
from farside.node.runner.rlimits import own_rlimits

# The variables that describe one login session, which a job outlasts.
_SESSION_VARIABLES = r"SSH_\w+|XDG_SESSION_\w+|_|SHLVL|(OLD)?PWD|REMOTEHOST"
# The first `print` ends any line that the user's own commands have left open.
_PRINT_VARIABLES = "import json, os; print(); print(json.dumps(dict(os.environ)))"


@cache
def environment_after(setup: str) -> dict[str, str]:
    """The variables of this login, once a target's `setup` lines have run."""
    variables = _run_setup(setup) if setup else os.environ
    return {
        name: value
        for name, value in variables.items()
        if not re.fullmatch(_SESSION_VARIABLES, name)
    }


def _run_setup(setup: str) -> Mapping[str, str]:
    """Run lines in a login shell, and return the variables that they leave."""
    debug("running the target's `setup` lines in a login shell")
    script = f'set -e; {setup}\nexec {shlex.quote(sys.executable)} -I -S -c "{_PRINT_VARIABLES}"'
    shell = shutil.which("bash") or "sh"
    reply = subprocess.run(
        [shell, "-l", "-c", script, "setup"],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        errors="replace",
    )
    printed = _last_line(reply.stdout)
    if reply.returncode or not printed.startswith("{"):
        cause = _last_line(reply.stderr) or f"status {reply.returncode}"
        raise TargetError(f"The target's `setup` lines failed ({cause}); mend them.")
    variables: Mapping[str, str] = json.loads(printed)
    return variables


def _last_line(output: str) -> str:
    return output.strip().rpartition("\n")[2]


def with_login_context(given: SubmitContext, environment: Mapping[str, str]) -> SubmitContext:
    """A far submitter's context, with this machine's `environment` and this process's limits.

    `given` has no variables but the secrets.
    """
    merged = {**environment, **given.environment}
    return given._replace(environment=merged, rlimits=own_rlimits())
