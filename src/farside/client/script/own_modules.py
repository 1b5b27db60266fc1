"""The user's own modules that are loaded here, and what their text says of their globals."""

from __future__ import annotations

import ast
import contextlib
import functools
import os
import sys
from collections import Counter
from collections.abc import Iterator
from types import ModuleType
from typing import NamedTuple

import farside
from farside.pack.import_graph import is_library_folder
from farside.state.stat_cache import Memo

_FARSIDE_FOLDER = f"{os.path.dirname(farside.__file__)}/"
FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)


class Globals(NamedTuple):
    """What a module's file says of its global names."""

    defined: set[str]  # Those that it makes, and does not import.
    imported: set[str]
    constants: dict[str, object]  # Those that it gives one literal value, and never another.
    setters: dict[str, set[str]]  # By function, those that it changes by its arguments.


def own_modules() -> dict[str, ModuleType]:
    """The user's own modules that are loaded, by name. The script itself is not one."""
    names = _own_names(len(sys.modules))
    return {name: sys.modules[name] for name in names if name in sys.modules}


def is_own_file(path: str) -> bool:
    """Whether a file is Python code of the user's, and not of a library."""
    if not path.endswith(".py") or "-packages/" in path or path.startswith(_FARSIDE_FOLDER):
        return False
    return not is_library_folder(os.path.dirname(path))


@functools.lru_cache(maxsize=1)
def _own_names(count: int) -> list[str]:
    """The names of the user's own modules.

    `count` is how many modules are loaded, so that each import outdates the answer.
    """
    return [
        name
        for name, module in list(sys.modules.items())
        if type(module) is ModuleType
        and module is not sys.modules["__main__"]
        and is_own_file(vars(module).get("__file__") or "")
    ]


def own_nodes(scope: ast.AST) -> Iterator[ast.AST]:
    """The nodes that run in a scope. Those in the bodies of its functions do not."""
    for child in ast.iter_child_nodes(scope):
        yield child
        if not isinstance(child, FUNCTIONS):
            yield from own_nodes(child)


def targets_of(node: ast.AST) -> list[ast.expr]:
    """What a statement assigns to."""
    if isinstance(node, ast.Assign):
        return [each for target in node.targets for each in getattr(target, "elts", [target])]
    return [node.target] if isinstance(node, (ast.AugAssign, ast.AnnAssign)) else []


def _names_in(node: ast.AST) -> set[str]:
    return {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}


def _declared_global(function: ast.AST) -> set[str]:
    statements = (node for node in ast.walk(function) if isinstance(node, ast.Global))
    return {name for statement in statements for name in statement.names}


def _set_by_arguments(function: ast.FunctionDef) -> set[str]:
    """The globals that a function changes by its arguments, as `set_seed(seed)` does.

    One that it fills by itself, as `get_device()` does, is the module's own affair.
    """
    from_arguments = {node.arg for node in ast.walk(function.args) if isinstance(node, ast.arg)}
    declared = _declared_global(function)
    changed = set()
    for node in own_nodes(function):
        source = getattr(node, "iter", None) or getattr(node, "value", None)
        if not isinstance(source, ast.AST) or from_arguments.isdisjoint(_names_in(source)):
            continue
        targets = [node.target] if isinstance(node, ast.For) else targets_of(node)
        called = source.func if isinstance(source, ast.Call) else None
        if isinstance(called, ast.Attribute) and called.attr == "update":
            changed.add(_root(called))
        for target in targets:
            if isinstance(target, (ast.Attribute, ast.Subscript)):
                changed.add(_root(target))
            else:
                changed |= _names_in(target) & declared
                from_arguments |= _names_in(target) - declared
    return changed - from_arguments


def _root(node: ast.AST) -> str:
    """The `a` of `a.b[0].c`. Empty if it begins with no name."""
    while isinstance(node, (ast.Attribute, ast.Subscript)):
        node = node.value
    return node.id if isinstance(node, ast.Name) else ""


def _is_main_guard(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.If) and "__name__" in _names_in(statement.test)


def _constants(tree: ast.Module, assignments: Counter[str]) -> dict[str, object]:
    """The public globals that a file gives a literal value at its top level, and no other."""
    reassigned = _declared_global(tree)
    constants = {}
    for statement in tree.body:
        if not (isinstance(statement, (ast.Assign, ast.AnnAssign)) and statement.value):
            continue
        target = targets_of(statement)[0]
        if not isinstance(target, ast.Name) or target.id.startswith("_"):
            continue
        if assignments[target.id] == 1 and target.id not in reassigned:
            with contextlib.suppress(ValueError, TypeError):
                constants[target.id] = ast.literal_eval(statement.value)
    return constants


def _read(path: str) -> tuple[Globals, list[str]]:
    """What a file says of its globals, and the files that this depends on."""
    try:
        with open(path, "rb") as file:
            tree = ast.parse(file.read())
    except (OSError, SyntaxError, ValueError):
        tree = ast.parse("")
    tree.body = [statement for statement in tree.body if not _is_main_guard(statement)]
    nodes = list(own_nodes(tree))
    names = (node for node in nodes if isinstance(node, ast.Name))
    assignments = Counter(name.id for name in names if isinstance(name.ctx, ast.Store))
    classes = {node.name for node in nodes if isinstance(node, ast.ClassDef)}
    imported = {node.asname or node.name for node in nodes if isinstance(node, ast.alias)}
    functions = (node for node in tree.body if isinstance(node, ast.FunctionDef))
    found = Globals(
        defined={*assignments, *classes},
        imported=imported,
        constants=_constants(tree, assignments),
        setters={function.name: _set_by_arguments(function) for function in functions},
    )
    return found, [path]


_globals = Memo(_read)


def globals_of(module: ModuleType) -> Globals:
    return _globals(str(module.__file__))
