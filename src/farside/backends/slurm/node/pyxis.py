"""Containers through Pyxis, a plug-in of Slurm's."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Sequence

from farside.backends.batch.node.images import run_pull
from farside.backends.batch.node.isolation import InContainer
from farside.backends.slurm.node.refusals import NO_STEP_FOR_NOW
from farside.backends.slurm.node.sbatch import cpus_of_step
from farside.model import endings
from farside.model.attachments import Mount
from farside.model.errors import TargetError
from farside.model.interpreter import Python
from farside.model.progress import Reporter
from farside.model.record import Record
from farside.model.status import Status
from farside.model.units import format_duration
from farside.state.build_once import key_of, once
from farside.state.home import Home
from farside.state.staging_spec import Staged, Staging


def _enroot_name(image: str) -> str:
    """Enroot writes a registry's host before a `#`."""
    host, slash, rest = image.partition("/")
    is_host = slash and ("." in host or ":" in host)
    return f"{host}#{rest}" if is_host else image


def _bind(mount: Mount) -> str:
    source, target, read_only = mount
    return f"{source}:{target}:ro" if read_only else f"{source}:{target}"


class Pyxis(InContainer):
    makes_own_terminal = True

    def _runtime_command(self, mounts: Sequence[Mount], *, terminal: bool) -> list[str]:
        launch = self.launch
        variables = sorted(launch.environment.keys() - {"PATH"})
        words = ["srun", "--overlap", "--ntasks=1", "--export=ALL"]
        if terminal:
            words.append("--pty")
        return [
            *words,
            "--nodes=1",
            f"--nodelist={os.environ.get('SLURMD_NODENAME')}",
            cpus_of_step(os.environ),
            f"--container-image={_enroot_name(str(launch.staged.image))}",
            f"--container-mounts={','.join(map(_bind, mounts))}",
            f"--container-workdir={launch.record.cwd}",
            f"--container-env={','.join(variables)}",
            "--no-container-entrypoint",
            "--no-container-mount-home",
        ]

    def _runtime_environment(self) -> dict[str, str]:
        outer = self.launch.submit_context.environment
        return {**outer, **self.launch.environment, "PATH": outer["PATH"]}

    def close(self, code: int, stderr_tail: bytes) -> tuple[int, Status | None]:
        """A job whose step Slurm could not make for now is `lost`, so that its retries apply."""
        code, ending = super().close(code, stderr_tail)
        refusal = re.match(f"{NO_STEP_FOR_NOW}.*", stderr_tail.decode(errors="replace"))
        if code and refusal and not ending:
            ending = endings.lost(f"Slurm did not start its container: {refusal[0]}")
        return code, ending


class PyxisImage:
    """An image that only a job can run. So its Python is taken on trust, and nothing is added.

    Making one imports it into a file, if the login node has enroot. Else each job pulls it.
    """

    def __init__(self, home: Home, record: Record, staging: Staging, reporter: Reporter) -> None:
        assert staging.engine is not None
        self.title = self.identity = staging.engine.image
        self._program = staging.engine.program
        self._home = home
        self._reporter = reporter
        self._python = Python(staging.python or "python3", record.code.version, "", (), ())
        is_file = self.title.startswith(("/", "."))
        if is_file or os.path.basename(self._program) != "enroot":
            return
        try:
            self.identity = once(f"{home.images}/{key_of(self.title)}.sqsh", self._import)
        except TargetError as problem:  # A login node may lack the rights or the route of a node.
            reporter.note(str(problem))

    def _import(self, path: str) -> None:
        name = self.title
        began = time.monotonic()
        self._reporter.progress(f"Pulling {name}.")
        source = name if "://" in name else f"docker://{_enroot_name(name)}"
        lines: list[str] = []
        if run_pull(self._home, [self._program, "import", "--output", path, source], lines.append):
            cause = "".join(lines[-1:])
            raise TargetError(f"enroot could not import {name} ({cause}), so the job will pull it.")
        self._reporter.note(f"Pulled {name} in {format_duration(time.monotonic() - began)}.")

    def python(self) -> Python:
        return self._python

    def staged(self) -> Staged:
        return Staged(image=self.identity)
