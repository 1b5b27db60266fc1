"""The surroundings that a job gets from the user's login on the machine where it is queued."""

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

from farside.model.errors import TargetError
from farside.node.runner.launch import SubmitContext
from farside.node.runner.rlimits import own_rlimits

_OF_ONE_LOGIN = r"SSH_\w+|XDG_SESSION_\w+|_|SHLVL|(OLD)?PWD|REMOTEHOST"


@cache
def environment_after(setup: str) -> dict[str, str]:
    """The variables of this login, once a target's `setup` lines have run."""
    environment = dict(os.environ)
    if setup:
        dump = "import json, os; print(); print(json.dumps(dict(os.environ)))"
        script = f'set -e; {setup}\nexec {shlex.quote(sys.executable)} -I -S -c "{dump}"'
        shell = [shutil.which("bash") or "sh", "-l", "-c", script, "setup"]
        reply = subprocess.run(
            shell, stdin=subprocess.DEVNULL, capture_output=True, errors="replace"
        )
        last = reply.stdout.strip().rpartition("\n")[2]
        if reply.returncode or not last.startswith("{"):
            cause = reply.stderr.strip().rpartition("\n")[2] or f"status {reply.returncode}"
            raise TargetError(f"The target's `setup` lines failed ({cause}); mend them.")
        environment = json.loads(last)
    return {n: value for n, value in environment.items() if not re.fullmatch(_OF_ONE_LOGIN, n)}


def from_here(given: SubmitContext, environment: Mapping[str, str]) -> SubmitContext:
    """`given` has no variables but the secrets."""
    merged = {**environment, **given.environment}
    return given._replace(environment=merged, rlimits=own_rlimits())
