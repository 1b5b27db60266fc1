"""Builds a virtual environment with uv, on top of a Python and the packages that it has."""

from __future__ import annotations

import contextlib
import importlib.util
import itertools
import os
import re
import shutil
import sys
import tempfile
import time
import urllib.parse
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from site import addsitedir

from farside.model.environment import Environment, Index, canonical, name_of, pin_of
from farside.model.errors import TargetError
from farside.model.interpreter import Python
from farside.model.progress import Reporter
from farside.model.units import count_of, format_duration
from farside.node.staging.build_site import Command, Host, Place
from farside.node.staging.indexes import Indexes, toml_text
from farside.state.build_once import key_of, once
from farside.state.files import append, read_bytes, remove_tree
from farside.state.gc_lock import submitting
from farside.state.home import Home
from farside.state.staging_spec import LEFT_OUT, left_out_of

_STAND_IN = "farside-stand-in"
_SOURCES = ("index-url", "uv-index", "extra-index-url", "find-links", "no-index")
TOOL = "tool"  # Marks one that farside itself imports from: no job names it, and `gc` leaves it.
_WANTED = "pyproject.toml"
_RETRIED = "retried"  # Marks one that was built again, with no more in it than before.
_REST = 86400  # Seconds until it is built once more.
_NO_EXCUSE = r"(?i)hash mismatch|failed to (fetch|download)|request failed|timed out|no space left"
_STEPS = r"\s*(Resolved|Download|Building|Built|Prepared|Installed)\b"


class _Failed(Exception):
    """Holds what uv printed."""


class Builder:
    """`across` builds with the place's own Python for `base`, which cannot be run here."""

    def __init__(
        self, home: Home, wanted: Environment, place: Place, index: Index, reporter: Reporter
    ) -> None:
        self._home = home
        self._wanted = wanted
        self._place = place
        self._indexes = Indexes([*index, *wanted.indexes], wanted.gpu, wanted.sources)
        self._reporter = reporter

    def build(self, folder: str, base: Python, *, across: bool = False) -> None:
        """Make the environment at `folder`, from where it can be moved."""
        began, builder = time.monotonic(), self._place.python()
        assert builder is not None
        self._reporter.progress("Building its environment.")
        self._home.make(self._home.environments)
        flags = [f"--python={folder}/bin/python", *self._indexes.flags()]
        if across:
            flags += [f"--python-version={base.version}", f"--python-platform={base.platform}"]
        try:
            self._uv("venv", "--relocatable", f"--python={builder.executable}", folder)
            site = Path(folder, f"lib/python{builder.version}/site-packages")
            _stand_in_for(base.installed, site)
            with self._scratch(folder) as scratch:
                left_out = self._install_what_can_be(scratch, flags, compile=not across)
        except _Failed as failure:
            for line in str(failure).splitlines()[-30:]:
                self._reporter.note(line)
            raise TargetError(f"Its packages could not be installed: {_cause(failure)}") from None
        for mark in site.glob(f"*.dist-info/{_STAND_IN}"):
            remove_tree(str(mark.parent))
        # Not --system-site-packages, which would pass over a base that is itself virtual.
        adds = "".join(f"import site; site.addsitedir({path!r})\n" for path in base.sites)
        (site / "zz_farside.pth").write_text(adds)
        Path(folder, LEFT_OUT).write_text("".join(left_out), "utf-8")
        count, took = len(list(site.glob("*.dist-info"))), time.monotonic() - began
        packages = count_of(count, "package") + f" for {self._wanted.origin}" * bool(
            self._wanted.origin
        )
        self._reporter.note(f"Installed {packages} in {format_duration(took)}.")

    @contextlib.contextmanager
    def _scratch(self, folder: str) -> Iterator[Path]:
        """A folder for uv's input, with the wheels that no index has."""
        named = f"{os.path.basename(folder)}."  # So that `gc` knows one that was left.
        with tempfile.TemporaryDirectory(prefix=named, dir=self._home.environments) as scratch:
            for name, blob in self._wanted.wheels.items():
                shutil.copyfile(f"{self._home.blobs}/{blob}", f"{scratch}/{name}")
            yield Path(scratch)

    def could_add_to(self, folder: str) -> bool:
        """Whether a package that was left out of an environment can now be resolved."""
        missing = left_out_of(folder)
        flags = [f"--python={folder}/bin/python", *self._indexes.flags()]
        had = [each for each in self._wanted.optional if name_of(each) not in missing]
        with self._scratch(folder) as scratch:
            for each in set(self._wanted.optional).difference(had):
                given = self._write_input([*self._wanted.required, *had, each], scratch)
                with contextlib.suppress(_Failed):
                    self._uv("pip", "compile", *flags, *given, "--quiet", _WANTED)
                    return True
        return False

    def _install_what_can_be(self, scratch: Path, flags: list[str], *, compile: bool) -> list[str]:
        """Returns a line for what was left out."""
        wanted, left_out = self._wanted, list[str]()
        required, optional = list(wanted.required), list(wanted.optional)
        while True:
            try:
                self._install([*required, *optional], scratch, flags, compile)
                return left_out
            except _Failed as failure:
                named = set(map(canonical, re.findall(r"\w[\w.-]*\w", _cause(failure))))
                blamed = [each for each in optional if name_of(each) in named]
                if not blamed or re.search(_NO_EXCUSE, str(failure)):
                    raise
                optional = [each for each in optional if each not in blamed]
                left_out.append(f"Left out {', '.join(blamed)}: {_cause(failure)}\n")

    def _write_input(self, requirements: list[str], scratch: Path) -> list[str]:
        """Write what uv is to read, and return the flags that name it.

        The requirements are in a pyproject.toml, since only that can give a package its own index.
        """

        def file(name: str, lines: Sequence[str]) -> str:
            (scratch / name).write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
            return name  # Bare, since uv splits some of these paths at spaces.

        wanted = self._wanted
        wheels = [
            f"{name.partition('-')[0]} @ file://{urllib.parse.quote(str(scratch / name))}"
            for name in wanted.wheels
        ]
        named = [line for line in requirements if name_of(line)]
        project = ["[project]", 'name = "farside-job"', 'version = "0"']
        file(_WANTED, [*project, f"dependencies = {toml_text(named)}", self._indexes.tables()])
        constraints = [*wanted.constraints, *wheels, *self._with_hashes(requirements)]
        return [
            f"--directory={scratch}",
            f"--constraints={file('constraints.txt', constraints)}",
            f"--overrides={file('overrides.txt', wanted.overrides)}",
            # A job has the farside of its runner, and no index is to be asked for another.
            f"--excludes={file('excluded.txt', ['farside'])}",
        ]

    def _with_hashes(self, requirements: list[str]) -> Iterator[str]:
        """A constraint for each locked version, by which uv checks its files."""
        for line in (*requirements, *self._wanted.constraints):
            if hashes := self._wanted.hashes.get(pin_of(line)):
                _, semicolon, marker = line.partition(";")
                flags = "".join(f" --hash={each}" for each in hashes)
                yield pin_of(line) + semicolon + marker + flags

    def _install(
        self, requirements: list[str], scratch: Path, flags: list[str], compile: bool
    ) -> None:
        flags = [*flags, *self._write_input(requirements, scratch)]
        urls = [line for line in requirements if not name_of(line)]
        (scratch / "urls.txt").write_text("".join(f"{url}\n" for url in urls), "utf-8")
        files = [_WANTED, "urls.txt"] if urls else [_WANTED]
        if self._wanted.preferred:  # What is already in the output file stays, where it can.
            (scratch / "pins.txt").write_text("\n".join(self._wanted.preferred), "utf-8")
            self._uv("pip", "compile", *flags, "--quiet", *files, "--output-file=pins.txt")
            flags.append("--constraints=pins.txt")
        if compile:
            flags.append("--compile-bytecode")
        self._uv("pip", "install", *flags, *(f"--requirements={name}" for name in files))

    def _uv(self, *words: str) -> None:
        said: list[str] = []

        def hear(line: str) -> None:
            said.append(line)
            if re.match(_STEPS, line):
                compiling = "Installed" in line and "--compile-bytecode" in words
                step = line.strip() + "; compiling them" * compiling
                self._reporter.progress(f"Building its environment: {step}.")

        uv, folder = self._place.uv(), self._home.environments
        ours = {"UV_CACHE_DIR": f"{folder}/.cache", "UV_PYTHON_DOWNLOADS": "never", "NO_COLOR": "1"}
        variables = {**self._indexes.variables(), **ours, "UV_NO_CONFIG": "1", "UV_NO_WRAP": "1"}
        command = Command([uv, *words], variables, [folder], [uv, *self._indexes.paths()])
        if self._place.run(command, hear):
            raise _Failed("\n".join(said))


def _stand_in_for(installed: Sequence[str], site: Path) -> None:
    """uv looks only inside an environment, so it is shown there what the base already has."""
    seen = set()
    for metadata in installed:
        named = re.match(r"Name: ([\w.-]+)\s+Version: ([\w.!+]+)\s*$", metadata, re.MULTILINE)
        if named and canonical(named[1]) not in seen:
            seen.add(canonical(named[1]))
            folder = site / f"{canonical(named[1]).replace('-', '_')}-{named[2]}.dist-info"
            folder.mkdir()
            (folder / "METADATA").write_text(f"Metadata-Version: 2.1\n{metadata}", "utf-8")
            (folder / _STAND_IN).touch()
            names = ("METADATA", _STAND_IN, "RECORD")
            (folder / "RECORD").write_text("".join(f"{folder.name}/{n},,\n" for n in names))


def _cause(failure: _Failed) -> str:
    """uv's own explanation, as one sentence."""
    told = re.split(r"(?m)^\s*(?:\xd7|error:)", str(failure), maxsplit=1)[-1]
    lines = [re.sub(r"^\W*(cause:|Caused by:)?\s*|:$", "", line) for line in told.split("\n")]
    causes = (line for line in itertools.takewhile(bool, lines) if "No solution found" not in line)
    return f"{': '.join(causes)[:500].rstrip('.')}."


def _make_empty(folder: str, base: Python) -> None:
    """It gives `python` the right meaning, hides the machine's own packages, and needs no uv."""
    os.makedirs(f"{folder}/lib/python{base.version}/site-packages")
    os.mkdir(f"{folder}/bin")
    adopt(Path(folder), base)


def adopt(folder: Path, base: Python) -> None:
    """Make a folder that is laid out as an environment belong to a Python."""
    for name in ("python", "python3", f"python{base.version}"):
        (folder / "bin" / name).symlink_to(base.executable)
    home = os.path.dirname(base.executable)
    (folder / "pyvenv.cfg").write_text(f"home = {home}\ninclude-system-site-packages = false\n")


def _was_retried_lately(folder: str) -> bool:
    mark = f"{folder}/{_RETRIED}"
    return os.path.exists(mark) and time.time() < os.path.getmtime(mark) + _REST


def ensure_environment(
    home: Home, wanted: Environment, place: Place, index: Index, reporter: Reporter
) -> str:
    """The folder of that environment, built now unless it was before."""
    base = place.python()
    assert base is not None
    # Logins change more often than what they give access to.
    sources = [re.sub(r"//[^/]*@", "//", value) for name, value in index if name in _SOURCES]
    empty = not wanted.required and not wanted.optional
    builder = Builder(home, wanted, place, index, reporter)

    def ensure(folder: str) -> str:
        return once(
            folder,
            lambda draft: _make_empty(draft, base) if empty else builder.build(draft, base),
            lambda: reporter.progress("Waiting for another job to build its environment."),
        )

    folder = f"{home.environments}/{key_of(wanted, place.identity, base, [] if empty else sources)}"
    is_new = not os.path.isdir(folder)
    ensure(folder)
    # Running jobs use an environment, so one that gets what was left out is another.
    while left_out_of(folder) and not is_new:
        successor = f"{home.environments}/{key_of(os.path.basename(folder))}"
        is_new = not os.path.isdir(successor)
        if is_new and (_was_retried_lately(folder) or not builder.could_add_to(folder)):
            break
        before, folder = left_out_of(folder), ensure(successor)
        if is_new and left_out_of(folder) == before:  # It resolves, but cannot be built.
            append(f"{folder}/{_RETRIED}", b"")
    for line in read_bytes(f"{folder}/{LEFT_OUT}").decode().splitlines():
        reporter.note(line)
    return folder


def provide(
    home: Home, library: str | None, uv: Callable[[], str | None], index: Index, reporter: Reporter
) -> None:
    """On a machine with no farside of its own, install a library that this process needs."""
    if library and not importlib.util.find_spec(library):
        here, wanted = (
            Host(sys.executable, uv(), bare=True),
            Environment([library], origin="farside itself"),
        )
        with submitting(home):
            folder = ensure_environment(home, wanted, here, index, reporter)
            append(f"{folder}/{TOOL}", b"")
        addsitedir(str(next(Path(folder).glob("lib/*/site-packages"))))
