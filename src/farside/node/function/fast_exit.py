"""Ends a warm job's interpreter.

Taking apart the libraries that a fork inherited copies every page of them, and costs far more
than a short job does. So this does each step of Python's shutdown that the job could notice, and
skips the rest only if nothing is left that the rest would affect.
"""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import gc
import io
import sys
import threading
from collections.abc import Set
from typing import NoReturn

_c_exit = ctypes.PyDLL(None).exit  # Unlike os._exit, it runs C's own exit handlers and flushes.
# A closed file of these types has nothing left to finalize.
_FILE_TYPES = io.FileIO, io.BufferedReader, io.BufferedWriter, io.BufferedRandom, io.TextIOWrapper


def _is_native(name: str) -> bool:
    """Whether a loaded module is a compiled extension."""
    attributes = getattr(sys.modules[name], "__dict__", {})
    return str(attributes.get("__file__")).endswith(".so")


def _nothing_is_left(inherited: Set[str]) -> bool:
    """Whether the job has no other thread, compiled module of its own or object to finalize."""
    own_modules = [name for name in sys.modules if name not in inherited]
    has_other_threads = len(sys._current_frames()) > 1
    if has_other_threads or any(map(_is_native, own_modules)):
        return False
    gc.collect()
    # The inherited objects are frozen, so these are the job's own.
    own_objects = gc.get_objects()
    with_finalizers = {kind for kind in set(map(type, own_objects)) if hasattr(kind, "__del__")}
    if not with_finalizers.issubset(_FILE_TYPES):
        return False
    return all(each.closed for each in own_objects if type(each) in with_finalizers)


def exit_process(status: int, inherited: Set[str], *, thorough: bool) -> NoReturn:
    """End the process, by the short way if that is safe. With `thorough`, never by that way.

    `inherited` names the modules that were loaded, and frozen, before the job began.
    """
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    try:
        if not thorough and _nothing_is_left(inherited):
            for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
                stream.flush()  # type: ignore[union-attr]
            _c_exit(status)
    except Exception:
        pass  # The long way deals with whatever the job did to its streams or modules.
    gc.unfreeze()
    sys.exit(status)


class ScriptExit:
    """The last exit handler of a warm script, whose shutdown is otherwise Python's own."""

    def __init__(self) -> None:
        self._libraries: Set[str] = set()
        self._inherited: Set[str] = set()

    def begin(self, libraries: Set[str], *, thorough: bool) -> None:
        """Note that the script begins. Unless `thorough`, `libraries` need not be taken apart."""
        if not thorough:
            self._libraries = libraries
        self._inherited = set(sys.modules)
        gc.freeze()

    def __call__(self) -> None:
        """Hide the libraries from the shutdown if that is safe, and else show it all objects."""
        with contextlib.suppress(Exception):  # The long way deals with what the script has done.
            if self._libraries and _nothing_is_left(self._inherited):
                hidden = [sys.modules.pop(name, None) for name in self._libraries]
                ctypes.pythonapi.Py_IncRef(ctypes.py_object(hidden))  # So that it is never freed.
                return
        gc.unfreeze()
