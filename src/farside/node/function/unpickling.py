"""Loads what `pickling` wrote, and what earlier releases did."""

from __future__ import annotations

import functools
import importlib
import os
import pickle
import types
from collections.abc import Callable
from typing import Any, BinaryIO

import farside
from farside.model import stored
from farside.model.errors import Error
from farside.node.function import path_rewrite, reducers
from farside.state.pickle_file import ReturnedPath, paths_in, read_buffers, read_header

# Is given the paths in a result that have files, and says where each is here. Both go by its text.
Locate = Callable[[dict[str, ReturnedPath]], dict[str, str]]


class UnloadableValue(Error):
    """The value of a job among the arguments cannot be loaded. The message names that job."""


def main_namespace(attributes: dict[str, Any]) -> dict[str, Any]:
    """Stands for the job's `__main__` in a pickle; `load` supplies the real one."""
    return attributes


class _Unpickler(pickle.Unpickler):
    """Loads a pickle file.

    `load` describes `locate` and `script`, and `load_in_job` describes `main`.
    """

    def __init__(
        self,
        file: BinaryIO,
        main: dict[str, Any] | None = None,
        *,
        locate: Locate | None = None,
        script: dict[str, Any] | None = None,
        in_job: bool = False,
    ) -> None:
        header = read_header(file)
        if "segments" in header:
            from farside.state.segmented_file import read_segments

            file, buffers = read_segments(file, header)
        else:
            buffers = read_buffers(file, header["buffers"], total=sum(header["buffers"]))
        super().__init__(file, buffers=buffers)
        self._pickles_ahead: int = header.get("ahead", 0)
        self._main = main
        self._script = script
        self._relocates = in_job and path_rewrite.is_moved()
        self._located = locate(paths_in(header)) if locate and "paths" in header else {}

    def load_value(self) -> Any:
        """Load the file's value. It finds in the memo the parts that went ahead of it."""
        for _ in range(self._pickles_ahead):
            self.load()
        return self.load()

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("farside", "_stored"):
            return functools.partial(_resolve, self._main, self._script)
        if f"{module}:{name}" in stored.NAMES_IN_FORMAT_1:
            return _resolve(self._main, self._script, f"{module}:{name}")
        if name == "subimport" and module.startswith("cloudpickle"):
            return _import
        is_path = name == "PosixPath" and module.startswith("pathlib")
        if is_path and (self._located or self._relocates):
            return functools.partial(_path, self._located, self._relocates)
        return super().find_class(module, name)


def _path(located: dict[str, str], relocates: bool, *parts: str) -> os.PathLike[str]:
    """Stands in for `PosixPath` where a pickle's paths may have moved."""
    from pathlib import Path

    if len(parts) == 1 and parts[0] in located:
        return Path(located[parts[0]])
    return path_rewrite.relocated_path(*parts) if relocates else Path(*parts)


def _import(name: str) -> types.ModuleType:
    """Import a module that a pickle names, passing over one that farside no longer has.

    For a function that uses `farside` and the word `model`, cloudpickle names `farside.model`.
    """
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as missing:
        if name.startswith("farside.") and str(missing.name).startswith("farside."):
            return farside
        raise


def _resolve(main: dict[str, Any] | None, script: dict[str, Any] | None, key: str) -> Any:
    """What a key stands for. It is no method, or an unpickler and its memo would form a cycle."""
    found = stored.resolve(key)
    if key == "pickle.value":
        return functools.partial(found, main=main)
    if key == "pickle.class" and script is not None:
        return functools.partial(reducers.class_of_script, script)
    if found is not main_namespace or main is None:
        return found

    def namespace(attributes: dict[str, Any]) -> dict[str, Any]:
        main.update(attributes)
        return main

    return namespace


def load(
    file: BinaryIO,
    locate: Locate | None = None,
    *,
    script: dict[str, Any] | None = None,
    in_job: bool = False,
) -> Any:
    """Load the value of a file, such as a result.

    `locate` finds the files of its paths. A class of `__main__` is that of the same name in the
    namespace `script`. With `in_job`, other paths lead where those among a job's arguments do.
    """
    return _Unpickler(file, locate=locate, script=script, in_job=in_job).load_value()


def load_in_job(file: BinaryIO, main: dict[str, Any]) -> Any:
    """Load what `pickling.dump_for_job` made, with `main` as the namespace of `__main__`."""
    unpickler = _Unpickler(file, main, in_job=True)
    value = unpickler.load_value()
    while definitions := unpickler.load():
        for name, thing in definitions.items():
            _define(main, name, thing)
    for filename, lines in unpickler.load().items():
        path_rewrite.cache_source(filename, lines)
    if path_rewrite.is_moved():
        path_rewrite.relocate_globals(main)
    return value


def _define(main: dict[str, Any], name: str, thing: Any) -> None:
    """Give a definition its name in `__main__`, unless its decorated form has that."""
    if type(thing) is tuple:  # See `pickling.Pickler._note_in_main`.
        main.setdefault(name, thing[0])
    elif getattr(main.get(name), "__wrapped__", None) is not thing:
        main[name] = thing
