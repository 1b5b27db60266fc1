"""Reads what a project says it needs: lock files here, and other files through their readers."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Sequence

from farside.config.documents import parse_toml, read_text, read_toml
from farside.model.environment import PackageIndex, canonical_name, name_of, pin_of
from farside.model.errors import SpecError
from farside.pack import uv_projects
from farside.pack.declared import Declared, names_of_extras
from farside.pack.indexes import from_uv_table
from farside.pack.pyproject import read_pyproject
from farside.pack.requirements_file import read_requirements
from farside.pack.uv_projects import LocatedTable, Table
from farside.state.files import read_bytes

_DISTRIBUTION_SUFFIXES = (".whl", ".tar.gz", ".zip")
_OTHER_TOOLS_FILES = ("environment.yml", "environment.yaml", "setup.py", "setup.cfg", "Pipfile")
_SCRIPT_BLOCK = r"(?m)^# /// script *\n((?:#.*\n)*?)# /// *$"


def first_declared(files: list[str]) -> Declared | None:
    """What the first of some files that names any package declares."""
    for path in files:
        declared = Declared()
        read_declarations(declared, path)
        if declared.requirements or declared.optional or declared.local_packages:
            return declared
    return None


def read_packages_option(packages: tuple[str, ...] | None, cwd: str) -> Declared:
    """What the option `packages` declares. Each item is a requirement, or a file of them."""
    declared = Declared()
    for item in packages or ():
        _add_item(declared, item, cwd)
    return declared


def _add_item(declared: Declared, item: str, cwd: str) -> None:
    path = os.path.join(cwd, os.path.expanduser(item))
    is_file = os.path.isfile(path) and not item.endswith(_DISTRIBUTION_SUFFIXES)
    is_list = re.search(r"(?i)\.(txt|in|toml|lock)$", item) and "://" not in item
    has_script_block = is_file and item.endswith(".py") and script_block(path) is not None
    own_extras = re.fullmatch(r"\.\[(.*)\]", item)  # As in `.[train]`.
    uv_lock = f"{cwd}/{uv_projects.LOCK}"

    if is_list or has_script_block:
        read_declarations(declared, path)
    elif own_extras and os.path.isfile(uv_lock):
        read_declarations(declared, uv_lock, names_of_extras(own_extras[1]))
    elif is_file or os.path.basename(item) in _OTHER_TOOLS_FILES:
        raise SpecError(
            f"packages: farside cannot read packages from {item}. Give a requirements file "
            "(`pip freeze` writes one), a pyproject.toml, a lock file, or a script with a "
            "`# /// script` block."
        )
    else:
        declared.add(item, cwd, where="packages")


def read_declarations(declared: Declared, path: str, extras: Sequence[str] | None = None) -> None:
    """Add a file of any kind that `find_declarations` finds, or else one of requirements."""
    declared.origin = os.path.basename(path)
    if not os.path.isfile(path):
        raise SpecError(f"packages: there is no file {path}.")
    try:
        _read_by_name(declared, path, extras)
    except SpecError:
        raise
    except (LookupError, TypeError, AttributeError, ValueError) as problem:
        raise SpecError(f"{path} is not as expected ({problem!r}); or set `packages`.") from None


def _read_by_name(declared: Declared, path: str, extras: Sequence[str] | None) -> None:
    """Read a file in the format that its name implies."""
    folder, name = os.path.split(path)
    workspace_lock = _workspace_lock(folder) if name == "pyproject.toml" else None
    if name == uv_projects.LOCK:
        _read_uv_lock(declared, path, folder, extras)
    elif workspace_lock:
        _read_uv_lock(declared, workspace_lock, folder, extras)
    elif name == "Pipfile.lock":
        _read_pipfile_lock(declared, path)
    elif name.startswith("pylock."):
        _read_pylock(declared, path)
    elif name in ("poetry.lock", "pdm.lock"):
        _read_poetry_lock(declared, path)
        pyproject = f"{folder}/pyproject.toml"
        read_pyproject(declared, read_toml(pyproject), pyproject)
    elif name.endswith(".py"):
        _read_script(declared, path)
    elif name.lower().endswith(".toml"):
        read_pyproject(declared, read_toml(path), path, extras or ())
    else:
        read_requirements(declared, read_text(path), path)


def script_block(path: str) -> str | None:
    """The TOML of a script's `# /// script` block (PEP 723), on the lines that it has there."""
    text = read_bytes(path).decode("utf-8-sig", errors="replace").replace("\r\n", "\n")
    block = re.search(_SCRIPT_BLOCK, text)
    if not block:
        return None
    lines_before = text.count("\n", 0, block.start(1))
    return "\n" * lines_before + re.sub(r"(?m)^# ?", "", block[1])


def _read_script(declared: Declared, path: str) -> None:
    """Add what a script's own lock file names, or else its block."""
    block = parse_toml(script_block(path) or "", path)
    lock = f"{path}.lock"
    if os.path.isfile(lock):
        pyprojects = [LocatedTable(block, os.path.dirname(path))]
        _read_uv_export(declared, uv_projects.export_script(path), lock, pyprojects)
    else:  # A block has at its top what a pyproject.toml has in `[project]`.
        read_pyproject(declared, {**block, "project": block}, path)


def _workspace_lock(folder: str) -> str | None:
    """The lock file of the workspace that a project is a member of, if there is one."""
    root = uv_projects.workspace_root(folder)
    lock = f"{root}/{uv_projects.LOCK}"
    return lock if root != folder and os.path.isfile(lock) else None


def _read_uv_lock(declared: Declared, lock: str, folder: str, extras: Sequence[str] | None) -> None:
    """Add what uv installs for the project in `folder`, which may be a workspace's member."""
    declared.origin = uv_projects.LOCK
    folders = dict.fromkeys([folder, os.path.dirname(lock)])
    pyprojects = [LocatedTable(read_toml(f"{each}/pyproject.toml"), each) for each in folders]
    _read_uv_export(declared, uv_projects.export_project(lock, folder, extras), lock, pyprojects)


def _read_uv_export(
    declared: Declared, exported: str, lock: str, pyprojects: Sequence[LocatedTable]
) -> None:
    """Add the requirements that uv has exported from a lock, and the project's own indexes."""
    declared.is_complete = True
    read_requirements(declared, exported, lock)
    indexes = []
    for pyproject, folder in pyprojects:
        settings = uv_projects.settings_table(pyproject, folder)
        declared.indexes += from_uv_table(settings, folder)
        indexes += [LocatedTable(index, folder) for index in settings["index"]]
    _add_locked_sources(declared, uv_projects.locked_sources(lock, indexes))


def _add_locked_sources(declared: Declared, sources: dict[tuple[str, str], PackageIndex]) -> None:
    """Tie packages to the indexes that they were locked from. `sources` is by name and version."""
    for line in declared.requirements:
        name, _, version = pin_of(line).partition("==")
        if source := sources.pop((name, version), None):
            marker = line.partition(";")[2].strip()
            declared.sources.setdefault(name, []).append(source._replace(marker=marker))
    required = {name_of(line) for line in declared.requirements}
    for (name, _), source in sources.items():
        if name not in required:  # The code may import one of another extra.
            declared.sources.setdefault(name, [source])


def _read_poetry_lock(declared: Declared, path: str) -> None:
    """Add the versions of Poetry's or PDM's lock as constraints, and note its commits."""
    packages = read_toml(path).get("package", ())
    names = [package["name"] for package in packages]
    for package in packages:
        name = package["name"]
        source = package.get("source", {})
        if "resolved_reference" in source:
            declared.locked_commits[canonical_name(name)] = source["resolved_reference"]
            continue
        is_from_index = source.get("type") in (None, "legacy")
        if is_from_index and names.count(name) == 1:
            pin = f"{name}=={package['version']}"
            declared.constraints.append(pin)
            declared.add_hashes(pin, [file["hash"] for file in package.get("files", ())])


def _read_pylock(declared: Declared, path: str) -> None:
    for package in read_toml(path)["packages"]:
        line = package["name"]
        if vcs := package.get("vcs"):
            # The space at the end keeps a marker's semicolon out of the URL.
            line += f" @ {vcs['type']}+{vcs['url']}@{vcs['commit-id']} "
        elif "version" in package:
            line += f"=={package['version']}"
        marker = package.get("marker", "")
        # Markers that name extras or groups are the lock file's own dialect.
        if "directory" in package or re.search(r"\bin (extras|dependency_g)", marker):
            continue
        declared.add(f"{line}; {marker}" if marker else line, folder="", where=path)
        declared.add_hashes(line, _pylock_hashes(package))


def _pylock_hashes(package: Table) -> list[str]:
    """The hashes of a package's files.

    Empty if it was locked for another system alone, since Linux's files have other hashes.
    """
    files = list(package.get("wheels", ()))
    if sdist := package.get("sdist"):
        files.append(sdist)
    names = " ".join(file.get("name") or file.get("url") or file.get("path", "") for file in files)
    suits_linux = re.search(r"linux|-any\.whl", names)
    if package.get("wheels") and not suits_linux:
        return []
    return [f"{kind}:{value}" for file in files for kind, value in file["hashes"].items()]


def _read_pipfile_lock(declared: Declared, path: str) -> None:
    lock = json.loads(read_text(path))
    for name, package in lock["default"].items():
        line = name + package.get("version", "")
        declared.add_hashes(line, package.get("hashes", ()))
        if "markers" in package:
            line += f"; {package['markers']}"
        declared.add_with_source(line, package, path)
    for source in lock.get("_meta", {}).get("sources", ()):
        if source["name"] != "pypi":
            declared.indexes.append(("extra-index-url", source["url"]))
