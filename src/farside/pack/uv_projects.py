"""What uv would install for a project: its lock file, its workspace, and its indexes by package."""

from __future__ import annotations

import glob
import os
import re
import subprocess
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from packaging.markers import Marker
from packaging.requirements import Requirement

from farside.config.documents import read_toml
from farside.model.environment import PackageIndex, canonical_name
from farside.model.errors import SpecError
from farside.node.staging.uv import own_uv
from farside.pack.indexes import IndexOption, from_uv_table, url_of
from farside.pack.installed import installed_packages
from farside.state.stat_cache import Memo

LOCK = "uv.lock"
_LINUX = {"sys_platform": "linux", "platform_system": "Linux"}  # For markers.

Table = Mapping[str, Any]  # Of a TOML file.


class LocatedTable(NamedTuple):
    """A table with the folder of its file, to which the paths in it are relative."""

    table: Table
    folder: str


def uv_table(pyproject: Table) -> Table:
    """A pyproject's `[tool.uv]`, which may be empty."""
    table: Table = pyproject.get("tool", {}).get("uv", {})
    return table


def settings_table(pyproject: Table, folder: str) -> Table:
    """`[tool.uv]`, with the settings of any uv.toml beside it. A pyproject's indexes stay."""
    in_pyproject = uv_table(pyproject)
    in_uv_toml = read_toml(f"{folder}/uv.toml")
    indexes = [*in_uv_toml.get("index", ()), *in_pyproject.get("index", ())]
    return {**in_pyproject, **in_uv_toml, "index": indexes}


def _members(root: str) -> Iterator[str]:
    """The folders of a workspace's members, its root first. Nothing if it is no workspace."""
    workspace = uv_table(read_toml(f"{root}/pyproject.toml")).get("workspace")
    if workspace is None:
        return
    yield root
    included = _matching_paths(root, workspace.get("members", ()))
    excluded = _matching_paths(root, workspace.get("exclude", ()))
    yield from sorted(included - excluded)


def _matching_paths(root: str, patterns: Iterable[str]) -> set[str]:
    paths = set()
    for pattern in patterns:
        for path in glob.glob(os.path.join(glob.escape(root), pattern)):
            paths.add(os.path.normpath(path))
    return paths


def workspace_root(folder: str) -> str:
    """The root of the workspace that a project is a member of; else its own folder."""
    above = folder
    while above != os.path.dirname(above):
        above = os.path.dirname(above)
        if os.path.isfile(f"{above}/pyproject.toml"):
            return above if folder in _members(above) else folder
    return folder


def member_folder(root: str, name: str) -> str:
    """The folder of the workspace's member that has some name. Raises if there is none."""
    for folder in _members(root):
        project = read_toml(f"{folder}/pyproject.toml").get("project", {})
        if canonical_name(project.get("name", "")) == canonical_name(name):
            return folder
    raise SpecError(f"{name} is no member of the workspace at {root}; mend `tool.uv.sources`.")


class _Export(NamedTuple):
    """One run of `uv export`."""

    lock: str
    folder: str  # To run it in.
    flags: tuple[str, ...]


def _run_export(export: _Export) -> tuple[str, list[str]]:
    command = [own_uv(), "export", "--frozen", "--no-header", "--no-annotate", "--quiet"]
    command += ["--no-config"]  # A `required-version` is about the user's own uv.
    command += export.flags
    reply = subprocess.run(command, cwd=export.folder, capture_output=True, errors="replace")
    if reply.returncode:
        cause = " ".join(reply.stderr.split())
        raise SpecError(
            f"{export.lock} cannot be read ({cause}); run `uv lock`, or set `packages`."
        )
    return reply.stdout, [export.lock, f"{export.folder}/pyproject.toml"]


def _read_lock(lock: str) -> tuple[Sequence[Table], list[str]]:
    return read_toml(lock).get("package", ()), [lock]


_output_of = Memo(_run_export)
_locked_packages = Memo(_read_lock)


def export_script(script: str) -> str:
    """The requirements of a script that has a lock file of its own."""
    return _output_of(_Export(f"{script}.lock", os.path.dirname(script), ("--script", script)))


def export_project(lock: str, folder: str, extras: Sequence[str] | None) -> str:
    """The requirements of the project in `folder`, with paths relative to the lock's folder.

    Where no `extras` are asked for, it has the extras and groups that are installed here.
    """
    pyproject = read_toml(f"{folder}/pyproject.toml")
    _check_current(lock, pyproject)
    if extras is None:
        return _export_as_installed(lock, folder, pyproject)
    flags = tuple(f"--extra={extra}" for extra in extras)
    return _output_of(_Export(lock, folder, flags))


def _export_as_installed(lock: str, folder: str, pyproject: Table) -> str:
    """Export with each extra and group whose every further package is installed here."""
    extras = pyproject.get("project", {}).get("optional-dependencies", ())
    candidates = [f"--extra={extra}" for extra in extras]
    candidates += [f"--group={group}" for group in pyproject.get("dependency-groups", ())]
    flags: tuple[str, ...] = ()
    exported = _output_of(_Export(lock, folder, flags))
    for flag in candidates:
        try:
            with_flag = _output_of(_Export(lock, folder, (*flags, flag)))
        except SpecError:  # It conflicts with one that is chosen, or is newer than the lock.
            continue
        added = _pins(with_flag) - _pins(exported)
        if added and all(_is_installed(pin) for pin in added):
            flags = (*flags, flag)
            exported = with_flag
    return exported


def _pins(exported: str) -> set[Requirement]:
    """The exact versions that an export asks for on this machine."""
    pins = [Requirement(line) for line in re.findall(r"(?m)^([\w.-]+==.*?) *\\?$", exported)]
    return {pin for pin in pins if not pin.marker or pin.marker.evaluate()}


def _is_installed(pin: Requirement) -> bool:
    package = installed_packages().by_name.get(canonical_name(pin.name))
    return package is not None and pin.specifier.contains(package.version, prereleases=True)


def _check_current(lock: str, pyproject: Table) -> None:
    """Refuse a lock that was made before a dependency was added or changed."""
    project = pyproject.get("project", {})
    project_name = canonical_name(project.get("name", ""))
    packages = _locked_packages(lock)
    locked_names = _locked_dependencies(packages, project_name)
    has_overrides = bool(uv_table(pyproject).get("override-dependencies"))
    for line in project.get("dependencies", ()):
        need = Requirement(line)
        is_locked = canonical_name(need.name) in locked_names
        is_current = is_locked and (has_overrides or _is_met(need, packages))
        if not is_current:
            raise SpecError(f"{lock} is older than the dependency {need}; run `uv lock`.")


def _locked_dependencies(packages: Sequence[Table], project_name: str) -> set[str]:
    """The names of what a project required when it was locked."""
    for package in packages:
        if package["name"] == project_name:
            return {need["name"] for need in package.get("metadata", {}).get("requires-dist", ())}
    return set()


def _is_met(need: Requirement, packages: Sequence[Table]) -> bool:
    """Whether a locked version suits a requirement. True if the lock names no version."""
    name = canonical_name(need.name)
    versions = [each["version"] for each in packages if each["name"] == name and "version" in each]
    return not versions or any(need.specifier.filter(versions, prereleases=True))


def _source_for(index: LocatedTable, marker: str = "") -> PackageIndex:
    """The source that stands for a table of `[[tool.uv.index]]`."""
    url = url_of(index.table, index.folder)
    return PackageIndex(url=url, format=index.table.get("format", "simple"), marker=marker)


def locked_sources(
    lock: str, indexes: Sequence[LocatedTable]
) -> dict[tuple[str, str], PackageIndex]:
    """The source of each locked package that is from one of `indexes`, by name and version."""
    by_address = {}
    for index in indexes:
        by_address[_plain_address(index.table["url"], index.folder)] = _source_for(index)
    sources = {}
    for package in _locked_packages(lock):
        registry = package.get("source", {}).get("registry")
        if not registry:
            continue
        if source := by_address.get(_plain_address(registry, os.path.dirname(lock))):
            sources[canonical_name(package["name"]), package["version"]] = source
    return sources


def _plain_address(url: str, folder: str) -> str:
    """An index's URL or path in a form that can be compared."""
    if "://" not in url:
        return os.path.normpath(os.path.join(folder, url))
    without_login = re.sub(r"//[^/]*@", "//", url)
    return without_login.removeprefix("file://").rstrip("/")


class UvSettings(NamedTuple):
    """What `[tool.uv]` says of a project that has no lock file."""

    indexes: list[IndexOption]
    constraints: list[str]
    overrides: list[str]
    index_sources: dict[str, list[PackageIndex]]  # By package.
    other_sources: dict[str, Table]  # By package: a path, a URL, a repository or a member.


def read_settings(pyproject: Table, path: str, extras: Sequence[str]) -> UvSettings:
    """The settings for the file at `path`. A workspace's hold for its members, whose own win."""
    settings = UvSettings(
        indexes=[], constraints=[], overrides=[], index_sources={}, other_sources={}
    )
    indexes: dict[str, LocatedTable] = {}  # By name.
    sources: dict[str, list[Table]] = {}  # By package.
    for table, folder in _settings_tables(pyproject, path):
        settings.indexes.extend(from_uv_table(table, folder))
        settings.constraints.extend(table.get("constraint-dependencies", ()))
        settings.overrides.extend(table.get("override-dependencies", ()))
        for index in table.get("index", ()):
            indexes[index.get("name")] = LocatedTable(index, folder)
        for name, given in table.get("sources", {}).items():
            sources[canonical_name(name)] = _applicable_sources(given, folder, extras)

    for name, alternatives in sources.items():
        for source in alternatives:
            marker = source.get("marker", "")
            if "index" not in source:
                if not marker or Marker(marker).evaluate(_LINUX):
                    settings.other_sources[name] = source
            elif source["index"] in indexes:
                index_source = _source_for(indexes[source["index"]], marker)
                settings.index_sources.setdefault(name, []).append(index_source)
            else:
                raise SpecError(
                    f"{path}: {name} is to come from the index {source['index']!r}, which no "
                    "[[tool.uv.index]] defines; add one."
                )
    return settings


def _settings_tables(pyproject: Table, path: str) -> list[LocatedTable]:
    """The settings of a project's workspace, if it is in one, and then its own."""
    folder = os.path.dirname(path)
    own = LocatedTable(settings_table(pyproject, folder), folder)
    if not path.endswith(".toml"):  # A script is no member.
        return [own]
    root = workspace_root(folder)
    if root == folder:
        return [own]
    root_pyproject = read_toml(f"{root}/pyproject.toml")
    return [LocatedTable(settings_table(root_pyproject, root), root), own]


def _applicable_sources(
    given: Table | list[Table], folder: str, extras: Sequence[str]
) -> list[Table]:
    """Those of a package's sources that hold with these extras, with their paths in full."""
    alternatives = given if isinstance(given, list) else [given]
    chosen_extras = {canonical_name(extra) for extra in extras}
    sources = []
    for source in alternatives:
        if "extra" in source and canonical_name(source["extra"]) not in chosen_extras:
            continue
        if "path" in source:
            source = {**source, "path": os.path.join(folder, source["path"])}
        sources.append(source)
    return sources


def default_groups(pyproject: Table) -> Iterator[str]:
    """The requirements that `uv sync` adds unasked."""
    uv = uv_table(pyproject)
    groups: Mapping[str, list[Any]] = pyproject.get("dependency-groups", {})
    default = uv.get("default-groups", ["dev"])
    wanted = list(groups if default == "all" else default)
    if "dev" in wanted:
        yield from uv.get("dev-dependencies", ())
    for name in wanted:  # The list grows meanwhile.
        for item in groups.get(name, ()):
            if isinstance(item, str):
                yield item
            elif item["include-group"] not in wanted:
                wanted.append(item["include-group"])
