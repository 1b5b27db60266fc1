"""What a project says it needs, in one form for every kind of file that may say it."""

from __future__ import annotations

import os
import re
import urllib.parse
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from packaging.requirements import InvalidRequirement, Requirement

from farside.config.documents import cure_for
from farside.model.environment import PackageIndex, name_of, pin_of
from farside.model.errors import SpecError
from farside.pack import uv_projects
from farside.pack.indexes import IndexOption
from farside.pack.uv_projects import Table

_NAMED_FILE_URL = r"(?P<name>[\w.-]+)\s*(?P<extras>\[.*\])?\s*@\s*(?P<url>file:\S+).*"
_LOOKS_LIKE_PATH = r"[.~/]|[\w.-]+/|[^:@ ]+\.whl$|file:"
_REVISION_KEYS = ("resolved_reference", "rev", "ref", "tag", "branch")  # The most exact first.


class LocalPackage(NamedTuple):
    """A wheel or a project's folder on this machine."""

    path: str
    extras: str  # With their brackets, as in "[train,data]", or empty.


@dataclass
class Declared:
    """The packages and indexes that some files name. Each reader adds to it."""

    requirements: list[str] = field(default_factory=list)
    optional: list[str] = field(default_factory=list)  # Such as conda's, which an index may lack.
    constraints: list[str] = field(default_factory=list)
    overrides: list[str] = field(default_factory=list)
    local_packages: list[LocalPackage] = field(default_factory=list)
    is_complete: bool = False  # Whether it lists what its local packages need as well.
    installable_folders: list[str] = field(default_factory=list)  # Of the declaring projects.
    indexes: list[IndexOption] = field(default_factory=list)
    sources: dict[str, list[PackageIndex]] = field(default_factory=dict)  # By package.
    hashes: dict[str, list[str]] = field(default_factory=dict)  # By `name==version`.
    origin: str = ""  # The name of the file that was read last.

    # What the readers carry from one file to the next.
    locked_commits: dict[str, str] = field(default_factory=dict)  # By package.
    is_constraints_file: bool = False
    # Each path that a requirements file has included, with whether that was for constraints.
    included_files: set[tuple[str, bool]] = field(default_factory=set)

    def add(self, line: str, folder: str, where: str) -> None:
        """Add one requirement as pip takes it, with any path in it relative to `folder`.

        `where` tells an error's reader where the line stands.
        """
        named = re.fullmatch(_NAMED_FILE_URL, line)
        without_marker = re.split(r"\s;\s", line)[0].rstrip()
        location, extras = _split_extras(named["url"] if named else without_marker)
        if named:
            path = _full_path(location, folder)
            if os.path.exists(path):
                self.local_packages.append(LocalPackage(path, named["extras"] or extras))
            else:  # As `pip freeze` writes conda's packages.
                self.optional.append(named["name"])
        elif re.match(_LOOKS_LIKE_PATH, without_marker):
            path = _full_path(location, folder)
            if not os.path.exists(path):
                raise SpecError(f"{where}: there is no file or folder {path}.")
            self.local_packages.append(LocalPackage(path, extras))
        elif re.match(r"[\w+]+://", line):
            egg = re.search(r"[#&]egg=([\w.-]+)", line)
            self.requirements.append(f"{egg[1]} @ {line}" if egg else line)
        else:
            self.requirements.append(_normalized(line, where))

    def add_with_source(self, line: str, source: Table, path: str) -> None:
        """Add a requirement of the file `path`, with the table that says where it comes from.

        The table may be uv's, Poetry's or Pipenv's.
        """
        folder = os.path.dirname(path)
        name_with_extras = re.split(r"[^\w.,\[\]-]", line)[0]
        _, bracket, after_bracket = name_with_extras.partition("[")
        extras = bracket + after_bracket
        if location := source.get("path") or source.get("file"):
            line = os.path.join(".", location) + extras
        elif source.get("git"):
            line = f"{name_with_extras} @ {_git_url(source)}"
        elif "url" in source:
            line = f"{name_with_extras} @ {source['url']}"
        elif source.get("workspace"):
            root = uv_projects.workspace_root(folder)
            line = uv_projects.member_folder(root, name_of(line)) + extras
        self.add(line, folder, where=path)

    def add_hashes(self, requirement: str, hashes: Sequence[str]) -> None:
        """Note the hashes that a package's files may have, if it is pinned to one version."""
        if not hashes:
            return
        if pin := pin_of(requirement):
            self.hashes[pin] = sorted({*self.hashes.get(pin, ()), *hashes})


def names_of_extras(text: str) -> list[str]:
    """The names in a text such as "[train, data]"."""
    return re.findall(r"[\w.-]+", text)


def _split_extras(text: str) -> tuple[str, str]:
    """`./lib[a,b]` gives `./lib` and `[a,b]`."""
    location, extras = re.fullmatch(r"(.*?)(\[.*\])?", text).groups("")  # type: ignore[union-attr]
    return location, extras


def _full_path(location: str, folder: str) -> str:
    """The real path for a `file:` URL, or for a path that may be relative to `folder`."""
    if location.startswith("file:"):
        location = urllib.parse.unquote(urllib.parse.urlsplit(location).path)
    return os.path.realpath(os.path.join(folder, os.path.expanduser(location)))


def _normalized(line: str, where: str) -> str:
    try:
        return str(Requirement(line))
    except InvalidRequirement:
        advice = cure_for([line]) or "Write it like numpy or torch>=2.9."
        raise SpecError(f"{where}: {line[:200]!r} is not a requirement. {advice}") from None


def _git_url(source: Table) -> str:
    """pip's URL for a table with a `git` key."""
    url = source["git"].removeprefix("git+")
    url = re.sub(r"^(\w+@[^:/]+):", r"ssh://\1/", url)  # From git's short form, user@host:path.
    revisions = [source[key] for key in _REVISION_KEYS if key in source]
    if revisions:
        url += f"@{revisions[0]}"
    if "subdirectory" in source:
        url += f"#subdirectory={source['subdirectory']}"
    return f"git+{url}"
