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
import time
from collections.abc import Sequence
from typing import Any

from farside.model import endings
from farside.model.errors import TargetError
from farside.model.interaction import PIPE, TERMINAL
from farside.model.status import Status, Usage
from farside.model.stored import from_fields
from farside.node import ports
from farside.node.gpus.handout import Handout
from farside.node.isolation import docker_cli
from farside.node.isolation.cgroup import ceiling_over, own_cgroup
from farside.node.isolation.mounts import make_home, mounts_of
from farside.node.isolation.nfs import DaemonAccess
from farside.node.isolation.port_relay import CAN_RELAY, PublishedPort, relay_inside, start_relay
from farside.node.isolation.process import SAMPLING_INTERVAL, Isolation, connect_command
from farside.node.machine import LINUX
from farside.node.runner.launch import Launch
from farside.node.runner.usage import CgroupMeter
from farside.state.files import discard, read_bytes, remove_tree, write_whole
from farside.state.job_folder import CONTAINER, HOME
from farside.state.staging_spec import Daemon

_LOST = "Its container was lost: it was removed, or the daemon restarted."
_RESTART_PATIENCE = 120.0  # Seconds for a daemon to come back.
_START_PATIENCE = 30  # Seconds. A job runs from a moment before its container does.
_ENGINE_FAILED = 125  # The exit code of `run` for a failure of its own.
_SIGNALLED = 128  # `run` exits with this plus the number of the signal that killed its container.
_ENGINES_LAST_WORDS = 500  # Characters at the end of stderr.
_HOST_NETWORK = r"--net(work)?[= ]host\b"
_UNDECODED_BYTE = "[\udc80-\udcff]"  # How Python holds a byte that is not UTF-8.
_ENV_FILE = "variables"
_LONGEST_LINE = 2**13  # Characters. The engines read an env file's lines into 64 KiB.
_SHELL = "sh", "-c", "command -v bash >/dev/null && exec bash; exec sh"
_STDIN_WORDS = {
    PIPE: ["--interactive"],
    # The usual keys to detach begin with Ctrl-P, which shells need. Docker cannot do without any.
    TERMINAL: ["--interactive", "--tty", "--detach-keys=ctrl-^,ctrl-@,ctrl-^,ctrl-@"],
}
_ADVICE = {  # By a pattern in the engine's complaint.
    "bind source path does not exist": "The daemon must be able to see this machine's files",
    "could not select device driver|GPU vendor from CDI": "Install the NVIDIA Container Toolkit",
    "unresolvable CDI devices": "Describe the cards by UUID, with `nvidia-ctk cdi generate`",
}


def _gpu_words(handout: Handout, *, podman: bool) -> list[str]:
    """The arguments of `run` that give a container these GPUs."""
    gpus = [gpu.id for gpu in handout.granted]
    if not gpus:
        return ["--env=NVIDIA_VISIBLE_DEVICES=void"]  # CUDA's images ask for all.
    if handout.vendor == "amd":  # ROCR_VISIBLE_DEVICES chooses among them.
        return ["--device=/dev/kfd", "--device=/dev/dri"]
    if podman:
        return [f"--device=nvidia.com/gpu={gpu}" for gpu in gpus]
    devices = "device=" + ",".join(gpus)
    return [f"--gpus={docker_cli.csv_row(devices)}"]


def _fits_a_line(value: str) -> bool:
    return len(value) < _LONGEST_LINE and "\n" not in value and "\r" not in value


def _as_process_code(code: int) -> int:
    """An exit code of `run` as a plain process would have it: negative for a signal."""
    number = code - _SIGNALLED
    return -number if 0 < number < signal.NSIG else code


class Container(Isolation):
    """Runs the job with Docker or Podman, which enforces its limits."""

    makes_own_terminal = True

    def __init__(self, launch: Launch) -> None:
        super().__init__(launch)
        assert launch.staging and launch.staging.engine
        self._engine = launch.staging.engine
        self._outer_environment = launch.submit_context.environment
        self._has_sent_sigkill = False
        self.meter = CgroupMeter(launch, lambda: read_bytes(launch.file(CONTAINER)).decode())

    @property
    def _daemon(self) -> Daemon:
        return from_fields(Daemon, self.launch.staged.daemon)

    def _ask(self, *words: str) -> subprocess.CompletedProcess[str]:
        """Run one of the engine's commands on this container."""
        name = self.launch.label
        return docker_cli.run_engine(
            self._engine, *words, name, environment=self._outer_environment
        )

    def open(self) -> dict[str, object]:
        return {"container": self.launch.label}

    def enter(self) -> None:
        # Such a daemon would only warn, and run the job with no limit.
        if self.limit and "memory" not in self._daemon.controllers:
            raise OSError(
                f"{self._engine.program} cannot limit memory here (with no root, that takes "
                "cgroup v2); write `memory` with no limit, as in 4G.., or drop it"
            )
        self._check_encoding()
        make_home(self.launch)
        if note := self._admit_daemon().note(self.launch.home):
            os.write(2, os.fsencode(f"farside: {note}\n"))
        self._write_env_file()
        if published := self._published_ports():
            start_relay(self._engine, self.launch.label, published, self._outer_environment)

    def _admit_daemon(self) -> DaemonAccess:
        """Let the daemon reach those of the job's folders that are on NFS."""
        mounts = [] if self._daemon.rootless else mounts_of(self.launch)
        access = DaemonAccess(mounts, self.launch.record.cwd)
        access.grant()
        return access

    def _check_encoding(self) -> None:
        """Refuse what is not UTF-8. The engines speak JSON to their daemons, and would alter it."""
        launch = self.launch
        texts = {"the working directory": launch.record.cwd}
        for name, value in launch.environment.items():
            texts[f"the variable {name}"] = value
        texts["the command"] = " ".join(launch.command())
        for what, text in texts.items():
            if re.search(_UNDECODED_BYTE, text):
                raise OSError(f"{what} is not UTF-8, as {self._engine.program} needs; change it")

    def _passed_by_name(self) -> dict[str, str]:
        """The variables that the engine takes from its own environment.

        They are the secrets, which are in no file, and what a line of an env file cannot hold.
        """
        return {
            name: value
            for name, value in self.launch.environment.items()
            if name in self.launch.record.spec.secrets or not _fits_a_line(value)
        }

    def _write_env_file(self) -> None:
        """Write the job's variables to a file, which keeps their values out of the process list."""
        by_name = self._passed_by_name()
        lines = [
            name if name in by_name else f"{name}={value}"
            for name, value in self.launch.environment.items()
        ]
        write_whole(self.launch.file(_ENV_FILE), [f"{line}\n".encode() for line in lines])

    def _published_ports(self) -> list[PublishedPort]:
        """The ports that need a relay. On the host's network none does."""
        spec = self.launch.record.spec
        has_other_machines = spec.node_count > 1 and self.launch.nodes_here == 1
        if has_other_machines or re.search(_HOST_NETWORK, " ".join(self._engine.arguments)):
            return []
        return [PublishedPort.parse(text) for text in spec.ports]

    def program(self) -> tuple[list[str], dict[str, str]]:
        launch = self.launch
        command = [
            self._engine.program,
            *docker_cli.run_arguments(self._engine, launch.label, self._daemon, mounts_of(launch)),
            *self._resource_words(),
            *_STDIN_WORDS.get(launch.interaction_kind or "", ()),
            f"--label=farside.job={launch.record.id}",
            f"--cidfile={launch.file(CONTAINER)}",
            f"--label={docker_cli.owner_label(launch.home)}",
            f"--workdir={launch.record.cwd}",
            "--env=TINI_KILL_PROCESS_GROUP=1",
            f"--env-file={launch.file(_ENV_FILE)}",
            *self._engine.arguments,
            str(launch.staged.image),
            *launch.command(),
        ]
        environment = {
            **self._outer_environment,
            **self._passed_by_name(),
            # By this the process is found if its runner is killed.
            "FARSIDE_ATTEMPT_DIR": launch.environment["FARSIDE_ATTEMPT_DIR"],
        }
        return command, environment

    def _resource_words(self) -> list[str]:
        """The arguments of `run` for the job's limits, GPUs and cores."""
        launch = self.launch
        daemon = self._daemon
        words = docker_cli.limit_arguments(
            launch.record.spec,
            launch.resources,
            cores=daemon.cores if "cpu" in daemon.controllers else 0,
            most_memory=launch.most_memory,
            together=launch.nodes_here,
        )
        words += _gpu_words(launch.handout, podman=self._engine.is_podman)
        is_hosts_root = not daemon.is_virtual and not daemon.rootless
        can_pin_cores = LINUX and is_hosts_root and max(launch.cores) < daemon.cores
        if can_pin_cores:
            words.append(f"--cpuset-cpus={','.join(map(str, launch.cores))}")
        return words

    def exec_command(
        self, command: Sequence[str], *, terminal: bool
    ) -> tuple[list[str], dict[str, str]]:
        self._wait_until_running()
        words = [self._engine.program, "exec", "--interactive"]
        if terminal:
            words.append("--tty")
        return [*words, self.launch.label, *(command or _SHELL)], dict(self._outer_environment)

    def _wait_until_running(self) -> None:
        deadline = time.monotonic() + _START_PATIENCE
        while not self._state().get("Running"):
            if self.launch.folder.progress().ended or time.monotonic() > deadline:
                raise TargetError(f"The container of job {self.launch.record.id} is not running.")
            time.sleep(0.05)

    def tunnel(self, port: int) -> list[str]:
        """Reach a port from inside the container, where its image allows.

        The container's own address leads to no server that listens on `localhost`. With a rootless
        daemon, or one in a virtual machine, it cannot be reached at all.
        """
        for published in self._published_ports():
            if published.container == port:
                return connect_command(ports.LOOPBACK, published.host)
        words, environment = self.exec_command(relay_inside(port), terminal=False)
        probe = "exec", self.launch.label, *CAN_RELAY
        if docker_cli.run_engine(self._engine, *probe, environment=environment).returncode:
            return connect_command(self._own_address(), port)
        return docker_cli.for_daemon(words, environment)

    def _own_address(self) -> str:
        if self._daemon.rootless or self._daemon.is_virtual:
            raise TargetError(
                f"The ports of job {self.launch.record.id} cannot be reached: with this daemon, "
                "its image needs `sh` and one of `python3`, `bash` and `nc`."
            )
        reply = self._ask("container", "inspect", "--format={{json .NetworkSettings}}")
        found = re.search(r'"IPAddress":"([\d.]+)"', reply.stdout)
        return found[1] if found else "localhost"

    def _state(self) -> dict[str, Any]:
        """The container's state as the engine gives it. Empty if there is no such container."""
        reply = self._ask("container", "inspect", "--format={{json .State}}")
        return {} if reply.returncode else dict(json.loads(reply.stdout))

    def signal(self, leader: int, *numbers: int) -> bool:
        name = signal.Signals(numbers[0]).name
        if numbers[0] == signal.SIGKILL:
            self._has_sent_sigkill = True
        try:
            return self._ask("kill", f"--signal={name}").returncode == 0
        except TargetError:  # No daemon will end it, so at least stop waiting for one.
            return super().signal(leader, signal.SIGKILL)

    @property
    def sampling_interval(self) -> float:
        return SAMPLING_INTERVAL

    def past_limit(self, held: int) -> bool:
        return isinstance(self.meter, CgroupMeter) and self.meter.killed_for_memory()

    def out_of_memory(self, peak: int) -> Status:
        if self._daemon.is_virtual:  # The engine does not say whose memory ran out.
            return endings.out_of_virtual_memory(self.limit, self._daemon.memory)
        return super().out_of_memory(peak)

    @property
    def kernel_enforced(self) -> bool:
        return True

    def usage(self, out_of_memory: bool) -> Usage:
        # In a virtual machine, a kill does not show that the job reached its limit.
        return super().usage(out_of_memory and not self._daemon.is_virtual)

    def close(self, code: int, stderr_tail: bytes) -> tuple[int, Status | None]:
        ending = self._diagnose_and_remove(code, stderr_tail.decode(errors="replace"))
        with contextlib.suppress(OSError):
            discard(self.launch.file(_ENV_FILE))
            remove_tree(self.launch.file(HOME))
        return _as_process_code(code), ending

    def _diagnose_and_remove(self, code: int, stderr: str) -> Status | None:
        """Remove the container, and return an ending if its exit code does not tell all.

        It waits for a daemon that is away: the container may still run, so no other attempt may
        start yet.
        """
        deadline = time.monotonic() + _RESTART_PATIENCE
        ending = None
        if code == _ENGINE_FAILED and re.search(docker_cli.CUT_OFF, stderr[-_ENGINES_LAST_WORDS:]):
            ending = endings.lost(_LOST)
        needs_diagnosis = code or self.limit or self._engine.is_podman
        while True:
            try:
                if ending is None and needs_diagnosis:
                    ending = self._diagnose(code, stderr)
                docker_cli.remove(self._engine, self.launch.label, self._outer_environment)
                return ending
            except TargetError as problem:
                if ending is None and code:
                    ending = endings.lost(_LOST)
                if time.monotonic() > deadline or self.launch.folder.cancelled():
                    return endings.lost(f"Its container was lost. {problem}") if ending else None
                time.sleep(0.5)

    def _diagnose(self, code: int, stderr: str) -> Status | None:
        """The ending that the container's state shows, or None if the job ended by itself."""
        state = self._state()
        if self.limit and (state.get("OOMKilled") or self._engine_missed_the_kill(code)):
            return self.out_of_memory(self.limit)
        if code and self._daemon.is_virtual and state.get("OOMKilled"):
            return endings.out_of_virtual_memory(None, self._daemon.memory)
        if code and state.get("OOMKilled") and (ceiling := ceiling_over(own_cgroup("memory"))):
            return endings.out_of_machine_memory(ceiling)
        was_created = state or os.path.exists(self.launch.file(CONTAINER))
        if not was_created or state.get("Status") in ("created", "initialized"):
            return self._not_started(stderr)
        if not state or state["Running"] or state["ExitCode"] != code:
            return endings.lost(_LOST)
        failure = re.search(docker_cli.NOT_EXECUTED, stderr.strip()) if code else None
        if failure:
            return endings.not_set_up(
                f"Could not start {self.launch.command()[0]!r} in the image {self._engine.image}: "
                f"{failure[1]}. Check its spelling, and that the image or `packages` has it."
            )
        return None

    def _engine_missed_the_kill(self, code: int) -> bool:
        """Whether the container was killed for memory, which Docker may miss under cgroup v2."""
        if code != _SIGNALLED + signal.SIGKILL or self._has_sent_sigkill:
            return False
        return isinstance(self.meter, CgroupMeter) and self.meter.went_with_a_kill_for_memory()

    def _not_started(self, stderr: str) -> Status:
        cause = docker_cli.error_cause(self._engine, stderr)
        advice = [sentence for pattern, sentence in _ADVICE.items() if re.search(pattern, cause)]
        if cure := self._admit_daemon().advice(cause, self.launch.home):
            advice.append(cure)
        explanation = ". ".join([cause, *advice])
        return endings.not_set_up(f"Its container could not start: {explanation}.")
