"""The ways to reach a machine: the system's OpenSSH, and none at all."""

from __future__ import annotations

import hashlib
import os
import re
import shlex
import subprocess
import sys
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import IO

from farside.model.errors import SpecError, TargetError, Unreachable
from farside.node.runner.launch import outer_environment
from farside.state.home import runtime_folder

_PYTHONS = ("python3", *(f"python3.{minor}" for minor in range(14, 8, -1)), "python")
_NO_PYTHON = "farside found no Python"
# One line with no `!`, which every login shell passes on unchanged between single quotes.
_FIND_PYTHON = (
    'p=$1; shift; for p in "$p" ' + " ".join(_PYTHONS) + "; do "
    'case $p in "~/"*) p=$HOME/${p#??};; esac; '
    '"$p" -ISc "import sys;sys.exit(sys.version_info<(3,9))" 2>/dev/null && exec "$p" -Ic "$@"; '
    f"done; echo {_NO_PYTHON} >&2; exit 1"
)
_ADDRESS = r"(?:(\w[\w.@\\+-]*)@)?(\w[\w.-]*|\[[\w:.%]+\])(?::(\d{1,5}))?"
# What a user's configuration may hold that would spoil a command or hide why it failed, and the
# value to use instead. Older versions of ssh lack some, so each is set only where it is met.
_OVERRIDDEN = {
    "loglevel SILENT": "ERROR",
    "permitlocalcommand yes": "no",
    "sessiontype none": "default",
    "stdinnull yes": "no",
    "forkafterauthentication yes": "no",
}
_NEEDS_THE_USER = r"Permission denied \(|Host key verification failed|Too many authentication"
_OF_THE_MACHINE = (
    r"PATH|LD_\w+|HOME|USER|LOGNAME|SHELL|LANG|LC_\w+|TZ|CONDA_\w+|VIRTUAL_ENV|CUDA_HOME|MODULE\w+|"
    r"LMOD\w+|LOADEDMODULES|_LMFILES_|XDG_CACHE_HOME|HF_HOME|"
    r"KRB5CCNAME|FARSIDE_SCOPE|(?i:\w+_proxy)|SSL_CERT_\w+|PIP_\w+|APPTAINER_\w+"
)


def last_line(said: str) -> str:
    return said.strip().rpartition("\n")[2].strip().rstrip(".") or "it said nothing"


def _started(shell: Ssh | Here, program: str, stderr: IO[bytes]) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        shell.python(program),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=stderr,
        env=shell.environment(),
        start_new_session=True,  # Ctrl-C is to cancel the job, for which this is needed.
    )


@dataclass(frozen=True)
class Ssh:
    name: str  # [user@]host[:port]
    config: str | None = None
    interpreter: str | None = None  # To try first.

    def __post_init__(self) -> None:
        if not (found := re.fullmatch(_ADDRESS, self.name)) or int(found[3] or 22) >= 2**16:
            raise SpecError(f"{self.name!r} is not a host; write it like gpu1 or me@gpu1:2222.")

    @cached_property
    def _words(self) -> list[str]:
        """Up to the host's name. The user's own shared connection is used, if they have one."""
        ((user, _, port),) = re.findall(_ADDRESS, self.name)
        words = ["ssh", *(["-F", os.path.expanduser(self.config)] if self.config else [])]
        words += ["-l", user] if user else []
        words += ["-p", port] if port else []
        try:
            told = subprocess.run([*words, "-G", self._host], capture_output=True, errors="replace")
        except OSError:
            raise TargetError("There is no `ssh` on the PATH; install OpenSSH.") from None
        if told.returncode:
            raise TargetError(f"ssh's configuration is wrong: {last_line(told.stderr)}.")
        given = dict(line.partition(" ")[::2] for line in told.stdout.splitlines())
        # ssh's own %C is the same for two machines that have one address behind different proxies.
        route = [given.get(name) for name in ("proxyjump", "proxycommand")]
        proxy = f"-{hashlib.sha256(repr(route).encode()).hexdigest()[:8]}" * any(route)
        ours = {
            "ControlPath": (f"{runtime_folder()}/ssh-%C{proxy}", None),
            "ControlPersist": ("30m", "no"),
            "ConnectTimeout": ("10", "none"),
            "ServerAliveInterval": ("10", "0"),
        }
        unset = {
            n: value for n, (value, default) in ours.items() if given.get(n.lower()) == default
        }
        settings = {**unset, "ControlMaster": "auto", "RemoteCommand": "none"}
        for line in filter(_OVERRIDDEN.__contains__, told.stdout.splitlines()):
            settings[line.partition(" ")[0]] = _OVERRIDDEN[line]
        return [*words, *(f"-o{name}={value}" for name, value in settings.items())]

    @property
    def _host(self) -> str:
        return str(re.findall(_ADDRESS, self.name)[0][1]).strip("[]")

    def python(self, program: str, *words: str, terminal: bool = False) -> Sequence[str]:
        command = ["sh", "-c", _FIND_PYTHON, "sh", self.interpreter or "false", program, *words]
        options = ["-t" if terminal else "-T", "-oBatchMode=yes", "-oClearAllForwardings=yes"]
        return [*self._words, *options, self._host, shlex.join(command)]

    start = _started

    def environment(self) -> dict[str, str]:
        return {**os.environ, "SSH_ASKPASS_REQUIRE": "never"}  # A jump host's ssh would ask.

    def tunnel(self, address: str, port: str) -> Sequence[str] | None:
        return [*self._words, "-oBatchMode=yes", "-W", f"[{address}]:{port}", self._host]

    def diagnose(self, said: str) -> None:
        if _NO_PYTHON in said:
            raise TargetError(
                f"{self.name} has no Python 3.9 or later on its PATH; name one in the target's "
                "`python`."
            )
        if "Traceback" in said:
            raise TargetError(f"farside could not start on {self.name}: {last_line(said)}.")
        if "IDENTIFICATION HAS CHANGED" in said:
            raise TargetError(
                f"The host key of {self.name} has changed; ask its administrator why, then follow "
                f"what `ssh {self._host}` says."
            )
        if not (refusal := re.search(f"(?m)^.*({_NEEDS_THE_USER}).*$", said)):
            cause = re.search(r"(?m)^ssh: .*$", said)
            raise Unreachable(
                f"{self.name} cannot be reached: {last_line(cause[0] if cause else said)}."
            )
        if "Session open refused by peer" in said:  # So ssh tried a connection of its own.
            raise Unreachable(
                f"The shared connection to {self.name} has as many sessions as the server allows "
                "(MaxSessions), and another would need you to log in; end some that use it."
            )
        login = [*self._words, self._host, "true"]
        if not (os.isatty(0) and os.isatty(2)) or not _one_prompt(login):
            raise TargetError(
                f"{self.name} needs you to log in ({last_line(refusal[0])}). Open the connection "
                f"in a terminal, and farside will share it: {shlex.join(login)}"
            )


_prompting = threading.Lock()


def _one_prompt(login: Sequence[str]) -> bool:
    """Whether logging in has left a connection to share."""
    with _prompting:
        subprocess.run(login, stdout=subprocess.DEVNULL)
    return not subprocess.run([*login[:-2], "-Ocheck", login[-2]], capture_output=True).returncode


@dataclass(frozen=True)
class Here:
    """This machine, with only those variables that describe the machine."""

    home: str
    variables: str  # Matches the names of any further ones, such as a scheduler's.
    name: str = "this machine"

    def python(self, program: str, *words: str, terminal: bool = False) -> Sequence[str]:
        return [sys.executable, "-Ic", program, *words]

    start = _started

    def environment(self) -> dict[str, str]:
        pattern = f"{_OF_THE_MACHINE}|{self.variables}"
        kept = {n: v for n, v in outer_environment().items() if re.fullmatch(pattern, n)}
        return {**kept, "FARSIDE_HOME": self.home}

    def tunnel(self, address: str, port: str) -> Sequence[str] | None:
        return None

    def diagnose(self, said: str) -> None:
        raise TargetError(f"farside could not start its helper: {last_line(said)}.")
