"""What uv would install for a project: its lock file, its workspace, and its indexes by package."""

from __future__ import annotations

import glob
import os
import re
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from packaging.markers import Marker
from packaging.requirements import Requirement

from farside.config.documents import read_toml
from farside.model.environment import Source, canonical
from farside.model.errors import SpecError
from farside.node.staging.uv import own_uv
from farside.pack.indexes import from_uv_table, url_of
from farside.pack.installed import installed_packages
from farside.state.stat_cache import Memo

LOCK = "uv.lock"
_LINUX = {"sys_platform": "linux", "platform_system": "Linux"}
Table = Mapping[str, Any]


def uv_table(pyproject: Table) -> Table:
    table: Table = pyproject.get("tool", {}).get("uv", {})
    return table


def uv_settings(pyproject: Table, folder: str) -> Table:
    """`[tool.uv]`, with the settings of any uv.toml beside it. A pyproject's indexes stay."""
    table, beside = uv_table(pyproject), read_toml(f"{folder}/uv.toml")
    return {**table, **beside, "index": [*beside.get("index", ()), *table.get("index", ())]}


def _members(root: str) -> Iterator[str]:
    """The folders of a workspace's members, its root first. Nothing if it is no workspace."""
    workspace = uv_table(read_toml(f"{root}/pyproject.toml")).get("workspace")
    if workspace is None:
        return

    def matches(key: str) -> set[str]:
        patterns = (os.path.join(glob.escape(root), each) for each in workspace.get(key, ()))
        return {os.path.normpath(path) for each in patterns for path in glob.glob(each)}

    yield root
    yield from sorted(matches("members") - matches("exclude"))


def workspace_root(folder: str) -> str:
    """The root of the workspace that a project is a member of; else its own folder."""
    above = folder
    while above != os.path.dirname(above):
        above = os.path.dirname(above)
        if os.path.isfile(f"{above}/pyproject.toml"):
            return above if folder in _members(above) else folder
    return folder


def member_folder(root: str, name: str) -> str:
    for folder in _members(root):
        project = read_toml(f"{folder}/pyproject.toml").get("project", {})
        if canonical(project.get("name", "")) == canonical(name):
            return folder
    raise SpecError(f"{name} is no member of the workspace at {root}; mend `tool.uv.sources`.")


def _export(key: tuple[str, str, tuple[str, ...]]) -> tuple[str, list[str]]:
    lock, folder, flags = key
    command = [own_uv(), "export", "--frozen", "--no-header", "--no-annotate", "--quiet"]
    command += ["--no-config", *flags]  # A `required-version` is about the user's own uv.
    reply = subprocess.run(command, cwd=folder, capture_output=True, errors="replace")
    if reply.returncode:
        cause = " ".join(reply.stderr.split())
        raise SpecError(f"{lock} cannot be read ({cause}); run `uv lock`, or set `packages`.")
    return reply.stdout, [lock, f"{folder}/pyproject.toml"]


_exported = Memo(_export)


def export_script(script: str) -> str:
    """The requirements of a script that has a lock file of its own."""
    return _exported((f"{script}.lock", os.path.dirname(script), ("--script", script)))


def export_project(lock: str, folder: str, extras: Sequence[str] | None) -> str:
    """The requirements of the project in `folder`, with paths relative to the lock's folder.

    Where no `extras` are asked for, it has the extras and groups that are installed here.
    """
    pyproject = read_toml(f"{folder}/pyproject.toml")
    _check_current(lock, pyproject)
    if extras is not None:
        return _exported((lock, folder, tuple(f"--extra={extra}" for extra in extras)))
    options = [
        f"--extra={n}" for n in pyproject.get("project", {}).get("optional-dependencies", ())
    ]
    options += [f"--group={name}" for name in pyproject.get("dependency-groups", ())]
    chosen: tuple[str, ...] = ()
    text = _exported((lock, folder, chosen))
    for option in options:
        try:
            more = _exported((lock, folder, (*chosen, option)))
        except SpecError:  # It conflicts with one that is chosen, or is newer than the lock.
            continue
        added = _pins(more) - _pins(text)
        if added and all(map(_is_installed, added)):
            chosen, text = (*chosen, option), more
    return text


def _check_current(lock: str, pyproject: Table) -> None:
    """Refuse a lock that was made before a dependency was added or changed."""
    project = pyproject.get("project", {})
    name = canonical(project.get("name", ""))
    own = next((each for each in _locks(lock) if each["name"] == name), {})
    names = {need["name"] for need in own.get("metadata", {}).get("requires-dist", ())}
    has_overrides = bool(uv_table(pyproject).get("override-dependencies"))
    for need in map(Requirement, project.get("dependencies", ())):
        if canonical(need.name) not in names or not (has_overrides or _is_met(need, _locks(lock))):
            raise SpecError(f"{lock} is older than the dependency {need}; run `uv lock`.")


def _is_met(need: Requirement, packages: Sequence[Table]) -> bool:
    named = (each for each in packages if each["name"] == canonical(need.name))
    versions = [each["version"] for each in named if "version" in each]
    return not versions or any(need.specifier.filter(versions, prereleases=True))


_locks: Memo[str, Sequence[Table]] = Memo(lambda lock: (read_toml(lock).get("package", ()), [lock]))


def _pins(exported: str) -> set[Requirement]:
    """The exact versions that an export asks for on this machine."""
    needs = map(Requirement, re.findall(r"(?m)^([\w.-]+==.*?) *\\?$", exported))
    return {need for need in needs if not need.marker or need.marker.evaluate()}


def _is_installed(pin: Requirement) -> bool:
    package = installed_packages().by_name.get(canonical(pin.name))
    return package is not None and pin.specifier.contains(package.version, prereleases=True)


def _source_at(index: Table, folder: str, marker: str = "") -> Source:
    """`index` is a table of `[[tool.uv.index]]`, in a file of `folder`."""
    return Source(url_of(index, folder), index.get("format", "simple"), marker)


def locked_sources(
    lock: str, indexes: Sequence[tuple[Table, str]]
) -> dict[tuple[str, str], Source]:
    """By name and version, each locked package that is from one of the project's own indexes.

    `indexes` has each table with the folder of its file.
    """

    def place(url: str, folder: str) -> str:
        if "://" not in url:
            return os.path.normpath(os.path.join(folder, url))
        without_login = re.sub(r"//[^/]*@", "//", url)
        return without_login.removeprefix("file://").rstrip("/")

    known = {place(index["url"], folder): _source_at(index, folder) for index, folder in indexes}
    found = {}
    for package in _locks(lock):
        registry = package.get("source", {}).get("registry")
        if registry and (source := known.get(place(registry, os.path.dirname(lock)))):
            found[canonical(package["name"]), package["version"]] = source
    return found


class Settings(NamedTuple):
    """What `[tool.uv]` says of a project that has no lock file."""

    indexes: list[tuple[str, str]]
    constraints: list[str]
    overrides: list[str]
    index_sources: dict[str, list[Source]]  # By package.
    other_sources: dict[str, Table]  # By package: a path, a URL, a repository or a member.


def settings_of(pyproject: Table, path: str, extras: Sequence[str]) -> Settings:
    """A workspace's settings hold for its members, whose own win."""
    folder = os.path.dirname(path)
    tables = [(uv_settings(pyproject, folder), folder)]
    if path.endswith(".toml") and (root := workspace_root(folder)) != folder:
        tables.insert(0, (uv_settings(read_toml(f"{root}/pyproject.toml"), root), root))
    settings = Settings([], [], [], {}, {})
    indexes: dict[str, tuple[Table, str]] = {}
    sources: dict[str, list[Table]] = {}
    for table, place in tables:
        settings.indexes.extend(from_uv_table(table, place))
        settings.constraints.extend(table.get("constraint-dependencies", ()))
        settings.overrides.extend(table.get("override-dependencies", ()))
        indexes.update({index.get("name"): (index, place) for index in table.get("index", ())})
        for name, given in table.get("sources", {}).items():
            sources[canonical(name)] = list(_sources_for(given, place, extras))
    pairs = [(name, source) for name, given in sources.items() for source in given]
    for name, source in pairs:
        marker = source.get("marker", "")
        if "index" not in source:
            if not marker or Marker(marker).evaluate(_LINUX):
                settings.other_sources[name] = source
        elif source["index"] in indexes:
            index, place = indexes[source["index"]]
            settings.index_sources.setdefault(name, []).append(_source_at(index, place, marker))
        else:
            raise SpecError(
                f"{path}: {name} is to come from the index {source['index']!r}, which no "
                "[[tool.uv.index]] defines; add one."
            )
    return settings


def _sources_for(given: Table | list[Table], folder: str, extras: Sequence[str]) -> Iterator[Table]:
    """Those of a package's sources that hold with these extras, with their paths in full."""
    for source in given if isinstance(given, list) else [given]:
        if "extra" in source and canonical(source["extra"]) not in map(canonical, extras):
            continue
        yield (
            {**source, "path": os.path.join(folder, source["path"])} if "path" in source else source
        )


def default_groups(pyproject: Table) -> Iterator[str]:
    """The requirements that `uv sync` adds unasked."""
    uv = uv_table(pyproject)
    groups: Mapping[str, list[Any]] = pyproject.get("dependency-groups", {})
    default = uv.get("default-groups", ["dev"])
    todo = list(groups if default == "all" else default)
    yield from uv.get("dev-dependencies", ()) if "dev" in todo else ()
    for name in todo:
        for item in groups.get(name, ()):
            if isinstance(item, str):
                yield item
            elif item["include-group"] not in todo:
                todo.append(item["include-group"])
