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
# The standard library's compiled modules whose teardown only frees memory, apart from objects with
# a `__del__`. Those for databases, terminals, windows and subinterpreters do more.
_NEED_NO_TEARDOWN = """
    math cmath _random _statistics _decimal _bisect _heapq array itertools _operator _functools
    _collections _queue _contextvars _datetime _zoneinfo _uuid
    _csv _json _pickle _struct binascii pyexpat _elementtree zlib _bz2 _lzma _zstd
    _hashlib _hmac _md5 _sha1 _sha2 _sha256 _sha512 _sha3 _blake2
    unicodedata _locale _string _multibytecodec _codecs_cn _codecs_jp _codecs_kr _codecs_tw
    _ast _opcode _symtable _tokenize _typing _types _sysconfig _suggestions
    errno fcntl grp pwd resource termios mmap select _socket _ssl _asyncio
    _posixsubprocess _multiprocessing _posixshmem faulthandler
    """.split()  # noqa: SIM905


def _may_need_teardown(name: str) -> bool:
    """Whether a loaded module is compiled, and not known to do without Python's shutdown."""
    if name in sys.builtin_module_names:  # Which those are depends on how Python was built.
        return name not in _NEED_NO_TEARDOWN
    file = str(getattr(sys.modules[name], "__dict__", {}).get("__file__"))
    if not file.endswith(".so"):
        return False
    is_standard = file.rpartition("/")[0].endswith("/lib-dynload")
    return not (is_standard and name in _NEED_NO_TEARDOWN)


def _has_finalizer(kind: type) -> bool:
    """Whether freeing an object of a type does more than free its memory."""
    sqlite = sys.modules.get("_sqlite3")  # Before Python 3.12, a connection has no `__del__`.
    is_connection = sqlite is not None and issubclass(kind, sqlite.Connection)
    return is_connection or hasattr(kind, "__del__")


def _nothing_is_left(inherited: Set[str]) -> bool:
    """Whether the job has no other thread, and no module or object of its own to finalize."""
    own_modules = [name for name in sys.modules if name not in inherited]
    has_other_threads = len(sys._current_frames()) > 1
    if has_other_threads or any(map(_may_need_teardown, own_modules)):
        return False
    gc.collect()
    # The inherited objects are frozen, so these are the job's own.
    own_objects = gc.get_objects()
    with_finalizers = set(filter(_has_finalizer, set(map(type, own_objects))))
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


def _unfreeze_main() -> None:
    """Show the collector the script's globals, so that what they hold is freed at the exit."""
    namespace = ctypes.py_object(vars(sys.modules["__main__"]))
    ctypes.pythonapi.PyObject_GC_UnTrack(namespace)
    ctypes.pythonapi.PyObject_GC_Track(namespace)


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
        _unfreeze_main()

    def __call__(self) -> None:
        """Hide the libraries from the shutdown if that is safe, and else show it all objects."""
        with contextlib.suppress(Exception):  # The long way deals with what the script has done.
            if self._libraries and _nothing_is_left(self._inherited):
                hidden = [sys.modules.pop(name, None) for name in self._libraries]
                ctypes.pythonapi.Py_IncRef(ctypes.py_object(hidden))  # So that it is never freed.
                return
        gc.unfreeze()
