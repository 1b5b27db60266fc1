"""Decides which packages a job gets."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Sequence

from farside.config.documents import read_toml
from farside.model.environment import Environment, canonical_name, name_of, pin_of
from farside.model.errors import SpecError
from farside.pack.companions import companions
from farside.pack.declared import Declared, LocalPackage, names_of_extras
from farside.pack.import_graph import ImportGraph
from farside.pack.installed import Package, installed_packages
from farside.pack.linux_requirements import for_linux, index_version, libraries_with_plug_in
from farside.pack.lockfiles import read_declarations
from farside.pack.name_scan import find_needs
from farside.pack.source_archive import SOURCE_SUFFIX, normal_file_name, store_source
from farside.pack.wheels import (
    is_for_another_system,
    is_foreign_tag,
    store_project_wheel,
    store_wheel,
)
from farside.state import blobs
from farside.state.files import within
from farside.state.home import Home


class PackageChooser:
    """Gathers what a project declares and what its code imports into an `Environment`."""

    def __init__(self, home: Home, declared: Declared | None, project: str) -> None:
        """Start from what was declared, if anything. `project` is the project's folder."""
        self._home = home
        self._project = project
        self._installed = installed_packages()
        self._has_declarations = declared is not None
        self._declared = declared or Declared()
        self._required = [self._prefer_editable(line) for line in self._declared.requirements]
        self._optional = [self._pinned(name) for name in self._declared.optional]
        self._wheels: dict[str, str] = {}  # Blobs by file name.
        self._projects_read: set[LocalPackage] = set()
        self.roots: list[str] = []  # To import from: the project's parts that are not installed.

        for local in self._declared.local_packages:  # The list grows, if a folder names others.
            self._add_local_package(local)
        installed_from = {package.source for package in self._installed.by_name.values()}
        for folder in self._declared.installable_folders:
            if folder not in installed_from and within(folder, project):
                self._add_uninstalled_project(folder)

    def _prefer_editable(self, line: str) -> str:
        """A requirement, less its repository if the package is an editable install here.

        `pip freeze` gives the address of such a package's repository, not its folder.
        """
        package = self._installed.by_name.get(name_of(line))
        if "@ git+" in line and package and package.editable:
            return name_of(line)
        return line

    def _pinned(self, name: str) -> str:
        """A requirement for the version that is installed here, if that came from an index."""
        package = self._installed.by_name.get(canonical_name(name))
        if not package or package.source or package.url:
            return name
        return f"{name}=={index_version(canonical_name(name), package.version, keep_cpu=True)}"

    def _add_local_package(self, local: LocalPackage) -> None:
        """Add a wheel or a project's folder that a declaration names."""
        path = local.path
        installed_as = [
            name for name, package in self._installed.by_name.items() if package.source == path
        ]
        if path.endswith((".whl", SOURCE_SUFFIX)):
            file_name = normal_file_name(os.path.basename(path))
            with open(path, "rb") as file:
                self._wheels[file_name] = blobs.put_file(self._home, file)
            self._required.append(_name_in_wheel(file_name) + local.extras)
        elif installed_as:
            self._required.append(installed_as[0] + local.extras)
        elif not within(path, self._project):
            raise SpecError(f"{path} travels only if it is installed here; `pip install -e` it.")
        elif local not in self._projects_read:
            self._projects_read.add(local)
            self._add_uninstalled_project(path)
            if not self._declared.is_complete:
                self._add_dependencies_of(path, names_of_extras(local.extras))

    def _add_uninstalled_project(self, folder: str) -> None:
        """Give the job a project's version and commands. Its code travels anyway."""
        root = f"{folder}/src" if os.path.isdir(f"{folder}/src") else folder
        if root in self.roots:
            return
        self.roots.append(root)
        project = read_toml(f"{folder}/pyproject.toml").get("project", {})
        if "name" in project and "version" in project:
            wheel = store_project_wheel(self._home, project)
            self._wheels[wheel.file_name] = wheel.blob
            self._required.append(canonical_name(project["name"]))

    def _add_dependencies_of(self, folder: str, extras: list[str]) -> None:
        """Add what a project that is not installed here declares."""
        pyproject = f"{folder}/pyproject.toml"
        if not os.path.isfile(pyproject):
            if extras:
                raise SpecError(
                    f"{folder} has no pyproject.toml that tells its extras; `pip install -e` it."
                )
            return
        inner = Declared()
        read_declarations(inner, pyproject, extras)
        self._required += inner.requirements
        self._optional += [self._pinned(name) for name in inner.optional]
        outer = self._declared
        outer.local_packages += inner.local_packages
        outer.constraints += inner.constraints
        outer.overrides += inner.overrides
        outer.indexes += inner.indexes
        outer.sources = {**inner.sources, **outer.sources}
        outer.hashes.update(inner.hashes)

    def add_imports(self, graph: ImportGraph, programs: Iterable[str], words: set[str]) -> None:
        """Add what the code imports and no declaration covers. `words` are a function's own."""
        used = self._used_packages(graph, programs)
        if not self._has_declarations:
            words = find_needs([], (), list(graph.files)).words | words
            for name in companions(self._installed, graph.installed_modules, words, list(used)):
                used.setdefault(name, False)
        covered = self._closure(self._required)
        for name in sorted(used.keys() - covered.keys() - {"farside"}):
            is_certain = used[name]
            if is_certain and not self._has_declarations:
                self._required.append(self._pinned(name))
            else:
                self._optional.append(self._pinned(name))

    def _used_packages(self, graph: ImportGraph, programs: Iterable[str]) -> dict[str, bool]:
        """The installed packages that the code imports or runs, each with whether that is certain.

        An editable package travels as source, so `graph` is extended through its files too.
        """
        used = {}
        for program in programs:
            for name in self._installed.with_program(program):
                used[name] = False
        editable = {
            name: package
            for name, package in self._installed.by_name.items()
            if package.editable and name != "farside"
        }
        while True:
            files_before = len(graph.files)
            for module, is_certain in graph.installed_modules.items():
                for name in self._installed.providing(module):
                    used[name] = used.get(name, False) or is_certain
            for path in graph.own_modules:
                if owner := _innermost_owner(path, editable):
                    # Its code travels whatever happens; this brings what it says it needs.
                    used.setdefault(owner, False)
            needed = self._closure([*self._required, *used])
            for name in needed.keys() & editable.keys():
                modules = {name.replace("-", "_"), *editable[name].modules}
                graph.follow({module: False for module in modules if module.isidentifier()})
            if len(graph.files) == files_before:
                return used

    def _closure(self, lines: Iterable[str]) -> dict[str, Package]:
        """The installed packages that some requirements lead to."""
        return self._installed.closure(_name_and_extras(line) for line in lines)

    def require(self, names: Sequence[str]) -> None:
        self._required += names

    def offer(self, requirements: Sequence[str]) -> None:
        """Add packages that the job can do without, unless it names them itself."""
        named = {name_of(line) for line in (*self._required, *self._optional)}
        self._optional += [line for line in requirements if name_of(line) not in named]

    def choose(
        self, *, gpu: bool, linux: bool, like_here: bool, gpu_models: Sequence[str] = ()
    ) -> Environment | None:
        """The environment, or None if it would be empty.

        `like_here` prefers this Python's versions, and sends what it has from no index.
        """
        declared = self._declared
        if linux:
            self._refuse_foreign_wheels()
        constraints = list(declared.constraints)
        preferred = []
        for name, package in self._packages_to_reproduce(like_here).items():
            if package.source:
                self._add_wheel_of(name, package, linux=linux)
            elif package.url:
                constraints.append(f"{name} @ {package.url}")
            else:
                preferred.append(f"{name}=={index_version(name, package.version)}")
        with_plug_in = libraries_with_plug_in(self._required)

        def adapt(line: str) -> str | None:
            """A requirement as the target needs it. None if that has no use for it."""
            keeps_chosen_build = name_of(line) in declared.sources and not gpu
            if keeps_chosen_build or not linux:
                return line
            has_own_index = bool(declared.indexes or declared.sources)
            return for_linux(line, gpu, has_own_index, with_plug_in)

        def adapt_all(lines: Iterable[str]) -> list[str]:
            adapted = {adapt(line) for line in lines}
            return sorted(line for line in adapted if line and name_of(line) != "farside")

        # A package that gets another build than was locked has other files.
        rebuilt = set()
        for line in (*self._required, *self._optional, *constraints):
            if pin_of(adapt(line) or "") != pin_of(line):
                rebuilt.add(name_of(line))
        hashes = {pin: each for pin, each in declared.hashes.items() if name_of(pin) not in rebuilt}

        environment = Environment(
            required=adapt_all(self._required),
            optional=adapt_all(self._optional),
            constraints=adapt_all(constraints),
            preferred=adapt_all(preferred),
            wheels=self._wheels,
            indexes=declared.indexes,
            gpu=gpu,
            gpu_models=gpu_models,
            origin=declared.origin,
            sources=declared.sources,
            hashes=hashes,
            overrides=adapt_all(declared.overrides),
        )
        return environment if environment.required or environment.optional else None

    def _refuse_foreign_wheels(self) -> None:
        """Refuse a wheel that a declaration names, if Linux cannot install it."""
        for local in self._declared.local_packages:
            file_name = os.path.basename(local.path)
            if file_name.endswith(".whl") and is_foreign_tag(file_name):
                raise SpecError(_not_for_linux(_name_in_wheel(file_name), local.path))

    def _packages_to_reproduce(self, like_here: bool) -> dict[str, Package]:
        """The installed packages that the job is to have as they are here."""
        lines = [*self._required, *self._optional]
        have_url = {name_of(line) for line in lines if "@" in line}
        have_wheel = {name_of(_name_in_wheel(file_name)) for file_name in self._wheels}
        declared_paths = self._declared_paths()
        packages = {}
        for name, package in self._closure(lines).items():
            if name in have_url or name in have_wheel:
                continue
            if like_here or package.source in declared_paths:
                packages[name] = package
        return packages

    def _add_wheel_of(self, name: str, package: Package, *, linux: bool) -> None:
        """Send a package that was installed from a file or folder of this machine."""
        if linux and is_for_another_system(package):
            if source := store_source(self._home, name, package):
                self._wheels[source.file_name] = source.blob
                return
            if name in self._closure(self._required):
                raise SpecError(_not_for_linux(name, str(package.source)))
        # What the project declares now stands over what it did when it was installed.
        has_stale_requirements = (
            self._has_declarations
            and package.source == self._project
            and package.source not in self._declared_paths()
        )
        wheel = store_wheel(self._home, name, package, with_requirements=not has_stale_requirements)
        self._wheels[wheel.file_name] = wheel.blob

    def _declared_paths(self) -> set[str]:
        return {local.path for local in self._declared.local_packages}


def read_ahead() -> None:
    """Read what a `PackageChooser` asks of every installed package, so that the next is quick."""
    for package in installed_packages().by_name.values():
        _ = package.modules, package.source


def _not_for_linux(name: str, origin: str) -> str:
    return (
        f"{name}, from {origin}, is not compiled for Linux, and its source is not there to build "
        "from. Install it from its source folder or an index, or name a wheel for Linux in "
        "`packages`."
    )


def _name_and_extras(line: str) -> tuple[str, list[str]]:
    """Those of a requirement: `jax[cuda12]>=0.4` gives `jax` and `["cuda12"]`."""
    extras = re.match(r"[^@;\[]*\[(.*?)\]", line)
    return name_of(line), names_of_extras(extras[1] if extras else "")


def _name_in_wheel(file_name: str) -> str:
    return file_name.partition("-")[0]


def _innermost_owner(path: str, packages: dict[str, Package]) -> str | None:
    """The package whose source folder holds a path. Of several, the deepest."""
    owners = [
        (len(package.source), name)
        for name, package in packages.items()
        if package.source and within(path, package.source)
    ]
    if not owners:
        return None
    _, name = max(owners)
    return name
