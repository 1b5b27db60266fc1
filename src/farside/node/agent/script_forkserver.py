"""A forkserver for scripts. `node/boot/forkserver_hook.py` starts it, and runs what it returns.

It has imported one script's leading libraries. A job that finds any doubt executes its command.
"""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import gc
import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from farside.node.agent.forkserver import serve
from farside.node.agent.forkserver_key import GIVEN_PYTHONPATH
from farside.node.agent.libraries import Libraries
from farside.node.boot import debug_hooks, sitecustomize
from farside.node.function.fast_exit import ScriptExit
from farside.node.function.fork_safety import renew
from farside.node.runner import child
from farside.node.runner.launch import Launch
from farside.node.script.start import (
    FirstState,
    MustStartCold,
    WarmScript,
    python_path,
    stack_limit,
)
from farside.state.files import append
from farside.state.home import Home

_STREAMS = (1, 2)
_OUTPUT_QUOTED = 200  # Bytes.


@contextlib.contextmanager
def _output_into(output: bytearray) -> Iterator[None]:
    """Keep the beginning of what this process prints meanwhile, and show none of it."""
    read_end, write_end = os.pipe()
    os.set_blocking(read_end, False)
    os.set_blocking(write_end, False)
    originals = [os.dup(stream) for stream in _STREAMS]
    for stream in _STREAMS:
        os.dup2(write_end, stream)
    try:
        yield
    finally:
        for stream, original in zip(_STREAMS, originals):
            os.dup2(original, stream)
        with contextlib.suppress(BlockingIOError):
            output += os.read(read_end, _OUTPUT_QUOTED)
        for descriptor in (read_end, write_end, *originals):
            os.close(descriptor)


class _ScriptLibraries(Libraries):
    """Also notes what a job must know of the imports: what they looked for, and what went wrong."""

    def __init__(self, python_path: Sequence[str]) -> None:
        super().__init__()
        self._python_path = python_path
        self.names: list[str] = []
        self.modules: set[str] = set()  # All that they have brought in.
        self.sought: set[str] = set()  # Top-level modules, whether or not they were found.
        self.problem = ""  # Why each job must make the imports itself, if it must.

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        """As a finder on `sys.meta_path`, note a module's name and leave it to the others."""
        self.sought.add(name.partition(".")[0])

    def load(self, path: list[str], modules: list[str]) -> None:
        super().load([], modules)  # It has had `path` from its start, in PYTHONPATH.

    def _folders_to_watch(self) -> list[str]:
        installed = [folder for folder in sys.path if folder.endswith("-packages")]
        return [*self._python_path, *installed]

    def _import(self, modules: list[str]) -> None:
        self.names = modules
        before = set(sys.modules)
        output = bytearray()
        sys.meta_path.insert(0, self)
        try:
            with _output_into(output):
                for name in modules:
                    # Python shows some warnings only if they are about a line of `__main__`.
                    exec(f"import {name}", {"__name__": "__main__"})
        except (Exception, SystemExit) as error:
            self.problem = f"its libraries raised {error!r}"
        finally:
            sys.meta_path.remove(self)
        self.modules = set(sys.modules) - before
        if output:
            self.problem = f"its libraries printed {bytes(output)!r}"
        if threading.active_count() > 1:
            self.problem = "its libraries left threads running"


def _first_state() -> FirstState:
    """Put back the PYTHONPATH that this process was given, and note how it then is.

    In an allocation or a pod, a job's variables are made from those of its forkserver.
    """
    own_path = python_path(os.environ.pop("PYTHONPATH"))
    if GIVEN_PYTHONPATH in os.environ:
        os.environ["PYTHONPATH"] = os.environ.pop(GIVEN_PYTHONPATH)
    return FirstState(dict(os.environ), own_path, list(sys.path), stack_limit())


def _forget_farside() -> None:
    """Take farside out of `sys.modules`. A script that imports it gets the one on its own path."""
    for name in list(sys.modules):
        if name.partition(".")[0] == "farside":
            del sys.modules[name]


def _without_frames(function: Callable[[], object]) -> Callable[..., object]:
    """A callable that drops two arguments and calls `function`, and that is not written in Python.

    A C function does not see the arguments after those that it takes.
    """
    prototype = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.py_object] * 4)
    call_object = prototype(("PyObject_CallObject", ctypes.pythonapi))
    return partial(call_object, function, ())


def _prepare_job(
    launch: Launch, libraries: _ScriptLibraries, first: FirstState
) -> Callable[[], object]:
    """Make this fork what a Python started for the job would be, or raise `MustStartCold`."""
    if libraries.problem:
        raise MustStartCold(libraries.problem)
    loaded = {name.partition(".")[0] for name in sys.modules} - {"farside", "__main__"}
    run = WarmScript(launch, first).prepare(libraries.names, sought=libraries.sought | loaded)
    libraries.set_variables()
    sitecustomize.log_writes()
    sitecustomize.check_gpu()
    debug_hooks.install()
    renew()
    _forget_farside()
    return run


def main() -> Callable[..., object]:
    """Be a forkserver, and in its forks a runner. Returns in a job, with what runs its script.

    The last argument is the home.
    """
    gc.disable()
    home = Home(sys.argv[-1])
    first = _first_state()
    libraries = _ScriptLibraries(first.python_path)
    script_exit = ScriptExit()
    is_last_handler = not atexit._ncallbacks()  # A `.pth` file may have registered one.
    atexit.register(script_exit)

    isolation, _ = serve(home, libraries)
    launch = isolation.launch
    try:
        run = _prepare_job(launch, libraries, first)
    except Exception as reason:  # Not only `MustStartCold`: a new Python may well do better.
        with contextlib.suppress(OSError):
            append(home.log, os.fsencode(f"Job {launch.record.id} starts cold: {reason}.\n"))
        child.execute(isolation)
    script_exit.begin(libraries.modules, thorough=bool(launch.gpus) or not is_last_handler)
    return _without_frames(run)
