"""The packages of this Python: which gives a module, what each needs, and where it came from."""

from __future__ import annotations

import json
import os
import re
import sys
import urllib.parse
from collections.abc import Iterable
from functools import cached_property
from importlib import metadata
from typing import Any

from packaging.requirements import InvalidRequirement, Requirement

from farside.model.environment import canonical_name
from farside.pack.import_graph import is_library_folder
from farside.state.stat_cache import Memo

_NO_EXTRA = ""  # What a marker's `extra` is for a package's own requirements.
# A line of RECORD up to its first slash, dot or comma. `(?m)^` would take three times as long.
_TOP_ENTRY = re.compile(r'\n"?([^/.,\n]*)')


class Package:
    """An installed package, whose metadata is read only when it is asked for."""

    def __init__(self, distribution: metadata.Distribution) -> None:
        self.distribution = distribution

    def _text(self, name: str) -> str:
        """One of its metadata files. Empty if it has no such file."""
        return self.distribution.read_text(name) or ""

    @cached_property
    def version(self) -> str:
        return self.distribution.version

    @cached_property
    def requires(self) -> list[Requirement]:
        """Its requirements, with those of its extras. Empty if one cannot be read."""
        try:
            return [Requirement(line) for line in self.distribution.requires or ()]
        except InvalidRequirement:
            return []

    @cached_property
    def _record(self) -> str:
        """The list of its files. Each line is PATH,HASH,SIZE."""
        return self._text("RECORD").strip()

    @cached_property
    def files(self) -> list[str]:
        """The paths of its files, relative to the folder that it is installed in."""
        # Not `Distribution.files`, which looks for each on the disk.
        return [line.rsplit(",", 2)[0].strip('"') for line in self._record.splitlines()]

    @cached_property
    def modules(self) -> set[str]:
        """The top-level names that it may give. Not all are those of modules."""
        declared = self._text("top_level.txt").split()
        if not declared and not self._record:  # Homebrew and Linux distributions remove the list.
            return {canonical_name(self.distribution.name or "").replace("-", "_")}
        return {*declared, *_TOP_ENTRY.findall(f"\n{self._record}")}

    @cached_property
    def _direct_url(self) -> dict[str, Any]:
        """The record of where it came from, which is empty for an index's package."""
        if self._text("INSTALLER").strip() == "conda":
            return {}  # conda's record names a folder of the machine that built the package.
        record: dict[str, Any] = json.loads(self._text("direct_url.json") or "{}")
        return record

    @property
    def _folder(self) -> str:
        """The folder on the import path that holds its metadata."""
        return str(self.distribution.locate_file(""))

    @cached_property
    def source(self) -> str | None:
        """The file or folder of this machine that it was installed from."""
        if not is_library_folder(self._folder):
            return os.path.realpath(self._folder)  # By `setup.py develop`.
        url = urllib.parse.urlsplit(str(self._direct_url.get("url", "")))
        if url.scheme != "file":
            return None
        return os.path.realpath(urllib.parse.unquote(url.path))

    @property
    def editable(self) -> bool:
        """Whether it is imported from its source folder."""
        if not is_library_folder(self._folder):
            return True
        return bool(self._direct_url.get("dir_info", {}).get("editable"))

    @property
    def url(self) -> str | None:
        """What to install it from again, if that is neither an index nor this machine."""
        if self.source or not self._direct_url:
            return None
        url = str(self._direct_url["url"])
        if vcs := self._direct_url.get("vcs_info"):
            url = f"{vcs['vcs']}+{url}@{vcs['commit_id']}"
        if subdirectory := self._direct_url.get("subdirectory"):
            url += f"#subdirectory={subdirectory}"
        return url

    def has_module(self, parts: list[str]) -> bool:
        """Whether it has files of the module or package with the name `".".join(parts)`."""
        path = "/".join(parts)
        prefixes = (f"{path}/", f"{path}.")
        return any(file.startswith(prefixes) for file in self.files)

    def has_program(self, program: str) -> bool:
        path = f"/bin/{program}"
        # The first test spares splitting the list of nearly every package.
        return path in self._record and any(file.endswith(path) for file in self.files)


class Packages:
    """The packages on an import path. Of two with one name, the first counts."""

    def __init__(self, path: list[str]) -> None:
        self.by_name: dict[str, Package] = {}
        for distribution in metadata.distributions(path=path):
            # The folder's name spares reading the metadata of hundreds that are never needed.
            folder_name = os.path.basename(str(getattr(distribution, "_path", "")))
            name = folder_name.partition("-")[0].removesuffix(".egg")
            self.by_name.setdefault(canonical_name(name), Package(distribution))

    def providing(self, module: str) -> list[str]:
        """The names of the packages that give a module.

        Where several share a namespace, they are those that have the longest part of the name.
        """
        parts = module.split(".")
        top = parts[0]
        names = [name for name, package in self.by_name.items() if top in package.modules]
        if len(names) <= 1:
            return names
        for length in range(len(parts), 1, -1):
            closest = [name for name in names if self.by_name[name].has_module(parts[:length])]
            if closest:
                return closest
        return [name for name in names if f"{top}/__init__.py" in self.by_name[name].files]

    def with_program(self, program: str) -> list[str]:
        """The names of the packages that install a command."""
        return [name for name, package in self.by_name.items() if package.has_program(program)]

    def closure(self, requirements: Iterable[tuple[str, Iterable[str]]]) -> dict[str, Package]:
        """The installed ones among some names with their extras, and all that those need here."""
        todo = [(name, extra) for name, extras in requirements for extra in (_NO_EXTRA, *extras)]
        seen = set()
        for name, extra in todo:  # The list grows meanwhile.
            if (name, extra) in seen or name not in self.by_name or name == "farside":
                continue
            seen.add((name, extra))
            for need in self.by_name[name].requires:
                if not need.marker or need.marker.evaluate({"extra": extra}):
                    todo += [
                        (canonical_name(need.name), each) for each in (_NO_EXTRA, *need.extras)
                    ]
        return {name: self.by_name[name] for name, _ in sorted(seen)}


def _read_packages(path: tuple[str, ...]) -> tuple[Packages, Iterable[str]]:
    return Packages(list(path)), path


_packages_on = Memo(_read_packages)


def installed_packages() -> Packages:
    """The packages of this Python. They are read again only when their folders change."""
    return _packages_on(tuple(entry for entry in sys.path if entry and _may_hold_packages(entry)))


def _may_hold_packages(folder: str) -> bool:
    if is_library_folder(folder):
        return True
    return os.path.isdir(folder) and any(name.endswith("-info") for name in os.listdir(folder))
