"""The isolation of an attempt in a container.

The runner stays outside, and the job's process is the engine's own `run` command. So an image needs
no Python, and the runner's record does not depend on the daemon.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from typing import Any

from farside.model import endings
from farside.model.errors import TargetError
from farside.model.resources import Resources
from farside.model.spec import JobSpec
from farside.model.status import Status
from farside.model.stored import from_fields
from farside.model.units import GIB
from farside.node import port_forward, ports
from farside.node.isolation import docker_cli
from farside.node.isolation.mounts import make_home, mounts_of
from farside.node.isolation.process import Isolation
from farside.node.machine import LINUX
from farside.node.runner.launch import Launch, python_command
from farside.node.runner.usage import CgroupMeter
from farside.state.files import discard, read_bytes, remove_tree, write_whole
from farside.state.job_folder import CONTAINER, HOME
from farside.state.staging_spec import Daemon

_LOST = "Its container was lost: it was removed, or the daemon restarted."
_RESTART = 120.0  # Seconds for a daemon to come back.
_ENGINE_FAILED = 125
_HOST_NETWORK = r"--net(work)?[= ]host\b"
_VARIABLES = "variables"
_LONGEST_LINE = 2**13  # Characters. The engines read an env file's lines into 64 KiB.
# In the container, these join stdin and stdout to the port $0 of its own loopback address.
# Only Python's can pass on the end of one direction, so bash gives the other five more seconds.
_RELAY = """\
command -v python3 >/dev/null && exec python3 -ISc "$1" localhost "$0"
command -v bash >/dev/null && exec bash -c "$2" "$0"
exec nc localhost "$0"
"""
_BASH_RELAY = """\
exec 3<>/dev/tcp/localhost/$0 || exit
cat <&3 &
(cat; sleep 5) <&0 >&3 2>/dev/null &
wait -n
kill $(jobs -p)"""
_CURES = {
    "bind source path does not exist": "The daemon must be able to see this machine's files",
    "could not select device driver|GPU vendor from CDI": "Install the NVIDIA Container Toolkit",
    "unresolvable CDI devices": "Describe the cards by UUID, with `nvidia-ctk cdi generate`",
}


def limit_words(
    spec: JobSpec, resources: Resources, cores: int, most_memory: int, together: int
) -> list[str]:
    """The arguments of `run` that follow from the request, for so many nodes `together`.

    `cores` is the largest quota that the daemon takes, and 0 if it takes none.
    """
    resources, most_memory = resources.times(together), most_memory * together
    words = []
    if resources.cpu_limit and cores:
        words.append(f"--cpus={max(0.01, min(resources.cpu_limit, cores)):g}")
    if limit := resources.memory_limit:
        words += [f"--memory={limit}", f"--memory-swap={limit}"]
    words.append(f"--shm-size={spec.shm or max((limit or most_memory) // 2, GIB)}")
    words.append("--ulimit=stack=67108864")
    if spec.node_count > 1 and together == 1:  # The nodes must reach each other's ports.
        words.append("--network=host")
    return words


def _gpu_words(gpus: Sequence[str], podman: bool) -> list[str]:
    if not gpus:
        return ["--env=NVIDIA_VISIBLE_DEVICES=void"]  # CUDA's images ask for all.
    if gpus[0].isdecimal():  # AMD's. ROCR_VISIBLE_DEVICES chooses among them.
        return ["--device=/dev/kfd", "--device=/dev/dri"]
    if podman:
        return [f"--device=nvidia.com/gpu={gpu}" for gpu in gpus]
    return [f"--gpus={docker_cli.csv_row('device=' + ','.join(gpus))}"]


def _fits_a_line(value: str) -> bool:
    return len(value) < _LONGEST_LINE and "\n" not in value and "\r" not in value


class Container(Isolation):
    def __init__(self, launch: Launch) -> None:
        super().__init__(launch)
        assert launch.staging and launch.staging.engine
        self._engine = launch.staging.engine
        self._outer = launch.submit_context.environment
        self.meter = CgroupMeter(
            launch.gpus, self._outer, lambda: read_bytes(launch.file(CONTAINER)).decode()
        )

    def open(self) -> dict[str, object]:
        return {"container": self.launch.label}

    def enter(self) -> None:
        # Such a daemon would only warn, and run the job with no limit.
        if (
            self.limit
            and "memory" not in from_fields(Daemon, self.launch.staged.daemon).controllers
        ):
            raise OSError(
                f"{self._engine.program} cannot limit memory here (with no root, that takes "
                "cgroup v2); write `memory` with no limit, as in 4G.., or drop it"
            )
        self._check_encoding()
        make_home(self.launch)
        self._write_variables()
        self._publish()

    def _check_encoding(self) -> None:
        """The engines speak JSON to their daemons, and would change what is not UTF-8."""
        launch = self.launch
        texts = {f"the variable {name}": value for name, value in launch.environment.items()}
        texts = {"the working directory": launch.record.cwd, **texts}
        texts["the command"] = " ".join(launch.command())
        for what, text in texts.items():
            if re.search("[\udc80-\udcff]", text):
                raise OSError(f"{what} is not UTF-8, as {self._engine.program} needs; change it")

    def _by_name(self) -> dict[str, str]:
        """The variables that the engine takes from its own environment.

        They are the secrets, which are in no file, and what a line of an env file cannot hold.
        """
        return {
            name: value
            for name, value in self.launch.environment.items()
            if name in self.launch.record.spec.secrets or not _fits_a_line(value)
        }

    def _write_variables(self) -> None:
        """A file keeps the values out of the process list."""
        by_name = self._by_name()
        lines = [
            name if name in by_name else f"{name}={value}"
            for name, value in self.launch.environment.items()
        ]
        write_whole(self.launch.file(_VARIABLES), [f"{line}\n".encode() for line in lines])

    def _published(self) -> list[tuple[int, int]]:
        """Pairs of a port of this machine and the container's. The host's network needs none."""
        launch, spec = self.launch, self.launch.record.spec
        has_other_machines = spec.node_count > 1 and launch.nodes_here == 1
        if has_other_machines or re.search(_HOST_NETWORK, " ".join(self._engine.arguments)):
            return []
        pairs = (each.split(":") for each in spec.ports)
        return [(int(here), int(there)) for here, there in pairs]

    def _publish(self) -> None:
        """Start a process that relays this user's connections for as long as this process lives.

        The engine's own `--publish` would serve every user of the machine.
        """
        if not self._published():
            return
        in_python = read_bytes(port_forward.__file__).decode() + "\nmain()"
        listeners, relays = [], []
        for here, there in self._published():
            try:
                listeners.append(ports.listen(here))
            except OSError as problem:
                cure = f"choose another in `ports`, as in {here + 1}:{there}"
                raise OSError(f"port {here} cannot be used ({problem.strerror}); {cure}") from None
            inside = ["sh", "-c", _RELAY, str(there), in_python, _BASH_RELAY]
            command = [self._engine.program, "exec", "--interactive", self.launch.label, *inside]
            relays.append((listeners[-1].fileno(), command))
        ended, alive = os.pipe()
        os.set_inheritable(alive, True)
        subprocess.Popen(
            python_command([sys.executable, "-IS"], ports.__name__, json.dumps(relays)),
            stdin=ended,
            stderr=subprocess.DEVNULL,
            pass_fds=[listener.fileno() for listener in listeners],
            env=self._outer,
        )

    def program(self) -> tuple[list[str], dict[str, str]]:
        launch, daemon = self.launch, from_fields(Daemon, self.launch.staged.daemon)
        spec, cores = launch.record.spec, launch.cores
        words = docker_cli.run_words(self._engine, launch.label, daemon, mounts_of(launch))
        quota = daemon.cores if "cpu" in daemon.controllers else 0
        words += limit_words(spec, launch.resources, quota, launch.most_memory, launch.nodes_here)
        words += _gpu_words(launch.gpus, self._engine.is_podman)
        if LINUX and not daemon.rootless and max(cores) < daemon.cores:
            words.append(f"--cpuset-cpus={','.join(map(str, cores))}")
        words += [f"--label=farside.job={launch.record.id}", f"--cidfile={launch.file(CONTAINER)}"]
        words.append(f"--label={docker_cli.owner_label(launch.home)}")
        words += [f"--workdir={launch.record.cwd}", "--env=TINI_KILL_PROCESS_GROUP=1"]
        words.append(f"--env-file={launch.file(_VARIABLES)}")
        words += [*self._engine.arguments, str(launch.staged.image), *launch.command()]
        mark = {"FARSIDE_ATTEMPT_DIR": launch.environment["FARSIDE_ATTEMPT_DIR"]}
        return [self._engine.program, *words], {**self._outer, **self._by_name(), **mark}

    def exec_command(
        self, command: Sequence[str], *, terminal: bool
    ) -> tuple[list[str], dict[str, str]]:
        deadline = time.monotonic() + 30  # A job runs from a moment before its container does.
        while not self._state().get("Running"):
            if self.launch.folder.progress().ended or time.monotonic() > deadline:
                raise TargetError(f"The container of job {self.launch.record.id} is not running.")
            time.sleep(0.05)
        words = [self._engine.program, "exec", "--interactive", *["--tty"][:terminal]]
        shell = ["sh", "-c", "command -v bash >/dev/null && exec bash; exec sh"]
        return [*words, self.launch.label, *(command or shell)], dict(self._outer)

    def address(self, port: int) -> tuple[str, int]:
        for here, there in self._published():
            if there == port:
                return ports.LOOPBACK, here
        words = "container", "inspect", "--format={{json .NetworkSettings}}", self.launch.label
        said = docker_cli.ask(self._engine, *words, environment=self._outer).stdout
        return next(iter(re.findall(r'"IPAddress":"([\d.]+)"', said)), "localhost"), port

    def _state(self) -> dict[str, Any]:
        """Empty if there is no such container."""
        words = "container", "inspect", "--format={{json .State}}", self.launch.label
        reply = docker_cli.ask(self._engine, *words, environment=self._outer)
        return {} if reply.returncode else dict(json.loads(reply.stdout))

    def signal(self, leader: int, *numbers: int) -> bool:
        words = "kill", f"--signal={signal.Signals(numbers[0]).name}", self.launch.label
        try:
            return not docker_cli.ask(self._engine, *words, environment=self._outer).returncode
        except TargetError:  # No daemon will end it, so at least stop waiting for one.
            return super().signal(leader, signal.SIGKILL)

    @property
    def sampling_interval(self) -> float:
        return 0.25

    def past_limit(self, held: int) -> bool:
        return isinstance(self.meter, CgroupMeter) and self.meter.killed_for_memory()

    @property
    def kernel_held(self) -> bool:
        return True

    def close(self, code: int, stderr_tail: bytes) -> tuple[int, Status | None]:
        said = stderr_tail.decode(errors="replace")
        ending, deadline = None, time.monotonic() + _RESTART
        if code == _ENGINE_FAILED and re.search(docker_cli.CUT_OFF, said[-500:]):
            ending = endings.lost(_LOST)
        while True:
            try:
                if not ending and (code or self.limit or self._engine.is_podman):
                    ending = self._diagnose(code, said)
                docker_cli.remove(self._engine, self.launch.label, self._outer)
                break
            except TargetError as problem:  # It may still run, so no other attempt may start yet.
                ending = ending or (endings.lost(_LOST) if code else None)
                if time.monotonic() > deadline or self.launch.folder.cancelled():
                    ending = ending and endings.lost(f"Its container was lost. {problem}")
                    break
                time.sleep(0.5)
        with contextlib.suppress(OSError):
            discard(self.launch.file(_VARIABLES))
            remove_tree(self.launch.file(HOME))
        return (128 - code if 128 < code < 128 + signal.NSIG else code), ending

    def _diagnose(self, code: int, said: str) -> Status | None:
        state = self._state()
        if self.limit and state.get("OOMKilled"):
            return endings.out_of_memory(self.limit, self.limit)
        created = os.path.exists(self.launch.file(CONTAINER))
        if state.get("Status") in ("created", "initialized") or not (state or created):
            cause = docker_cli.complaint(self._engine, said)
            cause += "".join(f". {cure}" for sign, cure in _CURES.items() if re.search(sign, cause))
            return endings.not_set_up(f"Its container could not start: {cause}.")
        if not state or state["Running"] or state["ExitCode"] != code:
            return endings.lost(_LOST)
        if failure := code and re.search(docker_cli.NOT_EXECUTED, said.strip()):
            return endings.not_set_up(
                f"Could not start {self.launch.command()[0]!r} in the image {self._engine.image}: "
                f"{failure[1]}. Check its spelling, and that the image or `packages` has it."
            )
        return None
