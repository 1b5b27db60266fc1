"""Where an environment is built: in the very place where its Python lives."""

from __future__ import annotations

import contextlib
import glob
import json
import os
import platform
import subprocess
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from typing import NamedTuple, Protocol

from farside.model.attachments import Mount
from farside.model.errors import TargetError
from farside.model.interpreter import Python
from farside.node.machine import find_python
from farside.node.staging.uv import own_uv
from farside.state.build_once import once
from farside.state.home import HOST, Home
from farside.state.staging_spec import Staged

# Prints the fields of a `Python`. It must run on any Python 3, if only to be refused by version.
# Under `python -S` it gives no packages.
PROBE = """
import json, os, platform, site, sys
sites = []
distributions = lambda path: []
if not sys.flags.no_site:
    sites = [folder for folder in site.getsitepackages() if os.path.isdir(folder)]
    try:
        from importlib.metadata import distributions
    except ImportError:
        pass
fields = "Name", "Version", "Provides-Extra", "Requires-Dist"
found = (dist.metadata for dist in distributions(path=sites))
installed = ["".join("%s: %s\\n" % (f, v) for f in fields for v in m.get_all(f, ())) for m in found]
glibc = platform.libc_ver()[0] == "glibc"
system = "-unknown-linux-" + ("gnu" if glibc else "musl") if sys.platform == "linux" else ""
version = "%d.%d" % sys.version_info[:2]
print(json.dumps([sys.executable, version, platform.machine() + system, sites, installed]))
"""


def parse_probe(output: str) -> Python:
    """The Python that `PROBE` describes, in the last line of some output."""
    last_line = output.strip().rpartition("\n")[2]
    return Python._make(json.loads(last_line))


class Command(NamedTuple):
    """A program to run at a build site."""

    words: Sequence[str]
    variables: Mapping[str, str]
    writes: Sequence[str] = ()  # Paths of this machine that it must be able to reach.
    reads: Sequence[str] = ()

    @property
    def mounts(self) -> list[Mount]:
        """The mounts by which a container reaches those paths."""
        writable = [Mount(path, path) for path in self.writes]
        read_only = [Mount(path, path, read_only=True) for path in dict.fromkeys(self.reads)]
        return writable + read_only


class BuildSite(Protocol):
    """This machine or an image, with the Python on which an environment is built."""

    title: str  # Its name in messages.
    identity: str  # Differs wherever an environment built here could not be used.

    def python(self) -> Python | None: ...

    def staged(self) -> Staged:
        """What a job needs to know of it, beyond its Python."""

    def uv(self) -> str:
        """A uv on this machine that can run there."""

    def run(self, command: Command, on_line: Callable[[str], None]) -> int:
        """Run a command there, give `on_line` each line of its output, and return its status."""


@contextlib.contextmanager
def started(words: Sequence[str], **options: object) -> Iterator[subprocess.Popen[bytes]]:
    """A process that is ended if the block is left by an exception."""
    with subprocess.Popen(words, stdin=subprocess.DEVNULL, **options) as process:  # type: ignore[call-overload]
        try:
            yield process
        except BaseException:
            process.kill()
            raise


def run_here(
    words: Sequence[str], variables: Mapping[str, str], on_line: Callable[[str], None]
) -> int:
    """Run a program here, give `on_line` each line of its output, and return its exit status."""
    with started(words, env=variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        assert process.stdout is not None
        for line in process.stdout:
            on_line(line.decode(errors="replace").rstrip())
    return process.returncode


def python_of_version(version: str, home: Home, uv: str | None) -> str | None:
    """The path of a Python of this machine's; else, if given a uv, of one that it fetches."""
    if found := find_python(version):
        return found
    if not uv:
        return None

    def fetch(folder: str) -> None:
        words = [uv, "python", "install", "--no-bin", f"--install-dir={folder}", version]
        reply = subprocess.run(words, capture_output=True, errors="replace")
        if reply.returncode:
            last_line = reply.stderr.strip().rpartition("\n")[2]
            cause = last_line.rpartition(": ")[2]
            raise TargetError(
                f"{HOST} has no Python {version}, and could not download one ({cause}); put one on "
                "its PATH with the target's `setup`, or name another in its `python`."
            )

    folder = once(f"{home.path}/tools/python-{version}-{platform.machine()}", fetch)
    return glob.glob(f"{glob.escape(folder)}/*-{version}.*/bin/python{version}")[0]


class HostSite:
    """A Python of this machine, as a `BuildSite`. A `bare` one is taken to have no packages."""

    def __init__(self, executable: str, uv: str | None = None, *, bare: bool = False) -> None:
        self.title = executable
        self.identity = executable
        self.python = cache(self._probe)
        self.bare = bare
        self._uv = uv

    def staged(self) -> Staged:
        return Staged()

    def _probe(self) -> Python:
        flags = "-ISc" if self.bare else "-Ic"
        try:
            reply = subprocess.run([self.title, flags, PROBE], capture_output=True, check=True)
        except (OSError, subprocess.CalledProcessError) as problem:
            cause = getattr(problem, "strerror", None) or "it is not a working Python 3"
            raise TargetError(
                f"The target's `python`, {self.title}, cannot run: {cause}."
            ) from None
        return parse_probe(reply.stdout.decode())

    def uv(self) -> str:
        return self._uv or own_uv()

    def run(self, command: Command, on_line: Callable[[str], None]) -> int:
        inherited = {
            name: value for name, value in os.environ.items() if not name.startswith("UV_")
        }
        return run_here(command.words, {**inherited, **command.variables}, on_line)
