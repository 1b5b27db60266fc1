"""Decides which packages a job gets."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Sequence

from farside.config.documents import read_toml
from farside.model.environment import Environment, canonical, name_of, pin_of
from farside.model.errors import SpecError
from farside.pack.companions import companions
from farside.pack.import_graph import Survey
from farside.pack.installed import installed_packages
from farside.pack.linux_requirements import portable
from farside.pack.lockfiles import Declared
from farside.pack.name_scan import find_needs
from farside.pack.wheels import store_project_wheel, store_wheel
from farside.state import blobs
from farside.state.files import within
from farside.state.home import Home


def _with_extras(line: str) -> tuple[str, list[str]]:
    extras = re.match(r"[^@;\[]*\[(.*?)\]", line)
    return name_of(line), re.findall(r"[\w.-]+", extras[1] if extras else "")


class Chooser:
    """Starts from what was declared, if anything. `here` is the project's folder."""

    def __init__(self, home: Home, declared: Declared | None, here: str) -> None:
        self._home, self._here = home, here
        self._packages = installed_packages()
        self._speaks = declared is not None
        self._declared = declared = declared or Declared()
        self._required = list(map(self._as_here, declared.requirements))
        self.roots: list[str] = []  # To import from: the project's parts that are not installed.
        self._optional = [self._pinned(line) for line in declared.doubtful]
        self._wheels: dict[str, str] = {}
        self._folders: set[tuple[str, str]] = set()  # Those that have been read, with their extras.
        for path, extras in declared.paths:  # It grows, if a folder names others.
            self._add_path(path, extras)
        installed = {package.source for package in self._packages.by_name.values()}
        for folder in declared.packaged:
            if folder not in installed and within(folder, here):
                self._add_uninstalled(folder)

    def _as_here(self, line: str) -> str:
        """`pip freeze` gives the address of an editable package's repository, not its folder."""
        package = self._packages.by_name.get(name_of(line))
        return name_of(line) if "@ git+" in line and package and package.editable else line

    def _pinned(self, name: str) -> str:
        """At the version that is installed here, less a label such as +cu126 that no index has."""
        package = self._packages.by_name.get(canonical(name))
        if not package or package.source or package.url:
            return name
        return f"{name}=={re.sub(r'[+](?!cpu).*', '', package.version)}"

    def _add_path(self, path: str, extras: str) -> None:
        names = [name for name, each in self._packages.by_name.items() if each.source == path]
        if path.endswith(".whl"):
            with open(path, "rb") as file:
                self._wheels[os.path.basename(path)] = blobs.put_file(self._home, file)
            self._required.append(os.path.basename(path).partition("-")[0] + extras)
        elif names:
            self._required.append(names[0] + extras)
        elif not within(path, self._here):
            raise SpecError(f"{path} travels only if it is installed here; `pip install -e` it.")
        elif (path, extras) not in self._folders:
            self._folders.add((path, extras))
            self._add_uninstalled(path)
            if not self._declared.complete:
                self._add_needs_of(path, re.findall(r"[\w.-]+", extras))

    def _add_uninstalled(self, folder: str) -> None:
        """Give the job a project's version and commands. Its code travels anyway."""
        root = f"{folder}/src" if os.path.isdir(f"{folder}/src") else folder
        if root in self.roots:
            return
        self.roots.append(root)
        project = read_toml(f"{folder}/pyproject.toml").get("project", {})
        if "name" in project and "version" in project:
            self._wheels.update([store_project_wheel(self._home, project)])
            self._required.append(canonical(project["name"]))

    def _add_needs_of(self, folder: str, extras: list[str]) -> None:
        """Add what a project that is not installed here declares."""
        if not os.path.isfile(f"{folder}/pyproject.toml"):
            if extras:
                raise SpecError(
                    f"{folder} has no pyproject.toml that tells its extras; `pip install -e` it."
                )
            return
        inner, declared = Declared(), self._declared
        inner.read(f"{folder}/pyproject.toml", extras)
        self._required += inner.requirements
        self._optional += map(self._pinned, inner.doubtful)
        declared.paths += inner.paths
        declared.constraints += inner.constraints
        declared.overrides += inner.overrides
        declared.indexes += inner.indexes
        declared.sources = {**inner.sources, **declared.sources}
        declared.hashes.update(inner.hashes)

    def add_imports(self, survey: Survey, programs: Iterable[str], words: set[str]) -> None:
        """Add what the code imports and no declaration covers. `words` are a function's own."""
        packages = self._packages
        found = {name: False for program in programs for name in packages.with_program(program)}
        editable = {n: p for n, p in packages.by_name.items() if p.editable and n != "farside"}
        while True:
            before = len(survey.files)
            for module, sure in survey.installed.items():
                for name in packages.providing(module):
                    found[name] = found.get(name, False) or sure
            for path in survey.own:
                homes = [
                    (len(p.source), n)
                    for n, p in editable.items()
                    if p.source and within(path, p.source)
                ]
                if homes:  # Its code travels whatever happens; this brings what it says it needs.
                    found.setdefault(max(homes)[1], False)
            needed = packages.closure(map(_with_extras, [*self._required, *found]))
            for name in needed.keys() & editable.keys():
                modules = {name.replace("-", "_"), *editable[name].modules}
                survey.follow(dict.fromkeys(filter(str.isidentifier, modules), False))
            if len(survey.files) == before:
                break
        if not self._speaks:
            words = find_needs([], (), list(survey.files)).words | words
            for name in companions(packages, survey.installed, words, list(found)):
                found.setdefault(name, False)
        covered = packages.closure(map(_with_extras, self._required))
        for name in sorted(found.keys() - covered.keys() - {"farside"}):
            sure = found[name] and not self._speaks
            (self._required if sure else self._optional).append(self._pinned(name))

    def add(self, names: Sequence[str]) -> None:
        self._required += names

    def choose(self, *, gpu: bool, linux: bool, like_here: bool) -> Environment | None:
        """The environment, or None if it would be empty.

        `like_here` prefers this Python's versions, and sends what it has from no index.
        """
        lines = [*self._required, *self._optional]
        versions, constraints = dict[str, str](), list(self._declared.constraints)
        given = {name_of(line) for line in lines if "@" in line}
        given |= {name_of(file.partition("-")[0]) for file in self._wheels}
        paths = {path for path, _ in self._declared.paths}
        for name, package in self._packages.closure(map(_with_extras, lines)).items():
            if name in given or not (like_here or package.source in paths):
                continue
            if package.source:
                # What the project declares now stands over what it did when it was installed.
                stale = (
                    self._speaks and package.source == self._here and package.source not in paths
                )
                self._wheels.update([store_wheel(self._home, name, package, requires=not stale)])
            elif package.url:
                constraints.append(f"{name} @ {package.url}")
            else:
                versions[name] = package.version
        preferred = [f"{name}=={version.partition('+')[0]}" for name, version in versions.items()]

        has_index = bool(self._declared.indexes or self._declared.sources)

        def fitted(line: str) -> str | None:
            is_chosen = name_of(line) in self._declared.sources and not gpu
            return line if is_chosen or not linux else portable(line, gpu, has_index)

        def tidied(lines: Iterable[str]) -> list[str]:
            return sorted(
                {each for each in map(fitted, lines) if each and name_of(each) != "farside"}
            )

        # A package that gets another build than was locked has other files.
        lines += constraints
        rebuilt = {name_of(line) for line in lines if pin_of(fitted(line) or "") != pin_of(line)}
        hashes = {p: each for p, each in self._declared.hashes.items() if name_of(p) not in rebuilt}
        environment = Environment(
            required=tidied(self._required),
            optional=tidied(self._optional),
            constraints=tidied(constraints),
            preferred=tidied(preferred),
            wheels=self._wheels,
            indexes=self._declared.indexes,
            gpu=gpu,
            origin=self._declared.origin,
            sources=self._declared.sources,
            hashes=hashes,
            overrides=tidied(self._declared.overrides),
        )
        return environment if environment.required or environment.optional else None
