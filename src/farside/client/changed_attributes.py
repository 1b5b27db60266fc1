"""Finds what a script has changed in the user's own modules since it imported them.

A job imports those modules afresh. It must get `model.LR = 0.1`, but must work out for itself
what a module computes as it is imported, such as its device. So only two things count as changes:
what the script's own text assigns, and a constant that no longer has the value that its file gives.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import linecache
import os
import re
import sys
from collections import Counter
from collections.abc import Iterator
from types import ModuleType
from typing import Any, NamedTuple

import farside
from farside.pack.imports import is_installed
from farside.pack.stamps import Memo

_SCALARS = (type(None), bool, int, float, complex, str, bytes)
_CONTAINERS = (tuple, list, set, dict)
_MOST_ITEMS = 1000  # A container with more is a cache or data, not a setting.
_MAY_ASSIGN = r"(\.\w+|\])\s*[-+*/|]?=[^=]|setattr"
_MISSING = object()


class Change(NamedTuple):
    module: str
    names: tuple[str, ...]  # The attributes that lead from the module to the value.
    in_place: bool  # Whether items of a container were changed, and not the attribute itself.
    is_early: bool = False  # Whether the script imports more of its modules afterwards.

    @property
    def value(self) -> Any:
        value: Any = sys.modules[self.module]
        for name in self.names:
            value = getattr(value, name, _MISSING)
        return value

    def __str__(self) -> str:
        return ".".join([self.module, *self.names])


def find_changes() -> list[Change]:
    modules = own_modules()
    if not modules:
        return []
    changes = {str(change): change for change in _changed_constants(modules)}
    for text in _script_texts():
        changes |= {str(change): change for change in _assigned(text, modules)}
    return [change for change in changes.values() if change.value is not _MISSING]


def own_modules() -> dict[str, ModuleType]:
    """The modules that are loaded from the user's own Python files, by name."""
    names = _own_names(len(sys.modules))
    return {name: sys.modules[name] for name in names if name in sys.modules}


@functools.lru_cache(maxsize=1)
def _own_names(count: int) -> list[str]:
    """`count` is how many modules are loaded, so that each import outdates the answer."""
    names = []
    for name, module in list(sys.modules.items()):
        if type(module) is not ModuleType or module is sys.modules["__main__"]:
            continue
        path = vars(module).get("__file__") or ""
        if not path.endswith(".py") or "-packages/" in path or name.partition(".")[0] == "farside":
            continue
        if not is_installed(os.path.dirname(path)):
            names.append(name)
    return names


def _is_plain(value: object, depth: int = 0) -> bool:
    if type(value) in _SCALARS:
        return True
    if not isinstance(value, _CONTAINERS) or type(value) not in _CONTAINERS:
        return False
    items = [*value, *value.values()] if isinstance(value, dict) else value
    return depth < 8 and len(value) <= _MOST_ITEMS and all(_is_plain(i, depth + 1) for i in items)


def _changed_constants(modules: dict[str, ModuleType]) -> Iterator[Change]:
    for module_name, module in modules.items():
        public = (value for name, value in vars(module).items() if not name.startswith("_"))
        if not any(type(value) in (*_SCALARS, *_CONTAINERS) for value in public):
            continue
        for name, literal in _constants_in(str(module.__file__)).items():
            value = vars(module).get(name, literal)
            if _is_plain(value) and value != literal:
                yield Change(module_name, (name,), in_place=True)


def _read_constants(path: str) -> tuple[dict[str, object], list[str]]:
    """The public names to which a file gives a literal, and which its import then leaves alone."""
    try:
        if os.path.getmtime(path) > farside._IMPORTED_AT:  # The module may be an older version.
            return {}, [path]
        with open(path, "rb") as file:
            tree = ast.parse(file.read())
    except (OSError, SyntaxError, ValueError):
        return {}, [path]
    literals = {}
    for statement in tree.body:
        if isinstance(statement, (ast.Assign, ast.AnnAssign)) and statement.value:
            target = _targets(statement)[0]
            if isinstance(target, ast.Name) and not target.id.startswith("_"):
                with contextlib.suppress(ValueError, TypeError):
                    literals[target.id] = ast.literal_eval(statement.value)
    uses = list(_names_used_on_import(tree))
    stores = Counter(use.id for use in uses if isinstance(use.ctx, ast.Store))
    loads = {use.id for use in uses if isinstance(use.ctx, ast.Load)}
    constants = {
        name: literal
        for name, literal in literals.items()
        if stores[name] == 1 and (type(literal) in _SCALARS or name not in loads)
    }
    return constants, [path]


_constants_in = Memo(_read_constants)


def _names_used_on_import(node: ast.AST) -> Iterator[ast.Name]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.Name):
            yield child
        elif not isinstance(child, (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)):
            yield from _names_used_on_import(child)


def _script_texts() -> list[str]:
    """The script; or in a notebook, the cells that have been run."""
    main = vars(sys.modules["__main__"])
    if "get_ipython" in main and isinstance(main.get("In"), list):
        return list(main["In"])
    return ["".join(linecache.getlines(main["__file__"]))] if main.get("__file__") else []


class _Assignment(NamedTuple):
    names: tuple[str, ...]  # Those of `model.config.lr`.
    in_place: bool
    imported_later: frozenset[str]


def _targets(node: ast.AST) -> list[ast.expr]:
    if isinstance(node, ast.Assign):
        return [each for target in node.targets for each in getattr(target, "elts", [target])]
    return [node.target] if isinstance(node, (ast.AugAssign, ast.AnnAssign)) else []


def _imported(node: ast.AST) -> list[str]:
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    return [node.module or ""] if isinstance(node, ast.ImportFrom) else []


@functools.lru_cache(maxsize=4096)
def _assignments(text: str) -> list[_Assignment]:
    """The attributes and items that some code assigns to."""
    if not re.search(_MAY_ASSIGN, text):
        return []
    try:
        nodes = list(ast.walk(ast.parse(text)))
    except (SyntaxError, ValueError):
        return []
    imports = [(getattr(node, "lineno", 0), name) for node in nodes for name in _imported(node)]
    found = []
    for target in (target for node in nodes for target in _targets(node)):
        # Of `a.b[0].c`, what has changed is `a.b`.
        dotted, bracket, _ = ast.unparse(target).partition("[")
        if re.fullmatch(r"[\w.]+", dotted) and not isinstance(target, ast.Name):
            later = frozenset(name for line, name in imports if line > target.lineno)
            found.append(_Assignment(tuple(dotted.split(".")), bool(bracket), later))
    return found


def _assigned(text: str, modules: dict[str, ModuleType]) -> Iterator[Change]:
    main = vars(sys.modules["__main__"])
    for (first, *names), in_place, imported_later in _assignments(text):
        root = main.get(first, modules.get(first))
        while names[1:] and isinstance(root, ModuleType):
            if not isinstance(inner := getattr(root, names[0], None), ModuleType):
                break
            root, names = inner, names[1:]
        is_early = not imported_later.isdisjoint(modules)
        if isinstance(root, ModuleType):
            if modules.get(root.__name__) is root and names:
                yield Change(root.__name__, tuple(names), in_place, is_early)
        elif type(root) not in _SCALARS:  # As after `from model import config`.
            for module, name in _holders(root, modules):
                yield Change(module, (name, *names), in_place, is_early)


def _holders(thing: object, modules: dict[str, ModuleType]) -> Iterator[tuple[str, str]]:
    for module_name, module in modules.items():
        for name, value in vars(module).items():
            if value is thing:
                yield module_name, name
