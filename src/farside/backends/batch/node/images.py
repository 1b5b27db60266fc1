"""Stages an image for Apptainer, on the login node."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Callable, Sequence
from functools import cache

from farside.model.attachments import Mount
from farside.model.errors import TargetError
from farside.model.interpreter import Python
from farside.model.progress import Reporter
from farside.model.record import Record
from farside.model.units import format_duration
from farside.node.isolation.docker_cli import csv_row
from farside.node.staging.build_site import PROBE, Command, parse_probe, run_here
from farside.node.staging.uv import uv_for
from farside.state.build_once import key_of, once
from farside.state.home import Home
from farside.state.staging_spec import Staged, Staging


def exec_words(
    program: str, image: str, mounts: Sequence[Mount], options: Sequence[str]
) -> list[str]:
    """Variables go in by the prefix APPTAINERENV_, which keeps them out of the process list."""
    words = [
        program,
        "--silent",
        "--nocolor",
        "exec",
        "--cleanenv",
        "--no-eval",
        "--no-privs",
        *options,
    ]
    for source, target, read_only in mounts:
        fields = "type=bind", f"src={source}", f"dst={target}", *["ro"][:read_only]
        words.append(f"--mount={csv_row(*fields)}")
    return [*words, image]


class ApptainerImage:
    """Making one pulls the image into a file, unless it is a file."""

    def __init__(self, home: Home, record: Record, staging: Staging, reporter: Reporter) -> None:
        assert staging.engine is not None
        self._home, self._staging, self._program = home, staging, staging.engine.program
        name = staging.engine.image
        self.title, self.python = f"The image {name}", cache(self._probe)

        def pull(path: str) -> None:
            began, said = time.monotonic(), list[str]()
            reporter.progress(f"Pulling {name}.")
            words = [self._program, "pull", path, name if "://" in name else f"docker://{name}"]
            if run_here(words, os.environ, said.append):
                cause = re.sub(r"^FATAL:\s*", "", said[-1]).rpartition(": ")[2]
                raise TargetError(
                    f"The image {name} could not be pulled ({cause}); check its name."
                )
            reporter.note(f"Pulled {name} in {format_duration(time.monotonic() - began)}.")

        file = os.path.expanduser(name)
        self.identity = (
            file if os.path.isabs(file) else once(f"{home.path}/images/{key_of(name)}.sif", pull)
        )

    def _probe(self) -> Python | None:
        said: list[str] = []
        script = 'echo "$PATH"; echo "$PYTHONPATH"; for p; do command -v "$p" >/dev/null && '
        script += 'exec "$p" -I -c "$0"; done; true'
        names = [self._staging.python] if self._staging.python else ["python3", "python"]
        if self.run(Command(["/bin/sh", "-c", script, PROBE, *names], {}), said.append):
            raise TargetError(f"{self.title} could not be run: {' '.join(said[-1:])}.")
        self._variables = dict(zip(("PATH", "PYTHONPATH"), said))
        return parse_probe(said[-1]) if len(said) > 2 else None

    def staged(self) -> Staged:
        self.python()
        return Staged(image=self.identity, variables=self._variables)

    def uv(self) -> str:
        python = self.python()
        assert python is not None
        return uv_for(python.platform, self._home, self._staging.indexes, self._staging.uv)

    def run(self, command: Command, hear: Callable[[str], None]) -> int:
        words = exec_words(self._program, self.identity, command.mounts, ["--no-home", "--pwd=/"])
        variables = {f"APPTAINERENV_{name}": value for name, value in command.variables.items()}
        return run_here([*words, *command.words], {**os.environ, **variables}, hear)
