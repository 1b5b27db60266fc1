"""Gets an image into the daemon: by pulling it, or by building a Dockerfile."""

from __future__ import annotations

import contextlib
import fcntl
import os
import re
import struct
import tempfile
import termios
import time
from collections.abc import Iterator

from farside.model.errors import TargetError
from farside.model.progress import Reporter
from farside.model.record import Code
from farside.model.units import format_duration, format_progress
from farside.node.isolation.docker_cli import complaint
from farside.node.runner.project_copy import Copy, build_context
from farside.node.staging.build_site import run_here, started
from farside.state.build_once import key_of
from farside.state.home import Home
from farside.state.staging_spec import Engine

_BYTES = r"([\d.]+) ?([kKMG]?)i?[bB]"
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9}
_ABSENT = r"(?i)not found|manifest unknown|does not exist|denied|unauthorized"


class PullProgress:
    """Adds up the engine's own progress lines, which tell of one layer each."""

    def __init__(self) -> None:
        self._layers: dict[str, tuple[int, int]] = {}
        self._complete: set[str] = set()

    def read(self, line: str) -> str | None:
        if not (layer := re.search(r"^(?:Copying blob )?(?:sha256:)?([0-9a-f]{12})", line)):
            return None
        done, total = self._layers.get(layer[1], (0, 0))
        if sizes := re.search(f"{_BYTES} ?/ ?{_BYTES}", line):
            done, total = (int(float(sizes[n]) * _UNITS[sizes[n + 1].lower()]) for n in (1, 3))
        self._layers[layer[1]] = (
            total if re.search("Extract|complete|done", line) else done,
            total,
        )
        if re.search("Pull complete|Already exists|done|skipped", line):
            self._complete.add(layer[1])
        done, total = map(sum, zip(*self._layers.values()))
        layers = f"{len(self._complete)} of {len(self._layers)} layers"
        return f"{layers}, {format_progress(done, total)}" if total else layers


def _lines(terminal: int) -> Iterator[str]:
    rest = ""
    with contextlib.suppress(OSError):  # A terminal reports its end as an error.
        while data := os.read(terminal, 2**16):
            text = rest + data.decode(errors="replace")
            *lines, rest = re.split(r"[\r\n]|\x1b\[[0-9;?]*[A-Za-z]", text)
            yield from filter(None, map(str.strip, lines))
    yield rest


def pull(engine: Engine, reporter: Reporter) -> None:
    began, progress, said = time.monotonic(), PullProgress(), ""
    name = engine.image.partition("@")[0].rpartition("/")[2]
    reporter.progress(f"Pulling {name}.")
    ours, theirs = os.openpty()  # Only a terminal is told of bytes.
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 200, 200, 0, 0))
    words = [engine.program, "pull", engine.image]
    with started(words, stdout=theirs, stderr=theirs) as process:
        os.close(theirs)
        for line in _lines(ours):
            said = f"{said[-4000:]}\n{line}"
            if so_far := progress.read(line):
                reporter.progress(f"Pulling {name}: {so_far}.")
    os.close(ours)
    if process.returncode:
        cause, cure = complaint(engine, said), "check the network, or choose another `image`"
        if re.search(_ABSENT, cause):
            cure = f"check its name and tag, or run `{engine.program} login` if it is private"
        raise TargetError(f"The image {engine.image} could not be pulled ({cause}); {cure}.")
    reporter.note(f"Pulled {engine.image} in {format_duration(time.monotonic() - began)}.")


def build(engine: Engine, home: Home, code: Code, cwd: str, reporter: Reporter, *flags: str) -> str:
    """Build the engine's Dockerfile, with the files as they were at submit. Returns its id."""
    said, name = list[str](), os.path.basename(engine.image)

    def hear(line: str) -> None:
        said.append(line)
        if re.match(r"(?i)step \d|#\d+ \[", line):
            reporter.progress(f"Building {name}, {line[:100].replace(': ', '', 1)}")

    with tempfile.TemporaryDirectory(dir=home.path) as folder:
        Copy(code, home.blobs, f"{folder}/copy", mtime=0).unpack()
        file, tag = f"{folder}/copy{engine.image}", f"farside-build:{key_of(engine.image)}"
        words = ["build", "--force-rm", f"--file={file}", f"--tag={tag}", f"--iidfile={folder}/id"]
        if run_here(
            [engine.program, *words, *flags, f"{folder}/copy{build_context(engine.image, cwd)}"],
            os.environ,
            hear,
        ):
            for line in said[-30:]:
                reporter.note(line)
            cause = complaint(engine, "\n".join(said))
            hint = " Only files that travel can be copied." * ("COPY" in cause.upper())
            raise TargetError(f"{name} could not be built: {cause}.{hint}")
        with open(f"{folder}/id") as built:
            return built.read().strip()
