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
import re
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import cloudpickle

import farside
from farside.model import stored
from farside.model.record import FORMAT
from farside.node.function import deferred, path_rewrite, reducers, unpickling
from farside.state.pickle_file import PickleFile

_DEFINITIONS = (
    type,
    types.FunctionType,
    reducers.Cached,
    functools.cached_property,
    functools.singledispatchmethod,
)
# The modules of the objects that `_reduce_special` looks at.
_SPECIAL_MODULES = ("pathlib", "pathlib._local", "loguru._logger", "optuna.trial._trial")
_FULL_REDUCTION = 6  # The length of a reduction with a state and a function that sets it.
# A whole pickle that only fetches an object from the memo: PROTO, any FRAME, a BINGET, and STOP.
_MEMO_REFERENCE = rb"(?s)\x80\x05(\x95.{8})?(h.|j.{4})\."

# Gives a reduction for an object of the client's, such as a `Job`, or else `NotImplemented`.
ReduceJob = Callable[[object], Any]


class ReachedEarly(Exception):
    """A value is held by one that was pickled ahead of it."""


def _find(module: str, qualname: str) -> Any:
    return functools.reduce(getattr, qualname.split("."), sys.modules[module])


def _unwrapped(module: str, qualname: str) -> Any:
    """The function beneath the decorator of the one that has this name."""
    __import__(module)
    return _find(module, qualname).__wrapped__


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
    """Have a module pickled by value if an import would not find it.

    That is so for one that was loaded from a path, or from a folder no longer on `sys.path`.
    """
    path = getattr(module, "__file__", None) or ""
    is_installed = path.startswith((sys.prefix, sys.base_prefix))
    if not path.endswith(".py") or is_installed:
        return
    package = module.__name__.partition(".")[0]
    if package in ("farside", "__main__") or _can_be_found(package):
        return
    with contextlib.suppress(ValueError):
        cloudpickle.register_pickle_by_value(module)


def _can_be_found(package: str) -> bool:
    """Whether an import would find a top-level package, were it not loaded already."""
    finders = (finder for finder in sys.meta_path if hasattr(finder, "find_spec"))
    return any(finder.find_spec(package, None) for finder in finders)


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles one value into `pickle_file`, and notes the code and the modules that it meets."""

    def __init__(
        self,
        *,
        is_result: bool = False,
        reduce_job: ReduceJob | None = None,
        limit: int | None = None,
    ) -> None:
        self._is_result = is_result
        self._reduce_job = reduce_job
        self.paths: dict[str, str] = {}  # Those in a result, by their text in the pickle.
        self.trials: list[Any] = []  # Optuna's.
        self.pickle_file = PickleFile(limit)
        super().__init__(self.pickle_file, protocol=5, buffer_callback=self.pickle_file.set_aside)
        self.code: list[types.CodeType] = []
        self.modules: set[str] = set()  # Those that loading it will import.
        self.from_main: dict[str, object] = {}  # The definitions of `__main__`, by name.

    def reducer_override(self, thing: Any) -> Any:
        if isinstance(thing, types.CodeType):
            self.code.append(thing)
            self.pickle_file.facts["code"] = True
            return marshal.loads, (marshal.dumps(thing),)  # cloudpickle drops the file's name.
        if isinstance(thing, types.ModuleType):
            return self._reduce_module(thing)
        if isinstance(thing, BaseException):
            return reducers.reduce_exception(thing)
        if type(thing) is getattr(sys.modules.get("torch"), "Tensor", None):
            self.modules.add("torch")
            return reducers.reduce_tensor(thing)
        if type(thing).__module__ in _SPECIAL_MODULES:
            return self._reduce_special(thing)
        if self._reduce_job and str(type(thing).__module__).startswith("farside.client."):
            reduced = self._reduce_job(thing)
            if reduced is not NotImplemented:
                return reduced
        if type(thing) is deferred.LazyImport:
            self.modules.add(deferred.target_of(thing))
            return deferred.reduce_lazy_import(thing)
        if type(thing).__module__ == "annotationlib":
            return deferred.reduce_forward_reference(thing)
        if thing is dataclasses.MISSING:
            return getattr, (dataclasses, "MISSING")
        if isinstance(thing, _DEFINITIONS) or hasattr(type(thing), "_by_value"):
            return self._reduce_definition(thing)
        if callable(thing):  # Compiled functions, which go by name.
            module = getattr(thing, "__module__", None)
            if isinstance(module, str):
                self.modules.add(module)
        return NotImplemented

    def _reduce_module(self, module: types.ModuleType) -> Any:
        _send_by_value_unless_importable(module)
        self.modules.add(module.__name__)
        if type(module) is not types.ModuleType:  # Such as `torch.backends.cudnn`.
            name = _name_of_module(module)
            if name:
                return importlib.import_module, (name,)
        return NotImplemented

    def _reduce_special(self, thing: Any) -> Any:
        """Reduce a path, or an object of a library that leans on the state of its process."""
        kind = type(thing).__name__
        if kind == "PosixPath" and self._is_result:
            text = path_rewrite.callers_path(str(thing))
            self.paths[text] = str(thing)
            return type(thing), (text,)
        if kind == "Logger" and thing._core is sys.modules["loguru"].logger._core:
            from farside.node.function.library_state import loguru_logger

            self.modules.add("loguru")
            return loguru_logger, (thing._options,)
        if kind == "Trial":
            self.trials.append(thing)
        return NotImplemented

    def _reduce_definition(self, thing: Any) -> Any:
        """Reduce a function, a class or a task: by its key, by its name or by value."""
        module = str(getattr(thing, "__module__", None))
        if module.startswith("farside.") and isinstance(thing, (type, types.FunctionType)):
            with contextlib.suppress(KeyError):  # It has no key.
                key = stored.key_for(thing)
                self.pickle_file.facts["format"] = FORMAT
                return farside._stored, (key,)

        named = found_by_name(thing)
        has_its_name = named is thing
        # Whether its name belongs to what a decorator made of it.
        is_decorated = not has_its_name and getattr(named, "__wrapped__", None) is thing
        module_goes_by_value = goes_by_value(module)

        if has_its_name or is_decorated:
            if module == "__main__":
                self._note_in_main(thing, is_decorated)
            if not module_goes_by_value:
                self.modules.add(module)
        if is_decorated and not module_goes_by_value:
            return _unwrapped, (module, thing.__qualname__)
        if module_goes_by_value or not has_its_name:
            if hasattr(type(thing), "_by_value"):
                return thing._by_value()
            reduced = reducers.reduce_decorated(thing)
            if reduced is not NotImplemented:
                return reduced
            if deferred.DEFERS_ANNOTATIONS and isinstance(thing, types.FunctionType):
                thing = deferred.with_readable_annotations(thing)
        return self._amend(thing, module, super().reducer_override(thing))

    def _note_in_main(self, thing: Any, is_decorated: bool) -> None:
        """Have a definition at the top of `__main__` take its name in the job's."""
        if "." not in thing.__qualname__:
            # In a tuple, it takes its name only if the job has no use for the decorated one.
            self.from_main.setdefault(thing.__qualname__, (thing,) if is_decorated else thing)

    def _amend(self, thing: Any, module: str, reduced: Any) -> Any:
        """Amend cloudpickle's reduction of a function or class of a module, if it has one."""
        if reduced is NotImplemented:
            return reduced
        if isinstance(thing, types.FunctionType):
            library = reducers.wrapping_library(thing)
            if library:
                self.modules.add(library)
                return reducers.with_globals_of(library, reduced)
        if isinstance(thing, type) and len(reduced) == _FULL_REDUCTION:
            if module == "__main__":
                self._note_annotations(thing)
            return reducers.reduce_class(thing, reduced)
        return reduced

    def _note_annotations(self, cls: type) -> None:
        """Send along the types and modules of `__main__` that a class's annotations name.

        Annotations that are text are looked up later, by `get_type_hints` and its like.
        """
        main = vars(sys.modules["__main__"])
        annotations = deferred.annotations_of(cls).values()
        text = " ".join(annotation for annotation in annotations if type(annotation) is str)
        for name in main.keys() & re.findall(r"\w+", text):
            thing = main[name]
            if isinstance(thing, (type, types.ModuleType)) or type(thing).__module__ == "typing":
                self.from_main.setdefault(name, thing)


def goes_by_value(name: str) -> bool:
    """Whether a module's definitions are pickled by value. One that must be is registered here."""
    if name == "__main__":
        return True
    module = sys.modules.get(name)
    if isinstance(module, types.ModuleType):
        _send_by_value_unless_importable(module)
    return name in cloudpickle.list_registry_pickle_by_value()


class _MainGlobals(dict):  # type: ignore[type-arg]
    """The globals of the script's functions, which load as the job's own `__main__`."""

    def __reduce__(self) -> tuple[Any, ...]:
        return unpickling.main_namespace, (dict(self),)


def dump(value: object) -> PickleFile:
    """Pickle an exception, or check that a value can be pickled."""
    return dump_result(value).pickle_file


def dump_result(value: object) -> Pickler:
    """Pickle a job's result, with its paths as the caller knows them."""
    pickler = Pickler(is_result=True)
    pickler.dump(value)
    return pickler


def dump_for_job(
    value: object,
    reduce_job: ReduceJob | None = None,
    *,
    limit: int | None = None,
    ahead: Sequence[object] = (),
) -> Pickler:
    """Pickle so that what `__main__` defined here is defined in the job's `__main__`.

    There, functions share their globals, and the standard pickle finds them by name, as
    `multiprocessing` and `torch.save` need.

    Several pickles follow each other: the parts of the value that go `ahead`, each in a segment of
    its own; the value; dictionaries of definitions, of which the last is empty; and the text of any
    code that has no file. `limit` is that of a `PickleFile`.
    """
    pickler = Pickler(reduce_job=reduce_job, limit=limit)
    main = vars(sys.modules["__main__"])
    kept = {name: main[name] for name in ("__name__", "__package__", "__file__") if name in main}
    pickler.globals_ref[id(main)] = _MainGlobals(kept)
    if ahead:
        _dump_in_segments(pickler, [*ahead, value])
        pickler.pickle_file.facts["ahead"] = len(ahead)
    else:
        pickler.dump(value)
    _dump_definitions(pickler)
    # A notebook's cells have no files, and tracebacks need their text.
    names = {code.co_filename for code in pickler.code} & linecache.cache.keys()
    pickler.dump({name: linecache.getlines(name) for name in names if not os.path.exists(name)})
    return pickler


def _dump_in_segments(pickler: Pickler, values: Sequence[object]) -> None:
    """Pickle each value in a segment. Raises `ReachedEarly` if one holds a later one."""
    for value in values:
        pickler.dump(value)
        first_chunk = pickler.pickle_file.segments[-1].pickle[0]
        if re.fullmatch(_MEMO_REFERENCE, first_chunk):
            raise ReachedEarly
        pickler.pickle_file.begin_segment()


def _dump_definitions(pickler: Pickler) -> None:
    """Pickle the definitions of `__main__` that were met, and then those that they lead to."""
    sent: dict[str, object] = {}
    while True:
        unsent = {name: thing for name, thing in pickler.from_main.items() if name not in sent}
        pickler.dump(unsent)
        if not unsent:
            break
        sent.update(unsent)
    pickler.pickle_file.facts["main"] = bool(sent)
