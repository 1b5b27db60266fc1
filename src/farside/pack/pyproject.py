"""Reads the dependencies in a pyproject.toml: the standard ones, uv's and Poetry's."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence

from packaging.requirements import Requirement

from farside.model.environment import canonical_name, name_of
from farside.model.errors import SpecError
from farside.pack import uv_projects
from farside.pack.declared import Declared
from farside.pack.uv_projects import Table

_POETRY_CONDITIONS = {"markers", "platform", "python"}


def read_pyproject(
    declared: Declared, pyproject: Table, path: str, extras: Sequence[str] = ()
) -> None:
    """Add what the contents of the file at `path` name, with some of the project's extras."""
    poetry = _poetry_table(pyproject)
    uv = uv_projects.read_settings(pyproject, path, extras)
    declared.indexes += uv.indexes
    declared.constraints += uv.constraints
    declared.overrides += uv.overrides
    declared.sources.update(uv.index_sources)

    lines = _dependencies(pyproject, extras, path)
    if uv_projects.uv_table(pyproject):
        lines += uv_projects.default_groups(pyproject)
    elif lines:  # Its tool may be pip, which leaves the groups out.
        declared.optional += uv_projects.default_groups(pyproject)
    if "build-system" in pyproject and lines:
        declared.installable_folders.append(os.path.dirname(path))
    for line in lines:
        declared.add_with_source(line, uv.other_sources.get(name_of(line), {}), path)

    _read_poetry(declared, poetry, path, extras)


def _poetry_table(pyproject: Table) -> Table:
    table: Table = pyproject.get("tool", {}).get("poetry", {})
    return table


def _dependencies(pyproject: Table, extras: Sequence[str], path: str) -> list[str]:
    """A project's requirements with those of some extras, which may name further extras."""
    project = pyproject.get("project", {})
    # Poetry's extras are known here too, though `_read_poetry` adds their packages.
    by_extra: dict[str, list[str]] = {
        canonical_name(extra): [] for extra in _poetry_table(pyproject).get("extras", {})
    }
    for extra, requirements in project.get("optional-dependencies", {}).items():
        by_extra[canonical_name(extra)] = requirements

    lines = list(project.get("dependencies", ()))
    wanted = [canonical_name(extra) for extra in extras]
    for extra in wanted:  # The list grows meanwhile.
        if extra not in by_extra:
            has = f"It has {', '.join(by_extra)}" if by_extra else "It lists none"
            raise SpecError(
                f"{path} has no extra {extra!r}. {has}; if its build adds others, install the "
                "project here with `pip install -e`."
            )
        for line in by_extra[extra]:
            names_itself = name_of(line) == canonical_name(project.get("name", ""))
            if names_itself:
                further = {canonical_name(each) for each in Requirement(line).extras}
                wanted += sorted(further.difference(wanted))
            else:
                lines.append(line)
    return lines


def _read_poetry(declared: Declared, poetry: Table, path: str, extras: Sequence[str]) -> None:
    """Add what `[tool.poetry]` names."""
    in_extras = {name for extra in extras for name in poetry.get("extras", {}).get(extra, ())}
    for name, rule in poetry.get("dependencies", {}).items():
        if isinstance(rule, str):
            rule = {"version": rule}
        is_conditional = isinstance(rule, list) or rule.keys() & _POETRY_CONDITIONS
        if is_conditional:
            declared.optional.append(name)
        elif name != "python" and (not rule.get("optional") or name in in_extras):
            _add_poetry_dependency(declared, name, rule, path)
    for source in poetry.get("source", ()):
        if "url" in source:
            declared.indexes.append(("extra-index-url", source["url"]))


def _add_poetry_dependency(declared: Declared, name: str, rule: Table, path: str) -> None:
    extras = f"[{','.join(rule['extras'])}]" if rule.get("extras") else ""
    line = name + extras + _specifier_for(rule.get("version", "*"))
    if canonical_name(name) in declared.locked_commits:
        rule = {**rule, "resolved_reference": declared.locked_commits[canonical_name(name)]}
    declared.add_with_source(line, rule, path)


def _specifier_for(poetry_range: str) -> str:
    """Poetry's range of versions as pip writes it."""
    if "|" in poetry_range:  # pip has no alternatives, so the version is left open.
        return ""
    clauses = []
    for operator, version in re.findall(r"([<>=!~^]*)\s*(\d[\w.*+!-]*)", poetry_range):
        if operator in ("^", "~"):
            clauses += [f">={version}", f"<{_upper_bound(operator, version)}"]
        elif operator in ("", "="):
            clauses.append(f"=={version}")
        else:
            clauses.append(operator + version)
    return ",".join(clauses)


def _upper_bound(operator: str, version: str) -> str:
    """The first version beyond a range: 2 for `^1.2.3`, 0.3 for `^0.2`, and 1.3 for `~1.2.3`."""
    numbers = [int(number) for number in re.findall(r"\d+", version)[:3]]
    if operator == "~":
        fixed = numbers[:2]
    else:  # A caret fixes all up to the first number that is not zero.
        fixed = []
        for number in numbers:
            fixed.append(number)
            if number != 0:
                break
    fixed[-1] += 1
    return ".".join(str(number) for number in fixed)
