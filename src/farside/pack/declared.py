"""Reads what a project says it needs: lock files, pyproject.toml and requirements files."""

from __future__ import annotations

import json
import os
import re
import shlex
import subprocess
import urllib.parse
from dataclasses import dataclass, field
from typing import Any

from packaging.requirements import InvalidRequirement, Requirement

from farside.model import limits
from farside.model.environment import canonical, name_of
from farside.model.errors import SpecError
from farside.pack.documents import cure_for, parse_toml, read_text, read_toml
from farside.pack.stamps import Memo
from farside.runner.files import read_bytes
from farside.staging.tools import own_uv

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

    def read(self, path: str) -> None:
        """Add a file of any kind that `find_declarations` finds, or else one of requirements."""
        folder, name = os.path.split(path)
        self.origin, self.complete = name, self.complete or name == "uv.lock"
        if not os.path.isfile(path):
            raise SpecError(f"packages: there is no file {path}.")
        try:
            if name == "uv.lock":
                self._read_lines(_exported(path), path)
                self._read_uv_indexes(read_toml(f"{folder}/pyproject.toml"))
            elif name == "Pipfile.lock":
                self._read_pipfile(json.loads(read_text(path)), path)
            elif name.startswith("pylock."):
                self._read_pylock(read_toml(path), path)
            elif name in ("poetry.lock", "pdm.lock"):
                self._read_poetry_lock(read_toml(path).get("package", ()))
                self._read_pyproject(f"{folder}/pyproject.toml")
            elif name.endswith(".py"):
                block = parse_toml(script_block(path) or "", path)
                self._read_project({**block, "project": block}, path)
            elif name.lower().endswith(".toml"):
                self._read_pyproject(path)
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
            whole, line = re.sub(r"\s--(hash|config-settings)[= ]\s*\S+", "", line).strip(), ""
            if whole.startswith("-"):
                self._read_option(whole, f"{path}, line {number}", (path, *outer))
            elif whole:
                self.add(whole, folder, f"{path}, line {number}")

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
                    inner = Declared(_constrains=True, _included=self._included)
                inner._read_lines(read_text(path), path, files)
                self.constraints += [] if inner is self else inner.requirements + inner.constraints
        elif name in _INDEX_OPTIONS:
            self.indexes.append(
                (name, path if name == "find-links" and ":" not in value else value)
            )
        elif name not in _WITHOUT_EFFECT:
            raise SpecError(f"{where}: {flag} is not an option of a requirements file; remove it.")

    def _add_from(self, line: str, source: dict[str, Any], path: str) -> None:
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
            raise SpecError(f"{path}: {named} is a member of a workspace; run `uv lock` first.")
        self.add(line, os.path.dirname(path), path)

    def _read_pyproject(self, path: str) -> None:
        self._read_project(read_toml(path), path)

    def _read_project(self, data: dict[str, Any], path: str) -> None:
        uv, poetry = (data.get("tool", {}).get(tool, {}) for tool in ("uv", "poetry"))
        sources = {canonical(name): each for name, each in uv.get("sources", {}).items()}
        for line in data.get("project", {}).get("dependencies", ()):
            source = sources.get(name_of(line))
            self._add_from(line, source if isinstance(source, dict) else {}, path)
        for name, rule in poetry.get("dependencies", {}).items():
            rule = {"version": rule} if isinstance(rule, str) else rule
            if isinstance(rule, list) or rule.keys() & {"markers", "platform", "python"}:
                self.doubtful.append(name)
            elif name != "python" and not rule.get("optional"):
                extras = f"[{','.join(rule['extras'])}]" if rule.get("extras") else ""
                line = name + extras + _poetry_range(rule.get("version", "*"))
                self._add_from(line, {**rule, **self._revisions.get(canonical(name), {})}, path)
        self.indexes += [
            ("extra-index-url", s["url"]) for s in poetry.get("source", ()) if "url" in s
        ]
        self._read_uv_indexes(data)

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

    def _read_uv_indexes(self, pyproject: dict[str, Any]) -> None:
        from farside.pack.indexes import from_uv_table

        self.indexes += from_uv_table(pyproject.get("tool", {}).get("uv", {}))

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

    def _read_pipfile(self, data: dict[str, Any], path: str) -> None:
        for name, package in data["default"].items():
            line = name + package.get("version", "")
            self._add_from(
                f"{line}; {package['markers']}" if "markers" in package else line, package, path
            )
        sources = data.get("_meta", {}).get("sources", ())
        self.indexes += [("extra-index-url", s["url"]) for s in sources if s["name"] != "pypi"]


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


def _export(lock: str) -> tuple[str, list[str]]:
    words = ["export", "--frozen", "--no-hashes", "--no-header", "--quiet"]
    reply = subprocess.run(
        [own_uv(), *words], cwd=os.path.dirname(lock), capture_output=True, errors="replace"
    )
    if reply.returncode:
        cause = " ".join(reply.stderr.split())
        raise SpecError(f"{lock} cannot be read ({cause}); run `uv lock`, or set `packages`.")
    return reply.stdout, [lock, f"{os.path.dirname(lock)}/pyproject.toml"]


_exported = Memo(_export)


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
        elif is_file or os.path.basename(item) in _OTHER_TOOLS_FILES:
            raise SpecError(
                f"packages: farside cannot read packages from {item}. Give a requirements file "
                "(`pip freeze` writes one), a pyproject.toml, a lock file, or a script with a "
                "`# /// script` block."
            )
        else:
            declared.add(item, cwd, "packages")
    return declared
