"""Where an environment is built: in the very place where its Python lives."""

from __future__ import annotations

import contextlib
import json
import os
import subprocess
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from typing import NamedTuple, Protocol

from farside.model.errors import TargetError
from farside.model.python import Python

# Prints the fields of a `Python`. It must run on any Python 3, if only to be refused by version.
PROBE = """
import json, os, platform, site, sys
try:
    from importlib.metadata import distributions
except ImportError:
    distributions = lambda path: []
sites = [folder for folder in site.getsitepackages() if os.path.isdir(folder)]
fields = "Name", "Version", "Provides-Extra", "Requires-Dist"
found = (dist.metadata for dist in distributions(path=sites))
installed = ["".join("%s: %s\\n" % (f, v) for f in fields for v in m.get_all(f, ())) for m in found]
glibc = platform.libc_ver()[0] == "glibc"
system = "-unknown-linux-" + ("gnu" if glibc else "musl") if sys.platform == "linux" else ""
version = "%d.%d" % sys.version_info[:2]
print(json.dumps([sys.executable, version, platform.machine() + system, sites, installed]))
"""


def probed(printed: str) -> Python:
    return Python(*json.loads(printed.strip().rpartition("\n")[2]))


class Command(NamedTuple):
    words: Sequence[str]
    variables: Mapping[str, str]
    writes: Sequence[str] = ()  # Paths of this machine that it must be able to reach.
    reads: Sequence[str] = ()


class Place(Protocol):
    title: str
    identity: str  # Differs wherever an environment built here could not be used.

    def python(self) -> Python | None: ...

    def uv(self) -> str:
        """A uv on this machine that can run there."""

    def run(self, command: Command, hear: Callable[[str], None]) -> int:
        """Returns its exit status, having given `hear` each line that it printed."""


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
    words: Sequence[str], variables: Mapping[str, str], hear: Callable[[str], None]
) -> int:
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with started(words, env=variables, **pipes) as process:
        for line in process.stdout or ():
            hear(line.decode(errors="replace").rstrip())
    return process.returncode


def own_uv() -> str:
    from uv import find_uv_bin

    return os.path.realpath(find_uv_bin())


class Host:
    """A Python of this machine."""

    def __init__(self, executable: str) -> None:
        self.title = self.identity = executable
        self.python = cache(self._probe)

    def _probe(self) -> Python:
        try:
            reply = subprocess.run([self.title, "-I", "-c", PROBE], capture_output=True, check=True)
        except (OSError, subprocess.CalledProcessError) as problem:
            cause = getattr(problem, "strerror", None) or "it is not a working Python 3"
            raise TargetError(
                f"The target's `python`, {self.title}, cannot run: {cause}."
            ) from None
        return probed(reply.stdout.decode())

    def uv(self) -> str:
        return own_uv()

    def run(self, command: Command, hear: Callable[[str], None]) -> int:
        inherited = {n: value for n, value in os.environ.items() if not n.startswith("UV_")}
        return run_here(command.words, {**inherited, **command.variables}, hear)
