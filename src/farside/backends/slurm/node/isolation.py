"""An attempt inside an allocation: on the node itself, or in Apptainer's or Pyxis's container."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Sequence

from farside.backends.slurm.node import states
from farside.backends.slurm.node.images import exec_words
from farside.model.attachments import Mount
from farside.model.status import Status
from farside.node.isolation.mounts import make_home, mounts_of
from farside.node.isolation.scheduled import Scheduled
from farside.node.runner.launch import Launch
from farside.state.files import read_bytes, remove_tree
from farside.state.job_folder import HOME


class Allocated(Scheduled):
    def __init__(self, launch: Launch, log: str, offset: int) -> None:
        super().__init__(launch)
        self._log = log, offset

    def open(self) -> dict[str, object]:
        return {"slurm": os.environ.get("SLURM_JOB_ID"), "node": os.environ.get("SLURMD_NODENAME")}

    def close(self, code: int, stderr_tail: bytes) -> tuple[int, Status | None]:
        state = states.state_in(read_bytes(*self._log).decode(errors="replace"))
        return code, super().close(code, stderr_tail)[1] or states.ending(state, self.memory)


class _Contained(Allocated, ABC):
    def enter(self) -> None:
        make_home(self.launch)
        os.chdir(self.launch.workdir)

    @abstractmethod
    def _around(self, mounts: Sequence[Mount], terminal: bool) -> list[str]:
        """The runtime's command, up to the one that it is to run."""

    @abstractmethod
    def _variables(self) -> dict[str, str]:
        """For that command."""

    def program(self) -> tuple[list[str], dict[str, str]]:
        return self.exec_command(self.launch.command(), terminal=False)

    def exec_command(
        self, command: Sequence[str], *, terminal: bool
    ) -> tuple[list[str], dict[str, str]]:
        around = self._around(mounts_of(self.launch), terminal)
        return [*around, *(command or ["sh"])], self._variables()

    def close(self, code: int, stderr_tail: bytes) -> tuple[int, Status | None]:
        remove_tree(self.launch.file(HOME))
        return super().close(code, stderr_tail)


class Apptainer(_Contained):
    def _around(self, mounts: Sequence[Mount], terminal: bool) -> list[str]:
        launch = self.launch
        assert launch.staging and launch.staging.engine
        options = [f"--pwd={launch.record.cwd}", f"--home={launch.file(HOME)}"]
        options += ["--rocm" if os.path.exists("/dev/kfd") else "--nv"] * bool(launch.gpus)
        return exec_words(launch.staging.engine.program, str(launch.staged.image), mounts, options)

    def _variables(self) -> dict[str, str]:
        own = {f"APPTAINERENV_{n}": v for n, v in self.launch.environment.items() if n != "HOME"}
        return {**self.launch.submit_context.environment, **own}


class Pyxis(_Contained):
    def _around(self, mounts: Sequence[Mount], terminal: bool) -> list[str]:
        launch, own = self.launch, self.launch.environment.keys() - {"PATH"}
        # Enroot writes a registry's host before a `#`.
        host, slash, rest = str(launch.staged.image).partition("/")
        image = f"{host}#{rest}" if slash and ("." in host or ":" in host) else host + slash + rest
        binds = (f"{source}:{target}" + ":ro" * read_only for source, target, read_only in mounts)
        return [
            *("srun", "--overlap", "--ntasks=1", "--export=ALL", *["--pty"][:terminal]),
            *("--nodes=1", f"--nodelist={os.environ.get('SLURMD_NODENAME')}"),
            f"--cpus-per-task={os.environ.get('SLURM_CPUS_PER_TASK', 1)}",
            f"--container-image={image}",
            f"--container-mounts={','.join(binds)}",
            f"--container-workdir={launch.record.cwd}",
            f"--container-env={','.join(sorted(own))}",
            *("--no-container-entrypoint", "--no-container-mount-home"),
        ]

    def _variables(self) -> dict[str, str]:
        outer = self.launch.submit_context.environment
        return {**outer, **self.launch.environment, "PATH": outer["PATH"]}
