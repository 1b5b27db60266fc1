"""The packages of this Python: which gives a module, what each needs, and where it came from."""

from __future__ import annotations

import json
import os
import sys
import urllib.parse
from collections.abc import Iterable
from functools import cached_property
from importlib import metadata

from packaging.requirements import InvalidRequirement, Requirement

from farside.model.environment import canonical
from farside.pack.import_graph import is_installed
from farside.state.stat_cache import Memo


class Package:
    def __init__(self, distribution: metadata.Distribution) -> None:
        self.distribution = distribution

    @cached_property
    def version(self) -> str:
        return self.distribution.version

    @cached_property
    def requires(self) -> list[Requirement]:
        try:
            return [Requirement(line) for line in self.distribution.requires or ()]
        except InvalidRequirement:
            return []

    @cached_property
    def files(self) -> list[str]:
        # Not `Distribution.files`, which looks for each on the disk.
        record = (self.distribution.read_text("RECORD") or "").splitlines()
        return [line.rsplit(",", 2)[0].strip('"') for line in record]

    @cached_property
    def modules(self) -> set[str]:
        declared = (self.distribution.read_text("top_level.txt") or "").split()
        return {*declared, *(file.partition("/")[0].partition(".")[0] for file in self.files)}

    @cached_property
    def _origin(self) -> dict[str, dict[str, str]]:
        # conda's record names a folder of the machine that built the package.
        conda = (self.distribution.read_text("INSTALLER") or "").strip() == "conda"
        return {} if conda else json.loads(self.distribution.read_text("direct_url.json") or "{}")

    @cached_property
    def source(self) -> str | None:
        """The file or folder of this machine that it was installed from."""
        if not is_installed(place := str(self.distribution.locate_file(""))):
            return os.path.realpath(place)  # By `setup.py develop`.
        url = urllib.parse.urlsplit(str(self._origin.get("url", "")))
        return os.path.realpath(urllib.parse.unquote(url.path)) if url.scheme == "file" else None

    @property
    def editable(self) -> bool:
        in_place = not is_installed(str(self.distribution.locate_file("")))
        return in_place or bool(self._origin.get("dir_info", {}).get("editable"))

    @property
    def url(self) -> str | None:
        """What to install it from again, if that is neither an index nor this machine."""
        if self.source or not self._origin:
            return None
        url, vcs = str(self._origin["url"]), self._origin.get("vcs_info")
        url = f"{vcs['vcs']}+{url}@{vcs['commit_id']}" if vcs else url
        folder = self._origin.get("subdirectory")
        return f"{url}#subdirectory={folder}" if folder else url


class Packages:
    def __init__(self, path: list[str]) -> None:
        self.by_name: dict[str, Package] = {}
        for found in metadata.distributions(path=path):
            # The folder's name spares reading the metadata of hundreds that are never needed.
            name = os.path.basename(str(getattr(found, "_path", ""))).partition("-")[0]
            self.by_name.setdefault(canonical(name.removesuffix(".egg")), Package(found))

    def providing(self, module: str) -> list[str]:
        """Where several share a namespace, those that have the longest part of the name."""
        parts = module.split(".")
        names = [name for name, package in self.by_name.items() if parts[0] in package.modules]
        for length in range(len(parts), 1, -1) if len(names) > 1 else ():
            starts = tuple("/".join(parts[:length]) + end for end in "/.")
            if some := [
                n for n in names if any(f.startswith(starts) for f in self.by_name[n].files)
            ]:
                return some
        regular = [name for name in names if f"{parts[0]}/__init__.py" in self.by_name[name].files]
        return names if len(names) == 1 else regular

    def with_program(self, program: str) -> list[str]:
        return [
            n
            for n, p in self.by_name.items()
            if any(f.endswith(f"/bin/{program}") for f in p.files)
        ]

    def closure(self, requirements: Iterable[tuple[str, Iterable[str]]]) -> dict[str, Package]:
        """The installed ones among some names with their extras, and all that those need here."""
        todo = [(name, extra) for name, extras in requirements for extra in ("", *extras)]
        seen = set()
        for name, extra in todo:
            if (name, extra) not in seen and name in self.by_name and name != "farside":
                seen.add((name, extra))
                for need in self.by_name[name].requires:
                    if not need.marker or need.marker.evaluate({"extra": extra}):
                        todo += [(canonical(need.name), each) for each in ("", *need.extras)]
        return {name: self.by_name[name] for name, _ in sorted(seen)}


_packages: Memo[str, Packages] = Memo(lambda path: (Packages(path.split("\0")), path.split("\0")))


def installed_packages() -> Packages:
    def has_any(folder: str) -> bool:
        own = os.listdir(folder) if os.path.isdir(folder) and not is_installed(folder) else []
        return is_installed(folder) or any(name.endswith("-info") for name in own)

    return _packages("\0".join(filter(has_any, filter(None, sys.path))))
