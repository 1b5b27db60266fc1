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
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from site import addsitedir

from farside.model.environment import Environment, IndexOptions, name_of
from farside.model.errors import TargetError
from farside.model.interpreter import Python, name_and_version
from farside.model.progress import Reporter
from farside.model.units import count_of, format_duration
from farside.node.staging.build_site import BuildSite, Command, HostSite
from farside.node.staging.hardware import Hardware
from farside.node.staging.indexes import Indexes, without_login
from farside.node.staging.torch_build import Choice, TorchChooser
from farside.node.staging.uv_failure import UvFailed
from farside.node.staging.uv_input import write_input
from farside.state.build_once import key_of, once
from farside.state.files import append, read_bytes, remove_tree
from farside.state.gc_lock import submitting
from farside.state.home import Home
from farside.state.staging_spec import (
    BASE_SITES,
    LEFT_OUT,
    UNUSABLE_TORCH,
    has_unusable_torch,
    left_out_of,
    shortfalls_of,
)

# Empty files that mark an environment.
TOOL = "tool"  # farside itself imports from it: no job names it, and `gc` leaves it.
_RETRIED = "retried"  # It was built again, with no more in it than before.
_RETRY_INTERVAL = 86400  # Seconds until such a one is built once more.

_STAND_IN = "farside-stand-in"  # Marks the metadata of a package that is really the base's.
_PINS = "pins.txt"
# The options that say where packages come from, and so belong in an environment's key.
_SOURCE_OPTIONS = (
    "index-url",
    "uv-index",
    "extra-index-url",
    "find-links",
    "no-index",
    "torch-backend",
)

_STEPS = r"\s*(Resolved|Download|Building|Built|Prepared|Installed)\b"  # In uv's output.
_SHOWN_OF_FAILURE = 30  # The last lines of that.


class EnvironmentBuilder:
    """Builds one wanted environment at a build site.

    With `precompile`, all its modules are compiled. Otherwise Python compiles those that are used.
    """

    def __init__(
        self,
        home: Home,
        wanted: Environment,
        site: BuildSite,
        index: IndexOptions,
        reporter: Reporter,
        hardware: Hardware,
        *,
        precompile: bool = False,
    ) -> None:
        self._home = home
        self._wanted = wanted
        self._site = site
        self._index = index
        self._indexes = self._indexes_for(wanted)
        self._reporter = reporter
        self._hardware = hardware
        self._precompile = precompile

    def _indexes_for(self, wanted: Environment) -> Indexes:
        return Indexes([*self._index, *wanted.indexes], wanted.gpu, wanted.sources)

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
                choice, left_out = self._install_what_can_be(base, scratch, flags)
        except UvFailed as failure:
            for line in str(failure).splitlines()[-_SHOWN_OF_FAILURE:]:
                self._reporter.note(line)
            cause = _wrong_processor(self._wanted, base, failure) or failure.cause
            raise TargetError(f"Its packages could not be installed: {cause}") from None
        _remove_stand_ins(site_packages)
        _add_base_to_path(base, site_packages)
        Path(folder, LEFT_OUT).write_text("".join(left_out), "utf-8")
        if not choice.is_usable:
            Path(folder, UNUSABLE_TORCH).touch()
        if choice.note:
            self._reporter.note(choice.note)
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

    def could_improve(self, folder: str, base: Python) -> bool:
        """Whether what an environment had to go without can now be resolved."""
        left_out = left_out_of(folder)
        flags = self._flags_for(folder)
        optional = self._wanted.optional
        installed = [line for line in optional if name_of(line) not in left_out]
        with self._scratch(folder) as scratch:
            choose = self._torch_chooser(base, scratch, flags).choose
            as_it_is = self._wanted._replace(optional=installed)
            if has_unusable_torch(folder) and choose(as_it_is).runs_on(self._hardware):
                return True
            for candidate in set(optional) - set(installed):
                choice = choose(self._wanted._replace(optional=[*installed, candidate]))
                with contextlib.suppress(UvFailed):
                    self._resolve(choice, scratch, flags)
                    return True
        return False

    def _torch_chooser(self, base: Python, scratch: Path, flags: list[str]) -> TorchChooser:
        return TorchChooser(
            self._hardware,
            lambda choice: self._resolve(choice, scratch, flags),
            base=base,
            indexes=self._indexes_for(self._wanted),
        )

    def _install_what_can_be(
        self, base: Python, scratch: Path, flags: list[str]
    ) -> tuple[Choice, list[str]]:
        """Install all, except the optional packages that fail.

        Returns what was installed, and lines that name what was not.
        """
        chooser = self._torch_chooser(base, scratch, flags)
        optional = list(self._wanted.optional)
        left_out: list[str] = []
        while True:
            choice = chooser.choose(self._wanted._replace(optional=optional))
            try:
                self._install(choice, scratch, flags)
                return choice, left_out
            except UvFailed as failure:
                if choice.backend and failure.is_outage:  # Its files are on another host.
                    chooser.may_use_backend = False
                    continue
                blamed = failure.blamed_among(optional)
                if not blamed:
                    raise
                optional = [line for line in optional if line not in blamed]
                left_out.append(f"Left out {', '.join(blamed)}: {failure.cause}\n")

    def _resolve(self, choice: Choice, scratch: Path, flags: list[str]) -> str:
        """Have uv choose every version, and return its pins, each with what asks for it."""
        given = write_input(choice.wanted, self._indexes_for(choice.wanted), scratch)
        pins = scratch / _PINS
        # What is already in the output file stays, where it can.
        pins.write_text("\n".join(choice.wanted.preferred), "utf-8")
        output = ["--quiet", "--annotation-style=line", f"--output-file={_PINS}"]
        self._uv("pip", "compile", *flags, *choice.flags, *given.flags, *output, *given.files)
        return pins.read_text("utf-8")

    def _install(self, choice: Choice, scratch: Path, flags: list[str]) -> None:
        given = write_input(choice.wanted, self._indexes_for(choice.wanted), scratch)
        words = [*flags, *choice.flags, *given.flags]
        if choice.wanted.preferred:
            self._resolve(choice, scratch, flags)
            words.append(f"--constraints={_PINS}")
        if self._precompile:
            words.append("--compile-bytecode")
        self._uv("pip", "install", *words, *(f"--requirements={name}" for name in given.files))

    def _uv(self, *words: str) -> None:
        """Run uv, and once more if a rented machine had to get build tools. Raises `UvFailed`."""
        try:
            self._run_uv(*words)
        except UvFailed as failure:
            if not failure.may_need_build_tools or not isinstance(self._site, HostSite):
                raise
            from farside.node.staging.build_tools import install_build_tools

            if not install_build_tools(self._home, self._reporter):
                raise
            self._run_uv(*words)

    def _run_uv(self, *words: str) -> None:
        """Run uv at the build site, and report its steps. Raises `UvFailed`."""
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
            raise UvFailed("\n".join(lines))


def _wrong_processor(wanted: Environment, base: Python, failure: UvFailed) -> str:
    """The cause and cure, if uv failed on a wheel that was sent from another kind of machine."""
    processor = base.platform.partition("-")[0]
    for file_name in wanted.wheels:
        package = file_name.partition("-")[0]
        is_foreign = "linux" in file_name.rpartition("-")[2] and processor not in file_name
        if is_foreign and failure.blamed_among([package]):
            return (
                f"{file_name} is not compiled for {processor}. Name its source distribution in "
                "`packages`; `uv build --sdist` makes one."
            )
    return ""


def _add_stand_ins(installed: Sequence[str], site_packages: Path) -> None:
    """Write the metadata of the base's packages into an environment, since uv looks only there."""
    seen = set()
    for metadata in installed:
        found = name_and_version(metadata)
        if not found:
            continue
        package, version = found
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
    (site_packages / BASE_SITES).write_text("".join(lines))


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
    home: Home,
    wanted: Environment,
    site: BuildSite,
    index: IndexOptions,
    reporter: Reporter,
    hardware: Hardware,
    *,
    precompile: bool = False,
) -> str:
    """The folder of that environment, built now unless it was before."""
    base = site.python()
    assert base is not None
    builder = EnvironmentBuilder(
        home, wanted, site, index, reporter, hardware, precompile=precompile
    )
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
    key = key_of(wanted._replace(gpu_models=()), site.identity, base, sources, hardware.key())
    folder = f"{home.environments}/{key}"
    was_there = os.path.isdir(folder)
    ensure(folder)
    if was_there:
        folder = _most_complete(folder, base, builder, ensure)
    for line in read_bytes(f"{folder}/{LEFT_OUT}").decode().splitlines():
        reporter.note(line)
    return folder


def _most_complete(
    folder: str, base: Python, builder: EnvironmentBuilder, ensure: Callable[[str], None]
) -> str:
    """The latest successor of an environment, or a new one if that may have more of its packages.

    Running jobs use an environment, so one that gets what was left out is another. Its key is made
    from the name of the one before.
    """
    while shortfalls := shortfalls_of(folder):
        environments, name = os.path.split(folder)
        successor = f"{environments}/{key_of(name)}"
        if os.path.isdir(successor):
            folder = successor
            continue
        if _was_retried_lately(folder) or not builder.could_improve(folder, base):
            return folder
        ensure(successor)
        if shortfalls_of(successor) == shortfalls:  # It resolves, but cannot be built.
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
        folder = ensure_environment(home, wanted, here, index, reporter, Hardware())
        append(f"{folder}/{TOOL}", b"")
    site_packages = next(Path(folder).glob("lib/*/site-packages"))
    addsitedir(str(site_packages))
