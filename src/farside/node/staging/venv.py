"""Builds a virtual environment with uv, on top of a Python and the packages that it has."""

from __future__ import annotations

import contextlib
import importlib.util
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

from farside.model.environment import Environment, IndexOptions, canonical_name, name_of, pin_of
from farside.model.errors import TargetError
from farside.model.interpreter import Python
from farside.model.progress import Reporter
from farside.model.units import count_of, format_duration
from farside.node.staging.build_site import BuildSite, Command, HostSite
from farside.node.staging.indexes import Indexes, toml_text, without_login
from farside.state.build_once import key_of, once
from farside.state.files import append, read_bytes, remove_tree
from farside.state.gc_lock import submitting
from farside.state.home import Home
from farside.state.staging_spec import LEFT_OUT, left_out_of

# Empty files that mark an environment.
TOOL = "tool"  # farside itself imports from it: no job names it, and `gc` leaves it.
_RETRIED = "retried"  # It was built again, with no more in it than before.
_RETRY_INTERVAL = 86400  # Seconds until such a one is built once more.

_STAND_IN = "farside-stand-in"  # Marks the metadata of a package that is really the base's.
_PYPROJECT = "pyproject.toml"
# The options that say where packages come from, and so belong in an environment's key.
_SOURCE_OPTIONS = ("index-url", "uv-index", "extra-index-url", "find-links", "no-index")

# uv's words for the failures that are no reason to leave a package out, and for its steps.
_NOT_THE_PACKAGES_FAULT = (
    r"(?i)hash mismatch|failed to (fetch|download)|request failed|timed out|no space left"
)
_STEPS = r"\s*(Resolved|Download|Building|Built|Prepared|Installed)\b"
_SHOWN_OF_FAILURE = 30  # The last lines of uv's output.
_LONGEST_CAUSE = 500  # Characters.


class _UvFailed(Exception):
    """uv exited with an error. The exception's text is all that it printed."""


class EnvironmentBuilder:
    """Builds one wanted environment at a build site."""

    def __init__(
        self,
        home: Home,
        wanted: Environment,
        site: BuildSite,
        index: IndexOptions,
        reporter: Reporter,
    ) -> None:
        self._home = home
        self._wanted = wanted
        self._site = site
        self._indexes = Indexes([*index, *wanted.indexes], wanted.gpu, wanted.sources)
        self._reporter = reporter

    def build(self, folder: str, base: Python, *, across: bool = False) -> None:
        """Make the environment at `folder`, from where it can be moved.

        With `across`, `base` cannot be run here, and the site's own Python builds for it.
        """
        began = time.monotonic()
        python = self._site.python()
        assert python is not None
        self._reporter.progress("Building its environment.")
        self._home.make(self._home.environments)
        flags = self._flags_for(folder)
        if across:
            flags += [f"--python-version={base.version}", f"--python-platform={base.platform}"]
        site_packages = Path(folder, f"lib/python{python.version}/site-packages")
        try:
            self._uv("venv", "--relocatable", f"--python={python.executable}", folder)
            _add_stand_ins(base.installed, site_packages)
            with self._scratch(folder) as scratch:
                left_out = self._install_what_can_be(scratch, flags, compile=not across)
        except _UvFailed as failure:
            for line in str(failure).splitlines()[-_SHOWN_OF_FAILURE:]:
                self._reporter.note(line)
            raise TargetError(f"Its packages could not be installed: {_cause(failure)}") from None
        _remove_stand_ins(site_packages)
        _add_base_to_path(base, site_packages)
        Path(folder, LEFT_OUT).write_text("".join(left_out), "utf-8")
        self._note_installed(site_packages, began)

    def _note_installed(self, site_packages: Path, began: float) -> None:
        count = len(list(site_packages.glob("*.dist-info")))
        packages = count_of(count, "package")
        if self._wanted.origin:
            packages += f" for {self._wanted.origin}"
        took = format_duration(time.monotonic() - began)
        self._reporter.note(f"Installed {packages} in {took}.")

    def _flags_for(self, folder: str) -> list[str]:
        """The flags that point `uv pip` at an environment and its indexes."""
        return [f"--python={folder}/bin/python", *self._indexes.flags()]

    @contextlib.contextmanager
    def _scratch(self, folder: str) -> Iterator[Path]:
        """A folder for uv's input, with the wheels that no index has."""
        prefix = f"{os.path.basename(folder)}."  # So that `gc` knows one that was left.
        with tempfile.TemporaryDirectory(prefix=prefix, dir=self._home.environments) as scratch:
            for name, blob in self._wanted.wheels.items():
                shutil.copyfile(f"{self._home.blobs}/{blob}", f"{scratch}/{name}")
            yield Path(scratch)

    def could_add_to(self, folder: str) -> bool:
        """Whether a package that was left out of an environment can now be resolved."""
        left_out = left_out_of(folder)
        flags = self._flags_for(folder)
        optional = self._wanted.optional
        installed = [line for line in optional if name_of(line) not in left_out]
        with self._scratch(folder) as scratch:
            for candidate in set(optional) - set(installed):
                requirements = [*self._wanted.required, *installed, candidate]
                input_flags = self._write_input(requirements, scratch)
                with contextlib.suppress(_UvFailed):
                    self._uv("pip", "compile", *flags, *input_flags, "--quiet", _PYPROJECT)
                    return True
        return False

    def _install_what_can_be(self, scratch: Path, flags: list[str], *, compile: bool) -> list[str]:
        """Install all, except the optional packages that fail. Returns lines that name those."""
        optional = list(self._wanted.optional)
        left_out: list[str] = []
        while True:
            try:
                self._install([*self._wanted.required, *optional], scratch, flags, compile=compile)
                return left_out
            except _UvFailed as failure:
                blamed = _blamed_by(failure, optional)
                if not blamed:
                    raise
                optional = [line for line in optional if line not in blamed]
                left_out.append(f"Left out {', '.join(blamed)}: {_cause(failure)}\n")

    def _write_input(self, requirements: list[str], scratch: Path) -> list[str]:
        """Write what uv is to read, and return the flags that name it.

        The requirements are in a pyproject.toml, since only that can give a package its own index.
        """
        named = [line for line in requirements if name_of(line)]
        project = [
            "[project]",
            'name = "farside-job"',
            'version = "0"',
            f"dependencies = {toml_text(named)}",
            self._indexes.tables(),
        ]
        constraints = [
            *self._wanted.constraints,
            *(_wheel_requirement(scratch / name) for name in self._wanted.wheels),
            *self._with_hashes(requirements),
        ]
        _write_lines(scratch / _PYPROJECT, project)
        _write_lines(scratch / "constraints.txt", constraints)
        _write_lines(scratch / "overrides.txt", self._wanted.overrides)
        # A job has the farside of its runner, and no index is to be asked for another.
        _write_lines(scratch / "excluded.txt", ["farside"])
        return [
            f"--directory={scratch}",
            # Bare names, since uv splits some of these paths at spaces.
            "--constraints=constraints.txt",
            "--overrides=overrides.txt",
            "--excludes=excluded.txt",
        ]

    def _with_hashes(self, requirements: list[str]) -> Iterator[str]:
        """A constraint for each locked version, by which uv checks its files."""
        for line in (*requirements, *self._wanted.constraints):
            pin = pin_of(line)
            hashes = self._wanted.hashes.get(pin)
            if hashes:
                _, semicolon, marker = line.partition(";")
                flags = "".join(f" --hash={digest}" for digest in hashes)
                yield pin + semicolon + marker + flags

    def _install(
        self, requirements: list[str], scratch: Path, flags: list[str], *, compile: bool
    ) -> None:
        flags = [*flags, *self._write_input(requirements, scratch)]
        urls = [line for line in requirements if not name_of(line)]
        _write_lines(scratch / "urls.txt", urls)
        files = [_PYPROJECT, "urls.txt"] if urls else [_PYPROJECT]
        if self._wanted.preferred:  # What is already in the output file stays, where it can.
            (scratch / "pins.txt").write_text("\n".join(self._wanted.preferred), "utf-8")
            self._uv("pip", "compile", *flags, "--quiet", *files, "--output-file=pins.txt")
            flags.append("--constraints=pins.txt")
        if compile:
            flags.append("--compile-bytecode")
        self._uv("pip", "install", *flags, *(f"--requirements={name}" for name in files))

    def _uv(self, *words: str) -> None:
        """Run uv at the build site, and report its steps. Raises `_UvFailed`."""
        lines: list[str] = []

        def on_line(line: str) -> None:
            lines.append(line)
            if re.match(_STEPS, line):
                step = line.strip()
                if "Installed" in line and "--compile-bytecode" in words:
                    step += "; compiling them"
                self._reporter.progress(f"Building its environment: {step}.")

        uv = self._site.uv()
        environments = self._home.environments
        variables = {
            **self._indexes.variables(),
            "UV_CACHE_DIR": f"{environments}/.cache",
            "UV_PYTHON_DOWNLOADS": "never",
            "NO_COLOR": "1",
            "UV_NO_CONFIG": "1",
            "UV_NO_WRAP": "1",
        }
        command = Command(
            words=[uv, *words],
            variables=variables,
            writes=[environments],
            reads=[uv, *self._indexes.paths()],
        )
        status = self._site.run(command, on_line)
        if status:
            raise _UvFailed("\n".join(lines))


def _write_lines(path: Path, lines: Sequence[str]) -> None:
    path.write_text("".join(f"{line}\n" for line in lines), "utf-8")


def _wheel_requirement(wheel: Path) -> str:
    package = wheel.name.partition("-")[0]
    return f"{package} @ file://{urllib.parse.quote(str(wheel))}"


def _add_stand_ins(installed: Sequence[str], site_packages: Path) -> None:
    """Write the metadata of the base's packages into an environment, since uv looks only there."""
    seen = set()
    for metadata in installed:
        found = re.match(r"Name: ([\w.-]+)\s+Version: ([\w.!+]+)\s*$", metadata, re.MULTILINE)
        if not found:
            continue
        package = canonical_name(found[1])
        version = found[2]
        if package in seen:
            continue
        seen.add(package)
        folder = site_packages / f"{package.replace('-', '_')}-{version}.dist-info"
        folder.mkdir()
        (folder / "METADATA").write_text(f"Metadata-Version: 2.1\n{metadata}", "utf-8")
        (folder / _STAND_IN).touch()
        names = ("METADATA", _STAND_IN, "RECORD")
        (folder / "RECORD").write_text("".join(f"{folder.name}/{name},,\n" for name in names))


def _remove_stand_ins(site_packages: Path) -> None:
    for mark in site_packages.glob(f"*.dist-info/{_STAND_IN}"):
        remove_tree(str(mark.parent))


def _add_base_to_path(base: Python, site_packages: Path) -> None:
    """Let an environment import the packages of its base."""
    # Not --system-site-packages, which would pass over a base that is itself virtual.
    lines = [f"import site; site.addsitedir({path!r})\n" for path in base.sites]
    (site_packages / "zz_farside.pth").write_text("".join(lines))


def _blamed_by(failure: _UvFailed, requirements: list[str]) -> list[str]:
    """The requirements that uv's explanation names. Empty if the fault is not a package's."""
    if re.search(_NOT_THE_PACKAGES_FAULT, str(failure)):
        return []
    words = {canonical_name(word) for word in re.findall(r"\w[\w.-]*\w", _cause(failure))}
    return [line for line in requirements if name_of(line) in words]


def _cause(failure: _UvFailed) -> str:
    """uv's own explanation, as one sentence."""
    # It begins with "error:" or a multiplication sign, and goes on to the first empty line.
    explanation = re.split(r"(?m)^\s*(?:\xd7|error:)", str(failure), maxsplit=1)[-1]
    causes = []
    for line in explanation.split("\n"):
        cause = re.sub(r"^\W*(cause:|Caused by:)?\s*|:$", "", line)
        if not cause:
            break
        if "No solution found" not in cause:
            causes.append(cause)
    sentence = ": ".join(causes)[:_LONGEST_CAUSE]
    return f"{sentence.rstrip('.')}."


def _make_empty(folder: str, base: Python) -> None:
    """Make an environment with no packages, which needs no uv.

    It gives `python` the right meaning, and hides the machine's own packages.
    """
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
    return os.path.exists(mark) and time.time() < os.path.getmtime(mark) + _RETRY_INTERVAL


def ensure_environment(
    home: Home, wanted: Environment, site: BuildSite, index: IndexOptions, reporter: Reporter
) -> str:
    """The folder of that environment, built now unless it was before."""
    base = site.python()
    assert base is not None
    builder = EnvironmentBuilder(home, wanted, site, index, reporter)
    is_empty = not wanted.required and not wanted.optional

    def make(draft: str) -> None:
        if is_empty:
            _make_empty(draft, base)
        else:
            builder.build(draft, base)

    def on_wait() -> None:
        reporter.progress("Waiting for another job to build its environment.")

    def ensure(folder: str) -> None:
        once(folder, make, waiting=on_wait)

    sources = []
    if not is_empty:  # Logins change more often than what they give access to.
        sources = [without_login(value) for name, value in index if name in _SOURCE_OPTIONS]
    folder = f"{home.environments}/{key_of(wanted, site.identity, base, sources)}"
    was_there = os.path.isdir(folder)
    ensure(folder)
    if was_there:
        folder = _most_complete(folder, builder, ensure)
    for line in read_bytes(f"{folder}/{LEFT_OUT}").decode().splitlines():
        reporter.note(line)
    return folder


def _most_complete(folder: str, builder: EnvironmentBuilder, ensure: Callable[[str], None]) -> str:
    """The latest successor of an environment, or a new one if that may have more of its packages.

    Running jobs use an environment, so one that gets what was left out is another. Its key is made
    from the name of the one before.
    """
    while left_out := left_out_of(folder):
        environments, name = os.path.split(folder)
        successor = f"{environments}/{key_of(name)}"
        if os.path.isdir(successor):
            folder = successor
            continue
        if _was_retried_lately(folder) or not builder.could_add_to(folder):
            return folder
        ensure(successor)
        if left_out_of(successor) == left_out:  # It resolves, but cannot be built.
            append(f"{successor}/{_RETRIED}", b"")
        return successor
    return folder


def provide(
    home: Home,
    library: str | None,
    uv: Callable[[], str | None],
    index: IndexOptions,
    reporter: Reporter,
) -> None:
    """On a machine with no farside of its own, install a library that this process needs."""
    if not library or importlib.util.find_spec(library):
        return
    here = HostSite(sys.executable, uv(), bare=True)
    wanted = Environment(required=[library], origin="farside itself")
    with submitting(home):
        folder = ensure_environment(home, wanted, here, index, reporter)
        append(f"{folder}/{TOOL}", b"")
    site_packages = next(Path(folder).glob("lib/*/site-packages"))
    addsitedir(str(site_packages))
