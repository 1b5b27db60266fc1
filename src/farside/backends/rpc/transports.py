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
from dataclasses import dataclass, field
from functools import cached_property
from typing import IO, NamedTuple

from farside.backends.patience import prompting
from farside.backends.rpc import far_python
from farside.model.debug_log import debug
from farside.model.errors import SpecError, TargetError, Unreachable
from farside.node.runner.launch import outer_environment
from farside.state.home import runtime_folder

_ADDRESS = (
    r"(?:(?P<user>\w[\w.@\\+-]*)@)?"
    r"(?P<host>\w[\w.-]*|\[[\w:.%]+\])"
    r"(?::(?P<port>\d{1,5}))?"
)
_HIGHEST_PORT = 65535

# Each setting that farside gives unless the user has, with what `ssh -G` prints if they have not.
_UNSET = {
    "ControlPath": None,
    "ControlPersist": "no",
    "ConnectTimeout": "none",
    "ServerAliveInterval": "0",
}
# What a user's configuration may hold that would spoil a command or hide why it failed, and the
# value to use instead. Older versions of ssh lack some, so each is set only where it is met.
_OVERRIDDEN = {
    "loglevel SILENT": "ERROR",
    "permitlocalcommand yes": "no",
    "sessiontype none": "default",
    "stdinnull yes": "no",
    "forkafterauthentication yes": "no",
}
_LOGIN_REFUSED = r"Permission denied \(|Host key verification failed|Too many authentication"
_MACHINE_VARIABLES = (
    r"PATH|LD_\w+|HOME|USER|LOGNAME|SHELL|LANG|LC_\w+|TZ|CONDA_\w+|VIRTUAL_ENV|CUDA_HOME|MODULE\w+|"
    r"LMOD\w+|LOADEDMODULES|_LMFILES_|XDG_CACHE_HOME|HF_HOME|"
    r"KRB5CCNAME|FARSIDE_SCOPE|(?i:\w+_proxy)|SSL_CERT_\w+|PIP_\w+|WORK|SCRATCH|"
    r"(APPTAINER|SINGULARITY|ENROOT)_\w+"
)

_prompting = threading.Lock()  # Held while ssh may be asking the user for a password.


def _last_line(output: str) -> str:
    """The last line of a program's output, to be quoted within a sentence."""
    line = output.strip().rpartition("\n")[2]
    return line.strip().rstrip(".") or "it said nothing"


def _start_python(shell: Ssh | Here, program: str, stderr: IO[bytes]) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        shell.python(program),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=stderr,
        env=shell.environment(),
        start_new_session=True,  # Ctrl-C is to cancel the job, for which this is needed.
    )


class _SshAddress(NamedTuple):
    user: str | None
    host: str
    port: str | None


def _parse_address(name: str) -> _SshAddress:
    found = re.fullmatch(_ADDRESS, name)
    if not found or int(found["port"] or 0) > _HIGHEST_PORT:
        raise SpecError(f"{name!r} is not a host; write it like gpu1 or me@gpu1:2222.")
    return _SshAddress(user=found["user"], host=found["host"].strip("[]"), port=found["port"])


def _read_configuration(ssh: Sequence[str], host: str) -> list[str]:
    """The settings that ssh would use for a host, as lines of a name and a value."""
    debug(f"running ssh -G for {host}")
    try:
        reply = subprocess.run([*ssh, "-G", host], capture_output=True, errors="replace")
    except OSError:
        raise TargetError("There is no `ssh` on the PATH; install OpenSSH.") from None
    if reply.returncode:
        raise TargetError(f"ssh's configuration is wrong: {_last_line(reply.stderr)}.")
    return reply.stdout.splitlines()


def _control_path(configured: dict[str, str]) -> str:
    """The socket of a shared connection, for a user who has none of their own."""
    path = f"{runtime_folder()}/ssh-%C"
    # ssh's own %C is the same for two machines that have one address behind different proxies.
    route = [configured.get("proxyjump"), configured.get("proxycommand")]
    if any(route):
        digest = hashlib.sha256(repr(route).encode()).hexdigest()
        path += f"-{digest[:8]}"
    return path


def _settings_to_add(configuration: list[str]) -> dict[str, str]:
    """The settings that farside gives ssh, beyond or in place of the user's configuration."""
    configured = {}
    for line in configuration:
        name, _, value = line.partition(" ")
        configured[name] = value

    defaults = {
        "ControlPath": _control_path(configured),
        "ControlPersist": "30m",
        "ConnectTimeout": "10",
        "ServerAliveInterval": "10",
    }
    settings = {
        name: value
        for name, value in defaults.items()
        if configured.get(name.lower()) == _UNSET[name]
    }
    settings["ControlMaster"] = "auto"
    settings["RemoteCommand"] = "none"
    for line in configuration:
        if line in _OVERRIDDEN:
            name = line.partition(" ")[0]
            settings[name] = _OVERRIDDEN[line]
    return settings


@dataclass(frozen=True)
class Ssh:
    """A machine that is reached through the system's `ssh`. It is a `Shell` of `client.py`."""

    name: str  # [user@]host[:port]
    config: str | None = None  # The path of a file of ssh's configuration.
    interpreter: str | None = None  # A Python there, to try first.
    # The target's lines, which may provide one. A job's URL lacks them, and shares the connection.
    setup: str = field(default="", compare=False, repr=False)

    def __post_init__(self) -> None:
        _parse_address(self.name)  # To refuse a wrong one at once.

    @property
    def _host(self) -> str:
        return _parse_address(self.name).host

    @cached_property
    def _ssh(self) -> list[str]:
        """The command up to the host's name. It uses the user's own shared connection, if any."""
        address = _parse_address(self.name)
        words = ["ssh"]
        if self.config:
            words += ["-F", os.path.expanduser(self.config)]
        if address.user:
            words += ["-l", address.user]
        if address.port:
            words += ["-p", address.port]
        settings = _settings_to_add(_read_configuration(words, address.host))
        return [*words, *(f"-o{name}={value}" for name, value in settings.items())]

    def python(self, program: str, *words: str, terminal: bool = False) -> Sequence[str]:
        arguments = [self.interpreter or "false", program, *words]
        return self._sh(far_python.FIND_AND_RUN, *arguments, terminal=terminal)

    def _sh(self, script: str, *arguments: str, terminal: bool = False) -> list[str]:
        """The command here that runs a script there."""
        options = ["-t" if terminal else "-T", "-oBatchMode=yes", "-oClearAllForwardings=yes"]
        if terminal:
            options.append("-oLogLevel=ERROR")  # Else ssh ends with "Shared connection … closed."
        command = ["sh", "-c", script, "sh", *arguments]
        return [*self._ssh, *options, self._host, shlex.join(command)]

    def start(self, program: str, stderr: IO[bytes]) -> subprocess.Popen[bytes]:
        return _start_python(self, program, stderr)

    def environment(self) -> dict[str, str]:
        return {**os.environ, "SSH_ASKPASS_REQUIRE": "never"}  # A jump host's ssh would ask.

    def tunnel(self, address: str, port: str) -> Sequence[str] | None:
        return [*self._ssh, "-oBatchMode=yes", "-W", f"[{address}]:{port}", self._host]

    def diagnose(self, stderr: str) -> None:
        """Raise the error that explains a failed start, or return once its cause is gone."""
        if far_python.NO_PYTHON in stderr:
            self._get_python_from_setup()
            return
        if "Traceback" in stderr:
            raise TargetError(f"farside could not start on {self.name}: {_last_line(stderr)}.")
        if "IDENTIFICATION HAS CHANGED" in stderr:
            raise TargetError(
                f"The host key of {self.name} has changed; ask its administrator why, then follow "
                f"what `ssh {self._host}` says."
            )
        refusal = re.search(f"(?m)^.*({_LOGIN_REFUSED}).*$", stderr)
        if not refusal:
            line_of_ssh = re.search(r"(?m)^ssh: .*$", stderr)
            cause = _last_line(line_of_ssh[0] if line_of_ssh else stderr)
            raise Unreachable(f"{self.name} cannot be reached: {cause}.")
        if "Session open refused by peer" in stderr:  # So ssh tried a connection of its own.
            raise Unreachable(
                f"The shared connection to {self.name} has as many sessions as the server allows "
                "(MaxSessions), and another would need you to log in; end some that use it."
            )
        has_terminal = os.isatty(0) and os.isatty(2)
        if not (has_terminal and self._log_in()):
            raise TargetError(
                f"{self.name} needs you to log in ({_last_line(refusal[0])}). Open the connection "
                f"in a terminal, and farside will share it: {shlex.join(self._login_command)}"
            )

    def _get_python_from_setup(self) -> None:
        """Run the target's `setup` there, so that the next start finds the Python that it loads."""
        lack = f"{self.name} has no Python 3.9 or later on its PATH"
        cure = 'load one in the target\'s `setup`, as in setup = "module load python"'
        if not self.setup:
            raise TargetError(f"{lack}; {cure}, or name one in its `agent_python`.")
        debug(f"running the target's `setup` on {self.name}, for a Python")
        script = far_python.remember_after(self.setup, self.interpreter or "false")
        reply = self._run(self._sh(far_python.LOGIN_SHELL), script)
        if far_python.NO_PYTHON in reply.stderr:
            raise TargetError(f"{lack}, even after the target's `setup`; have that load one.")
        if reply.returncode:
            cause = _last_line(reply.stderr)
            raise TargetError(f"The target's `setup` lines failed ({cause}); mend them.")
        if self._run(self.python("pass")).returncode:
            raise TargetError(
                f"The Python that `setup` loads on {self.name} does not run without it; name "
                "another in the target's `agent_python`."
            )

    def _run(self, words: Sequence[str], stdin: str = "") -> subprocess.CompletedProcess[str]:
        return subprocess.run(
            words, input=stdin, env=self.environment(), capture_output=True, errors="replace"
        )

    @property
    def _login_command(self) -> list[str]:
        return [*self._ssh, self._host, "true"]

    def _log_in(self) -> bool:
        """Let ssh prompt the user, and say whether that has left a connection to share."""
        debug(f"running ssh for the user to log in to {self._host}")
        with prompting() as may_prompt, _prompting:
            if not may_prompt:
                return False
            subprocess.run(self._login_command, stdout=subprocess.DEVNULL)
        check = subprocess.run([*self._ssh, "-Ocheck", self._host], capture_output=True)
        return check.returncode == 0


@dataclass(frozen=True)
class Here:
    """This machine as a `Shell`, with only those variables that describe the machine."""

    home: str
    variables: str  # Matches the names of any further ones, such as a scheduler's.
    name: str = "this machine"

    def python(self, program: str, *words: str, terminal: bool = False) -> Sequence[str]:
        return [sys.executable, "-Ic", program, *words]

    def start(self, program: str, stderr: IO[bytes]) -> subprocess.Popen[bytes]:
        return _start_python(self, program, stderr)

    def environment(self) -> dict[str, str]:
        pattern = f"{_MACHINE_VARIABLES}|{self.variables}"
        outer = outer_environment()
        kept = {name: value for name, value in outer.items() if re.fullmatch(pattern, name)}
        return {**kept, "FARSIDE_HOME": self.home}

    def tunnel(self, address: str, port: str) -> Sequence[str] | None:
        return None

    def diagnose(self, stderr: str) -> None:
        raise TargetError(f"farside could not start its helper: {_last_line(stderr)}.")
