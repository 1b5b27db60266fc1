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
from typing import NamedTuple

from farside.model.errors import TargetError
from farside.model.progress import Reporter
from farside.model.record import Code
from farside.model.units import format_duration, format_progress
from farside.node.isolation.docker_cli import error_cause
from farside.node.runner.project_copy import ProjectCopy, build_context
from farside.node.staging.build_site import run_here, started
from farside.state.build_once import key_of
from farside.state.home import Home
from farside.state.staging_spec import Engine

_LAYER_ID = r"^(?:Copying blob )?(?:sha256:)?([0-9a-f]{12})"
_SIZE = r"([\d.]+) ?([kKMG]?)i?[bB]"  # A number, and its unit's prefix.
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9}
_DOWNLOADED = "Extract|complete|done"
_LAYER_COMPLETE = "Pull complete|Already exists|done|skipped"
_ABSENT = r"(?i)not found|manifest unknown|does not exist|denied|unauthorized"
_BUILD_STEP = r"(?i)step \d|#\d+ \["
_LINE_BREAK = r"[\r\n]|\x1b\[[0-9;?]*[A-Za-z]"  # Or an escape, which may move the cursor.

_TERMINAL_SIZE = struct.pack("4H", 200, 200, 0, 0)  # Rows, columns, and no size in pixels.
_KEPT_OF_PULL = 4000  # The last characters of its output, in which to find why it failed.
_SHOWN_OF_BUILD = 30  # The last lines of one that failed.
_LONGEST_STEP = 100  # Characters of a build's step that its progress shows.


class _LayerBytes(NamedTuple):
    done: int = 0
    total: int = 0


def _bytes(number: str, prefix: str) -> int:
    return int(float(number) * _UNITS[prefix.lower()])


class PullProgress:
    """Adds up the engine's own progress lines, which tell of one layer each."""

    def __init__(self) -> None:
        self._layers: dict[str, _LayerBytes] = {}
        self._complete: set[str] = set()

    def read(self, line: str) -> str | None:
        """Take in a line, and describe the whole pull so far. None if it tells of no layer."""
        found = re.search(_LAYER_ID, line)
        if not found:
            return None
        layer = found[1]
        done, total = self._layers.get(layer, _LayerBytes())
        if sizes := re.search(f"{_SIZE} ?/ ?{_SIZE}", line):
            done = _bytes(sizes[1], sizes[2])
            total = _bytes(sizes[3], sizes[4])
        if re.search(_DOWNLOADED, line):
            done = total
        self._layers[layer] = _LayerBytes(done, total)
        if re.search(_LAYER_COMPLETE, line):
            self._complete.add(layer)
        return self._describe()

    def _describe(self) -> str:
        done = sum(layer.done for layer in self._layers.values())
        total = sum(layer.total for layer in self._layers.values())
        layers = f"{len(self._complete)} of {len(self._layers)} layers"
        return f"{layers}, {format_progress(done, total)}" if total else layers


def _lines(terminal: int) -> Iterator[str]:
    """The lines that a program writes to a terminal, until it closes that."""
    rest = ""
    with contextlib.suppress(OSError):  # A terminal reports its end as an error.
        while data := os.read(terminal, 2**16):
            text = rest + data.decode(errors="replace")
            *lines, rest = re.split(_LINE_BREAK, text)
            yield from (line.strip() for line in lines if line.strip())
    yield rest


def pull(engine: Engine, reporter: Reporter) -> None:
    """Pull the engine's image, and report the progress. Raises `TargetError`."""
    began = time.monotonic()
    progress = PullProgress()
    output = ""
    without_digest = engine.image.partition("@")[0]
    short_name = without_digest.rpartition("/")[2]
    reporter.progress(f"Pulling {short_name}.")
    ours, theirs = os.openpty()  # Only a terminal is told of bytes.
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, _TERMINAL_SIZE)
    words = [engine.program, "pull", engine.image]
    with started(words, stdout=theirs, stderr=theirs) as process:
        os.close(theirs)
        for line in _lines(ours):
            output = f"{output[-_KEPT_OF_PULL:]}\n{line}"
            if so_far := progress.read(line):
                reporter.progress(f"Pulling {short_name}: {so_far}.")
    os.close(ours)
    if process.returncode:
        raise _pull_error(engine, output)
    reporter.note(f"Pulled {engine.image} in {format_duration(time.monotonic() - began)}.")


def _pull_error(engine: Engine, output: str) -> TargetError:
    cause = error_cause(engine, output)
    if re.search(_ABSENT, cause):
        advice = f"check its name and tag, or run `{engine.program} login` if it is private"
    else:
        advice = "check the network, or choose another `image`"
    return TargetError(f"The image {engine.image} could not be pulled ({cause}); {advice}.")


def build(engine: Engine, home: Home, code: Code, cwd: str, reporter: Reporter, *flags: str) -> str:
    """Build the engine's Dockerfile, with the files as they were at submit. Returns its id."""
    name = os.path.basename(engine.image)
    lines: list[str] = []

    def on_line(line: str) -> None:
        lines.append(line)
        if re.match(_BUILD_STEP, line):
            step = line[:_LONGEST_STEP].replace(": ", "", 1)
            reporter.progress(f"Building {name}, {step}")

    with tempfile.TemporaryDirectory(dir=home.path) as folder:
        copy = f"{folder}/copy"
        id_file = f"{folder}/id"
        ProjectCopy(code, home.blobs, copy, mtime=0).unpack()
        words = [
            engine.program,
            "build",
            "--force-rm",
            f"--file={copy}{engine.image}",
            f"--tag=farside-build:{key_of(engine.image)}",
            f"--iidfile={id_file}",
            *flags,
            f"{copy}{build_context(engine.image, cwd)}",
        ]
        status = run_here(words, os.environ, on_line)
        if status:
            for line in lines[-_SHOWN_OF_BUILD:]:
                reporter.note(line)
            cause = error_cause(engine, "\n".join(lines))
            message = f"{name} could not be built: {cause}."
            if "COPY" in cause.upper():
                message += " Only files that travel can be copied."
            raise TargetError(message)
        with open(id_file) as file:
            return file.read().strip()
