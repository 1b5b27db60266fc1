"""How to pickle things that cloudpickle refuses, or rebuilds as something else."""

from __future__ import annotations

import abc
import contextlib
import copyreg
import enum
import functools
import importlib
import sys
import weakref
from collections.abc import Callable
from typing import Any

Cached = type(functools.cache(print))

# By-value classes that are whole in this process, by cloudpickle's id for each. It finds them again
# when they come back, but only after building a copy, and then overwrites their attributes.
_classes: weakref.WeakValueDictionary[str, type] = weakref.WeakValueDictionary()


def _skeleton(id: str, make: Callable[..., type], args: tuple[Any, ...], bases: Any) -> type:
    if id in _classes:
        return _classes[id]
    # A by-value parent's hook has already run for this class, and what it did travels with them.
    parents = {parent for base in bases for parent in base.__mro__} & set(_classes.values())
    hooks = {p: vars(p)["__init_subclass__"] for p in parents if "__init_subclass__" in vars(p)}
    try:
        for parent in hooks:
            type.__delattr__(parent, "__init_subclass__")
        return make(*args)
    finally:
        for parent, hook in hooks.items():
            type.__setattr__(parent, "__init_subclass__", hook)


def _settle(cls: Any, how: tuple[str, Callable[[type, Any], object], Any, dict[str, Any]]) -> None:
    id, set_state, state, members = how
    if id in _classes:
        return
    set_state(cls, state)
    for name, (original, attributes) in members.items():
        member = cls._member_map_[original]
        vars(member).update(attributes)
        if name not in cls._member_map_:  # An alias.
            type.__setattr__(cls, name, member)
            cls._member_map_[name] = member
    _classes[id] = cls


def reduce_class(cls: Any, reduced: tuple[Any, ...]) -> tuple[Any, ...]:
    """Amend cloudpickle's recipe for a class that travels by value."""
    make, args, state, _, _, set_state = reduced
    id, members = args[-2], {}
    _classes[id] = cls
    if issubclass(cls, enum.Enum):
        for name, member in cls.__members__.items():
            own = {k: v for k, v in vars(member).items() if not (k[0] == k[-1] == "_")}
            members[name] = member.name, own
    else:  # For the hook of an imported parent, which may register the class by a name.
        plain = {k: v for k, v in state[0].items() if type(v) is str and not k.startswith("_")}
        # Without its slots, its instances would keep their state where the original has no place.
        # Named tuples and other metaclasses make their own.
        is_plain = type(cls) in (type, abc.ABCMeta) and not issubclass(cls, tuple)
        slots = {"__slots__": cls.__slots__} if is_plain and "__slots__" in vars(cls) else {}
        args = (*args[:3], {**args[3], **plain, **slots}, *args[4:])
    how = id, set_state, state, members
    return _skeleton, (id, make, args, cls.__bases__), how, None, None, _settle


def _exception(cls: type[BaseException], base: Any, args: Any) -> BaseException:
    """An exception as it was, without a call to a constructor that may take anything."""
    error: BaseException = base.__new__(cls, *args)
    base.__init__(error, *args)
    return error


def _restore(thing: object, state: dict[str, Any]) -> None:
    for name, value in state.items():
        object.__setattr__(thing, name, value)  # Frozen dataclasses refuse the usual way.


def reduce_exception(error: BaseException) -> Any:
    cls = type(error)
    builtin = (c for c in cls.__mro__ if c.__module__ == "builtins")
    base: Any = next(c for c in builtin if issubclass(c, BaseException))
    own_way = cls.__reduce__ is not base.__reduce__ or cls.__reduce_ex__ is not base.__reduce_ex__
    if cls is base or own_way or cls in copyreg.dispatch_table:
        return NotImplemented
    _, args, *rest = base.__reduce__(error)
    slots = copyreg._slotnames(cls)  # type: ignore[attr-defined]
    state = {
        **((rest and rest[0]) or {}),
        **{n: getattr(error, n) for n in slots if hasattr(error, n)},
    }
    return _exception, (cls, base, args), state, None, None, _restore


def _tensor(array: Any) -> Any:
    return __import__("torch").from_numpy(array)


def reduce_tensor(tensor: Any) -> Any:
    """A large tensor as a NumPy array, whose memory is sent as it is; PyTorch copies it twice."""
    if (
        tensor.layout == sys.modules["torch"].strided
        and tensor.nbytes >= 2**20
        and not vars(tensor)
    ):
        with contextlib.suppress(TypeError, RuntimeError):  # On a GPU, in autograd, or bfloat16.
            return _tensor, (tensor.numpy(),)
    return NotImplemented


def _cached(function: Callable[..., object], parameters: dict[str, Any]) -> object:
    return functools.lru_cache(**parameters)(function)


def _register(dispatcher: Any, registry: dict[type, Any]) -> None:
    for kind, function in registry.items():
        dispatcher.register(kind, function)


def _torch_compiler(thing: Any) -> Any:
    """The decorator that `torch.compile` made this function with, which has its options."""
    if getattr(thing, "__globals__", {}).get("__name__") != "torch._dynamo.eval_frame":
        return None
    cells = dict(zip(thing.__code__.co_freevars, thing.__closure__ or ()))
    is_compiled = "self" in cells and hasattr(thing, "_torchdynamo_orig_callable")
    return cells["self"].cell_contents if is_compiled else None


def _module_globals(name: str) -> dict[str, Any]:
    return vars(importlib.import_module(name))


class _GlobalsOf:
    def __init__(self, module: str) -> None:
        self._module = module

    def __reduce__(self) -> tuple[Any, ...]:
        return _module_globals, (self._module,)


def wrapping_library(function: Any) -> str | None:
    """The installed module whose decorator made this function, under the name of another."""
    name = function.__globals__.get("__name__")
    is_installed = "-packages/" in str(getattr(sys.modules.get(name), "__file__", ""))
    return name if is_installed and name not in (function.__module__, "__main__") else None


def with_globals_of(library: str, reduced: tuple[Any, ...]) -> tuple[Any, ...]:
    """Amend cloudpickle's recipe for a function, to use a library's globals and not copies."""
    make, (code, _, *arguments), (attributes, slots), *rest = reduced
    slots = {**slots, "__globals__": {}}
    return make, (code, _GlobalsOf(library), *arguments), (attributes, slots), *rest


def reduce_decorated(thing: Any) -> Any:
    """The decorators of `functools` and `torch.compile`, which hold locks and weak references."""
    if compiler := _torch_compiler(thing):
        return compiler, (thing._torchdynamo_orig_callable,)
    if isinstance(thing, Cached):
        return _cached, (thing.__wrapped__, dict(thing.cache_parameters()))
    if type(thing) is functools.cached_property:
        return type(thing), (thing.func,), {"attrname": thing.attrname}
    if type(thing) is functools.singledispatchmethod:
        return type(thing), (thing.func,), dict(thing.dispatcher.registry), None, None, _register
    if getattr(thing, "__globals__", None) is vars(functools) and hasattr(thing, "registry"):
        registry = dict(thing.registry)
        return functools.singledispatch, (thing.__wrapped__,), registry, None, None, _register
    return NotImplemented
