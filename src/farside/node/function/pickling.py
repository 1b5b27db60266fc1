"""cloudpickle, mended where it would make a job differ from a plain run.

A pickle names farside's own functions and classes by their keys in `model/stored.py`.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import importlib
import linecache
import marshal
import os
import pickle
import re
import sys
import types
from collections.abc import Iterator
from typing import Any, BinaryIO

import cloudpickle

import farside
from farside.model import stored
from farside.model.record import FORMAT
from farside.node.function import path_rewrite, reducers
from farside.state.pickle_file import PickleFile, read_buffers

_DEFINITIONS = (
    type,
    types.FunctionType,
    reducers.Cached,
    functools.cached_property,
    functools.singledispatchmethod,
)
_SPECIAL_MODULES = ("pathlib", "pathlib._local", "loguru._logger", "optuna.trial._trial")


def _find(module: str, qualname: str) -> Any:
    return functools.reduce(getattr, qualname.split("."), sys.modules[module])


def _unwrapped(module: str, qualname: str) -> Any:
    __import__(module)
    return _find(module, qualname).__wrapped__


def _main_namespace(attributes: dict[str, Any]) -> dict[str, Any]:
    """Stands for the job's `__main__` in a pickle; `load` supplies the real one."""
    return attributes


def code_within(code: types.CodeType) -> Iterator[types.CodeType]:
    """Some code, and that of the functions and classes that it defines."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from code_within(constant)


def found_by_name(thing: Any) -> Any:
    """What has this thing's name in this thing's module, if anything."""
    try:
        return _find(thing.__module__, thing.__qualname__)
    except (AttributeError, KeyError):
        return None


def _name_of_module(module: types.ModuleType) -> str | None:
    """The name by which a module is imported, which need not be the one that it gives itself."""
    names = [module.__name__, *sys.modules]
    return next((name for name in names if sys.modules.get(name) is module), None)


@functools.lru_cache(maxsize=1024)
def _send_by_value_unless_importable(module: types.ModuleType) -> None:
    """A module that was loaded from a path, or from a folder no longer on `sys.path`."""
    path = getattr(module, "__file__", None) or ""
    if path.endswith(".py") and not path.startswith((sys.prefix, sys.base_prefix)):
        top = module.__name__.partition(".")[0]
        finders = (finder for finder in sys.meta_path if hasattr(finder, "find_spec"))
        if top not in ("farside", "__main__") and not any(
            finder.find_spec(top, None) for finder in finders
        ):
            with contextlib.suppress(ValueError):
                cloudpickle.register_pickle_by_value(module)


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles one value into `pickle_file`, and notes the code and the modules that it meets."""

    def __init__(self, *, is_result: bool = False) -> None:
        self._is_result = is_result and path_rewrite.is_moved()
        self.trials: list[Any] = []  # Optuna's.
        self.pickle_file = PickleFile()
        super().__init__(self.pickle_file, protocol=5, buffer_callback=self.pickle_file.set_aside)
        self.code: list[types.CodeType] = []
        self.modules: set[str] = set()  # Those that loading it will import.
        self.from_main: dict[str, object] = {}

    def reducer_override(self, thing: Any) -> Any:
        if isinstance(thing, types.CodeType):
            self.code.append(thing)
            self.pickle_file.facts["code"] = True
            return marshal.loads, (marshal.dumps(thing),)  # cloudpickle drops the file's name.
        if isinstance(thing, types.ModuleType):
            _send_by_value_unless_importable(thing)
            self.modules.add(thing.__name__)
            if type(thing) is not types.ModuleType and (name := _name_of_module(thing)):
                return importlib.import_module, (name,)  # Such as `torch.backends.cudnn`.
        elif isinstance(thing, BaseException):
            return reducers.reduce_exception(thing)
        elif type(thing) is getattr(sys.modules.get("torch"), "Tensor", None):
            self.modules.add("torch")
            return reducers.reduce_tensor(thing)
        elif type(thing).__module__ in _SPECIAL_MODULES:
            return self._reduce_special(thing)
        elif thing is dataclasses.MISSING:
            return getattr, (dataclasses, "MISSING")
        elif isinstance(thing, _DEFINITIONS) or hasattr(type(thing), "_by_value"):
            return self._reduce_definition(thing)
        elif callable(thing) and isinstance(module := getattr(thing, "__module__", None), str):
            self.modules.add(module)  # Compiled functions, which go by name.
        return NotImplemented

    def _reduce_special(self, thing: Any) -> Any:
        """Paths, and the objects of libraries that lean on the state of their process."""
        kind = type(thing).__name__
        if kind == "PosixPath" and self._is_result:
            return type(thing), (path_rewrite.callers_path(str(thing)),)
        if kind == "Logger" and thing._core is sys.modules["loguru"].logger._core:
            from farside.node.function.library_state import loguru_logger

            self.modules.add("loguru")
            return loguru_logger, (thing._options,)
        if kind == "Trial":
            self.trials.append(thing)
        return NotImplemented

    def _reduce_definition(self, thing: Any) -> Any:
        module = str(getattr(thing, "__module__", None))
        if module.startswith("farside.") and isinstance(thing, (type, types.FunctionType)):
            with contextlib.suppress(KeyError):
                key = stored.key_for(thing)
                self.pickle_file.facts["format"] = FORMAT
                return farside._stored, (key,)
        named = found_by_name(thing)
        if module != "__main__" and isinstance(home := sys.modules.get(module), types.ModuleType):
            _send_by_value_unless_importable(home)
        decorated = named is not thing and getattr(named, "__wrapped__", None) is thing
        by_value = module == "__main__" or module in cloudpickle.list_registry_pickle_by_value()
        if module == "__main__" and (named is thing or decorated) and "." not in thing.__qualname__:
            # In a tuple, it takes its name only if the job has no use for the decorated one.
            self.from_main.setdefault(thing.__qualname__, (thing,) if decorated else thing)
        if (decorated or named is thing) and not by_value:
            self.modules.add(module)
        if decorated and not by_value:
            return _unwrapped, (module, thing.__qualname__)
        if by_value or named is not thing:
            if hasattr(type(thing), "_by_value"):
                return thing._by_value()
            if (reduced := reducers.reduce_decorated(thing)) is not NotImplemented:
                return reduced
        reduced = super().reducer_override(thing)
        if isinstance(thing, types.FunctionType) and reduced is not NotImplemented:
            library = reducers.wrapping_library(thing)
            if library:
                self.modules.add(library)
                return reducers.with_globals_of(library, reduced)
        if isinstance(thing, type) and reduced is not NotImplemented and len(reduced) == 6:
            if module == "__main__":
                self._note_annotations(thing)
            return reducers.reduce_class(thing, reduced)
        return reduced

    def _note_annotations(self, cls: type) -> None:
        """Annotations that are text are looked up later, by `get_type_hints` and its like."""
        main = vars(sys.modules["__main__"])
        texts = (
            text for text in vars(cls).get("__annotations__", {}).values() if type(text) is str
        )
        for name in main.keys() & re.findall(r"\w+", " ".join(texts)):
            thing = main[name]
            if isinstance(thing, (type, types.ModuleType)) or type(thing).__module__ == "typing":
                self.from_main.setdefault(name, thing)


class _MainGlobals(dict):  # type: ignore[type-arg]
    def __reduce__(self) -> tuple[Any, ...]:
        return _main_namespace, (dict(self),)


def dump(value: object) -> PickleFile:
    """Pickle a job's result, or check that a value can be pickled."""
    pickler = Pickler(is_result=True)
    pickler.dump(value)
    return pickler.pickle_file


def dump_for_job(value: object) -> Pickler:
    """Pickle so that what `__main__` defined here is defined in the job's `__main__`.

    There, functions share their globals, and the standard pickle finds them by name, as
    `multiprocessing` and `torch.save` need.
    """
    pickler, main = Pickler(), vars(sys.modules["__main__"])
    kept = {name: main[name] for name in ("__name__", "__package__", "__file__") if name in main}
    pickler.globals_ref[id(main)] = _MainGlobals(kept)
    pickler.dump(value)
    sent: dict[str, object] = {}
    while more := {name: thing for name, thing in pickler.from_main.items() if name not in sent}:
        sent.update(more)
        pickler.dump(more)
    pickler.dump({})
    pickler.pickle_file.facts["main"] = bool(sent)
    # A notebook's cells have no files, and tracebacks need their text.
    names = {code.co_filename for code in pickler.code} & linecache.cache.keys()
    pickler.dump({name: linecache.getlines(name) for name in names if not os.path.exists(name)})
    return pickler


class _Unpickler(pickle.Unpickler):
    """With `main`, it loads what `dump_for_job` made, into that namespace of `__main__`."""

    def __init__(self, file: BinaryIO, main: dict[str, Any] | None = None) -> None:
        super().__init__(file, buffers=read_buffers(file))
        self._main = main

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("farside", "_stored"):
            return functools.partial(_resolve, self._main)
        if f"{module}:{name}" in stored.NAMES_IN_FORMAT_1:
            return _resolve(self._main, f"{module}:{name}")
        if name == "subimport" and module.startswith("cloudpickle"):
            return _import
        is_path = name == "PosixPath" and module.startswith("pathlib")
        if is_path and self._main is not None and path_rewrite.is_moved():
            return path_rewrite.relocated_path
        return super().find_class(module, name)


def _import(name: str) -> types.ModuleType:
    """Import a module that a pickle names, passing over one that farside no longer has.

    For a function that uses `farside` and the word `model`, cloudpickle names `farside.model`.
    """
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as missing:
        if not (name.startswith("farside.") and str(missing.name).startswith("farside.")):
            raise
        return farside


def _resolve(main: dict[str, Any] | None, key: str) -> Any:
    """What a key stands for. It is no method, or an unpickler and its memo would form a cycle."""
    found = stored.resolve(key)
    if found is not _main_namespace or main is None:
        return found

    def namespace(attributes: dict[str, Any]) -> dict[str, Any]:
        main.update(attributes)
        return main

    return namespace


def load(file: BinaryIO) -> Any:
    return _Unpickler(file).load()


def load_in_job(file: BinaryIO, main: dict[str, Any]) -> Any:
    """Load what `dump_for_job` made, with `main` as the namespace of `__main__`."""
    unpickler = _Unpickler(file, main)
    value = unpickler.load()
    while definitions := unpickler.load():
        for name, thing in definitions.items():
            if type(thing) is tuple:
                main.setdefault(name, thing[0])
            elif getattr(main.get(name), "__wrapped__", None) is not thing:
                main[name] = thing
    for name, lines in unpickler.load().items():
        linecache.cache[name] = (0, None, lines, name)
    if path_rewrite.is_moved():
        path_rewrite.relocate_globals(main)
    return value
