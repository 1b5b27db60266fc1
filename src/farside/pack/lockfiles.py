"""Reads what a project says it needs: lock files, pyproject.toml and requirements files."""

from __future__ import annotations

import json
import os
import re
import shlex
import urllib.parse
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from packaging.requirements import InvalidRequirement, Requirement

from farside.config.documents import cure_for, parse_toml, read_text, read_toml
from farside.model import limits
from farside.model.environment import Source, canonical, name_of, pin_of
from farside.model.errors import SpecError
from farside.pack import uv_projects
from farside.pack.indexes import from_uv_table
from farside.pack.uv_projects import Table, uv_table
from farside.state.files import read_bytes

_SHORT = {"-r": "--requirement", "-c": "--constraint", "-e": "--editable"}
_SHORT |= {"-i": "--index-url", "-f": "--find-links", "--pre": "--pre"}
_INDEX_OPTIONS = ("index-url", "extra-index-url", "find-links", "trusted-host", "no-index", "pre")
_WITHOUT_EFFECT = ("prefer-binary", "only-binary", "no-binary", "require-hashes", "use-feature")
_DISTRIBUTIONS = (".whl", ".tar.gz", ".zip")
_OTHER_TOOLS_FILES = ("environment.yml", "environment.yaml", "setup.py", "setup.cfg", "Pipfile")


@dataclass
class Declared:
    requirements: list[str] = field(default_factory=list)
    doubtful: list[str] = field(default_factory=list)  # conda's, which an index may not have.
    constraints: list[str] = field(default_factory=list)
    complete: bool = False  # Whether it lists what its `paths` need as well.
    origin: str = ""
    _revisions: dict[str, dict[str, str]] = field(default_factory=dict)
    paths: list[tuple[str, str]] = field(default_factory=list)  # Wheels and folders, with extras.
    indexes: list[tuple[str, str]] = field(default_factory=list)
    packaged: list[str] = field(default_factory=list)  # Folders of projects that can be installed.
    overrides: list[str] = field(default_factory=list)
    sources: dict[str, list[Source]] = field(default_factory=dict)  # By package.
    hashes: dict[str, list[str]] = field(default_factory=dict)  # By `name==version`.
    _constrains: bool = False  # Whether it stands for a file of constraints.
    _included: set[tuple[str, bool]] = field(default_factory=set)

    def add(self, line: str, folder: str, where: str) -> None:
        """One requirement as pip takes it, with any path in it relative to `folder`."""
        named = re.fullmatch(r"([\w.-]+)\s*(\[.*\])?\s*@\s*(file:\S+).*", line)
        spelt = named[3] if named else re.split(r"\s;\s", line)[0].rstrip()
        path, extras = re.fullmatch(r"(.*?)(\[.*\])?", spelt).groups("")  # type: ignore[union-attr]
        if path.startswith("file:"):
            path = urllib.parse.unquote(urllib.parse.urlsplit(path).path)
        if named or re.match(r"[.~/]|[\w.-]+/|[^:@ ]+\.whl$|file:", spelt):
            path = os.path.realpath(os.path.join(folder, os.path.expanduser(path)))
            if os.path.exists(path):
                self.paths.append((path, (named and named[2]) or extras))
            elif named:  # As `pip freeze` writes conda's packages.
                self.doubtful.append(named[1])
            else:
                raise SpecError(f"{where}: there is no file or folder {path}.")
        elif re.match(r"[\w+]+://", line):
            egg = re.search(r"[#&]egg=([\w.-]+)", line)
            self.requirements.append(f"{egg[1]} @ {line}" if egg else line)
        else:
            try:
                self.requirements.append(str(Requirement(line)))
            except InvalidRequirement:
                cure = cure_for([line]) or "Write it like numpy or torch>=2.9."
                raise SpecError(f"{where}: {line[:200]!r} is not a requirement. {cure}") from None

    def read(self, path: str, extras: Sequence[str] | None = None) -> None:
        """Add a file of any kind that `find_declarations` finds, or else one of requirements."""
        folder, name = os.path.split(path)
        self.origin = name
        if not os.path.isfile(path):
            raise SpecError(f"packages: there is no file {path}.")
        try:
            if name == uv_projects.LOCK:
                self._read_uv_lock(path, folder, extras)
            elif name == "pyproject.toml" and (lock := _workspace_lock(folder)):
                self._read_uv_lock(lock, folder, extras)
            elif name == "Pipfile.lock":
                self._read_pipfile(json.loads(read_text(path)), path)
            elif name.startswith("pylock."):
                self._read_pylock(read_toml(path), path)
            elif name in ("poetry.lock", "pdm.lock"):
                self._read_poetry_lock(read_toml(path).get("package", ()))
                pyproject = f"{folder}/pyproject.toml"
                self._read_project(read_toml(pyproject), pyproject)
            elif name.endswith(".py"):
                block = parse_toml(script_block(path) or "", path)
                if os.path.isfile(f"{path}.lock"):
                    self._read_locked(
                        uv_projects.export_script(path), f"{path}.lock", [(block, folder)]
                    )
                else:
                    self._read_project({**block, "project": block}, path)
            elif name.lower().endswith(".toml"):
                self._read_project(read_toml(path), path, extras or ())
            else:
                self._read_lines(read_text(path), path)
        except SpecError:
            raise
        except (LookupError, TypeError, AttributeError, ValueError) as problem:
            raise SpecError(
                f"{path} is not as expected ({problem!r}); or set `packages`."
            ) from None

    def _read_lines(self, text: str, path: str, outer: tuple[str, ...] = ()) -> None:
        folder, line = os.path.dirname(path), ""
        for number, part in enumerate([*text.splitlines(), ""], 1):
            line += re.sub(r"(^|\s)#.*", "", part).strip()
            if line.endswith("\\"):
                line = f"{line[:-1]} "
                continue
            hashes = re.findall(r"\s--hash[= ]\s*(\S+)", line)
            whole, line = re.sub(r"\s--(hash|config-settings)[= ]\s*\S+", "", line).strip(), ""
            self._expect(whole, hashes)
            if whole.startswith("-"):
                self._read_option(whole, f"{path}, line {number}", (path, *outer))
            elif whole:
                self.add(whole, folder, f"{path}, line {number}")

    def _expect(self, requirement: str, hashes: Sequence[str]) -> None:
        if hashes and (pin := pin_of(requirement)):
            self.hashes[pin] = sorted({*self.hashes.get(pin, ()), *hashes})

    def _read_option(self, line: str, where: str, files: tuple[str, ...]) -> None:
        flag, value = re.fullmatch(r"(--[\w-]*|-\w?)[\s=]*(.*)", line).groups()  # type: ignore[union-attr]
        try:
            name, value = _SHORT.get(flag, flag).lstrip("-"), " ".join(shlex.split(value))
        except ValueError:
            raise SpecError(f"{where}: a quote is not closed; close it, or remove it.") from None
        path = os.path.normpath(os.path.join(os.path.dirname(files[0]), value))
        if name == "editable":
            self.add(
                value if re.search(r"[/:.]", value) else path, os.path.dirname(files[0]), where
            )
        elif name in ("requirement", "constraint"):
            if path in files or not os.path.isfile(path):
                raise SpecError(f"{where}: {value} is missing, or includes this file again.")
            if len(files) >= limits.DEPTH:
                raise SpecError(f"{where}: files include each other over {limits.DEPTH} deep.")
            # One that is reached in several ways is read once.
            if (key := (path, name == "constraint" or self._constrains)) not in self._included:
                self._included.add(key)
                inner = self
                if name == "constraint":
                    inner = Declared(hashes=self.hashes, _constrains=True, _included=self._included)
                inner._read_lines(read_text(path), path, files)
                self.constraints += [] if inner is self else inner.requirements + inner.constraints
        elif name in _INDEX_OPTIONS:
            self.indexes.append(
                (name, path if name == "find-links" and ":" not in value else value)
            )
        elif name not in _WITHOUT_EFFECT:
            raise SpecError(f"{where}: {flag} is not an option of a requirements file; remove it.")

    def _add_from(self, line: str, source: Table, path: str) -> None:
        """A requirement, with the table in which uv, Poetry or Pipenv says where it comes from."""
        named = re.split(r"[^\w.,\[\]-]", line)[0]
        if place := source.get("path") or source.get("file"):
            line = os.path.join(".", place) + "".join(named.partition("[")[1:])
        elif url := source.get("git"):
            keys = ("resolved_reference", "rev", "ref", "tag", "branch")
            revision = next((f"@{source[key]}" for key in keys if key in source), "")
            url = re.sub(r"^(\w+@[^:/]+):", r"ssh://\1/", url.removeprefix("git+"))
            below = f"#subdirectory={source['subdirectory']}" if "subdirectory" in source else ""
            line = f"{named} @ git+{url}{revision}{below}"
        elif "url" in source:
            line = f"{named} @ {source['url']}"
        elif source.get("workspace"):
            root = uv_projects.workspace_root(os.path.dirname(path))
            line = uv_projects.member_folder(root, name_of(line)) + "".join(
                named.partition("[")[1:]
            )
        self.add(line, os.path.dirname(path), path)

    def _read_uv_lock(self, lock: str, folder: str, extras: Sequence[str] | None) -> None:
        """Add what uv installs for the project in `folder`, which may be a workspace's member."""
        self.origin = uv_projects.LOCK
        folders = dict.fromkeys([folder, os.path.dirname(lock)])
        files = [(read_toml(f"{each}/pyproject.toml"), each) for each in folders]
        self._read_locked(uv_projects.export_project(lock, folder, extras), lock, files)

    def _read_locked(self, exported: str, lock: str, files: Sequence[tuple[Table, str]]) -> None:
        """`files` are the project's own, each with its folder."""
        self.complete = True
        self._read_lines(exported, lock)
        indexes = []
        for data, folder in files:
            table = uv_projects.uv_settings(data, folder)
            self.indexes += from_uv_table(table, folder)
            indexes += [(index, folder) for index in table["index"]]
        sources = uv_projects.locked_sources(lock, indexes)
        for line in self.requirements:
            name, _, version = pin_of(line).partition("==")
            if source := sources.pop((name, version), None):
                marker = line.partition(";")[2].strip()
                self.sources.setdefault(name, []).append(source._replace(marker=marker))
        chosen = set(map(name_of, self.requirements))
        for (name, _), source in sources.items():
            if name not in chosen:  # The code may import one of another extra.
                self.sources.setdefault(name, [source])

    def _read_project(self, data: Table, path: str, extras: Sequence[str] = ()) -> None:
        poetry = data.get("tool", {}).get("poetry", {})
        uv = uv_projects.settings_of(data, path, extras)
        self.indexes += uv.indexes
        self.constraints += uv.constraints
        self.overrides += uv.overrides
        self.sources.update(uv.index_sources)
        lines = _dependencies(data, extras, path)
        if uv_table(data):
            lines += uv_projects.default_groups(data)
        else:  # Its tool may be pip, which leaves the groups out.
            self.doubtful += uv_projects.default_groups(data) if lines else ()
        if "build-system" in data and lines:
            self.packaged.append(os.path.dirname(path))
        for line in lines:
            self._add_from(line, uv.other_sources.get(name_of(line), {}), path)
        poetry_extras = {
            name for extra in extras for name in poetry.get("extras", {}).get(extra, ())
        }
        for name, rule in poetry.get("dependencies", {}).items():
            rule = {"version": rule} if isinstance(rule, str) else rule
            if isinstance(rule, list) or rule.keys() & {"markers", "platform", "python"}:
                self.doubtful.append(name)
            elif name != "python" and (not rule.get("optional") or name in poetry_extras):
                wanted = f"[{','.join(rule['extras'])}]" if rule.get("extras") else ""
                line = name + wanted + _poetry_range(rule.get("version", "*"))
                self._add_from(line, {**rule, **self._revisions.get(canonical(name), {})}, path)
        self.indexes += [
            ("extra-index-url", s["url"]) for s in poetry.get("source", ()) if "url" in s
        ]

    def _read_poetry_lock(self, packages: list[dict[str, Any]]) -> None:
        names = [package["name"] for package in packages]
        for package in packages:
            source = package.get("source", {})
            if "resolved_reference" in source:
                self._revisions[canonical(package["name"])] = {
                    "resolved_reference": source["resolved_reference"]
                }
            elif source.get("type") in (None, "legacy") and names.count(package["name"]) == 1:
                self.constraints.append(f"{package['name']}=={package['version']}")
                files = package.get("files", ())
                self._expect(self.constraints[-1], [file["hash"] for file in files])

    def _read_pylock(self, data: dict[str, Any], path: str) -> None:
        for package in data["packages"]:
            line, vcs = package["name"], package.get("vcs")
            if vcs:
                line += f" @ {vcs['type']}+{vcs['url']}@{vcs['commit-id']} "
            elif "version" in package and "directory" not in package:
                line += f"=={package['version']}"
            # Markers that name extras or groups are the lock file's own dialect.
            marker = package.get("marker", "")
            if "directory" not in package and not re.search(r"\bin (extras|dependency_g)", marker):
                self.add(f"{line}; {marker}" if marker else line, "", path)
                self._expect(line, _pylock_hashes(package))

    def _read_pipfile(self, data: dict[str, Any], path: str) -> None:
        for name, package in data["default"].items():
            line = name + package.get("version", "")
            self._expect(line, package.get("hashes", ()))
            self._add_from(
                f"{line}; {package['markers']}" if "markers" in package else line, package, path
            )
        sources = data.get("_meta", {}).get("sources", ())
        self.indexes += [("extra-index-url", s["url"]) for s in sources if s["name"] != "pypi"]


def _workspace_lock(folder: str) -> str | None:
    """The lock file of the workspace that a project is a member of, if there is one."""
    root = uv_projects.workspace_root(folder)
    lock = f"{root}/{uv_projects.LOCK}"
    return lock if root != folder and os.path.isfile(lock) else None


def _dependencies(pyproject: Table, extras: Sequence[str], path: str) -> list[str]:
    """A project's requirements with those of some extras, which may name further extras."""
    project = pyproject.get("project", {})
    known = pyproject.get("tool", {}).get("poetry", {}).get("extras", {})
    optional: dict[str, list[str]] = {canonical(name): [] for name in known}
    optional |= {canonical(n): each for n, each in project.get("optional-dependencies", {}).items()}
    lines, todo = list(project.get("dependencies", ())), list(map(canonical, extras))
    for extra in todo:
        if extra not in optional:
            has = f"It has {', '.join(optional)}" if optional else "It lists none"
            raise SpecError(
                f"{path} has no extra {extra!r}. {has}; if its build adds others, install the "
                "project here with `pip install -e`."
            )
        for line in optional[extra]:
            if name_of(line) == canonical(project.get("name", "")):
                todo += sorted(set(map(canonical, Requirement(line).extras)) - set(todo))
            else:
                lines.append(line)
    return lines


def _pylock_hashes(package: Table) -> list[str]:
    """None if it was locked for another system alone, since Linux's files have other hashes."""
    files = [*package.get("wheels", ()), *filter(None, [package.get("sdist")])]
    names = " ".join(file.get("name") or file.get("url") or file.get("path", "") for file in files)
    if not re.search(r"linux|-any\.whl", names) and package.get("wheels"):
        return []
    return [f"{kind}:{value}" for file in files for kind, value in file["hashes"].items()]


def _poetry_range(rule: str) -> str:
    """As pip writes it. Alternatives, which pip has not, leave the version open."""
    parts = []
    for sign, version in (
        re.findall(r"([<>=!~^]*)\s*(\d[\w.*+!-]*)", rule) if "|" not in rule else ()
    ):
        if sign in ("^", "~"):
            numbers = [int(n) for n in re.findall(r"\d+", version)[:3]]
            first = next((n for n, number in enumerate(numbers) if number), len(numbers) - 1)
            last = first if sign == "^" else min(1, len(numbers) - 1)
            parts += [
                f">={version}",
                "<" + ".".join(map(str, [*numbers[:last], numbers[last] + 1])),
            ]
        else:
            parts.append(("==" if sign in ("", "=") else sign) + version)
    return ",".join(parts)


def script_block(path: str) -> str | None:
    """The TOML of a script's `# /// script` block (PEP 723), on the lines that it has there."""
    text = read_bytes(path).decode("utf-8-sig", errors="replace").replace("\r\n", "\n")
    block = re.search(r"(?m)^# /// script *\n((?:#.*\n)*?)# /// *$", text)
    if not block:
        return None
    return "\n" * text.count("\n", 0, block.start(1)) + re.sub(r"(?m)^# ?", "", block[1])


def first_declared(files: list[str]) -> Declared | None:
    """From the first that names any package."""
    for path in files:
        (declared := Declared()).read(path)
        if declared.requirements or declared.doubtful or declared.paths:
            return declared
    return None


def from_option(packages: tuple[str, ...] | None, cwd: str) -> Declared:
    declared = Declared()
    for item in packages or ():
        path = os.path.join(cwd, os.path.expanduser(item))
        is_file = os.path.isfile(path) and not item.endswith(_DISTRIBUTIONS)
        is_list = re.search(r"(?i)\.(txt|in|toml|lock)$", item) and "://" not in item
        if is_list or (is_file and item.endswith(".py") and script_block(path) is not None):
            declared.read(path)
        elif (locked := re.fullmatch(r"\.\[(.*)\]", item)) and os.path.isfile(f"{cwd}/uv.lock"):
            declared.read(f"{cwd}/uv.lock", re.findall(r"[\w.-]+", locked[1]))
        elif is_file or os.path.basename(item) in _OTHER_TOOLS_FILES:
            raise SpecError(
                f"packages: farside cannot read packages from {item}. Give a requirements file "
                "(`pip freeze` writes one), a pyproject.toml, a lock file, or a script with a "
                "`# /// script` block."
            )
        else:
            declared.add(item, cwd, "packages")
    return declared
