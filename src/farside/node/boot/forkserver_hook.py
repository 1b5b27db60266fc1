"""Has a `python -m` be a forkserver for scripts, whose jobs then run with no frame below theirs.

For `-m`, Python's own `main` looks up `runpy._run_module_as_main` and calls that. The forkserver
serves within the look-up, which returns only in a job's process, with what runs the script. So the
script is called straight from `main`, which deals with its exception, status and exit as usual.
"""

from __future__ import annotations

import runpy
import sys
from importlib import import_module

_LOOKED_UP = "_run_module_as_main"


def install(root: str, module: str) -> None:
    """Have the look-up call `main` of a module of the farside that is in the folder `root`."""
    attributes = vars(runpy)
    original = attributes.pop(_LOOKED_UP)

    def look_up(name: str) -> object:
        if name != _LOOKED_UP:
            raise AttributeError(name)
        del attributes["__getattr__"]
        attributes[_LOOKED_UP] = original
        sys.path[0] = root  # In place of the working directory, which `-m` has put there.
        import_module("farside")
        del sys.path[0]
        return import_module(module).main()

    attributes["__getattr__"] = look_up
