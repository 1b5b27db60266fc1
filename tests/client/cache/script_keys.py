"""Runs a script as a new process would, but in this one, and gives the keys of its work."""

import contextlib
import importlib
import linecache
import os
import sys
import types

from farside.client.cache.key import work_keys
from farside.client.script import own_modules
from farside.client.settled_options import SettledOptions
from farside.client.target_choice import checked_options
from farside.client.targets import current_home, find_targets
from farside.model.spec import merge_options


def keys_of(task, batch):
    (target,) = find_targets(task._options.get("on"))
    options = checked_options(merge_options(target.defaults, task._options))
    return work_keys(SettledOptions(current_home(), target, options), task._work, batch)


def key_of(task, /, *args, **kwargs):
    """The key of one call of a task."""
    (key,) = keys_of(task, [[(args, kwargs)]])
    return key


def differing(first, second):
    """The names of the parts in which two keys differ."""
    names = first.parts.keys() | second.parts.keys()
    return {name for name in names if first.parts.get(name) != second.parts.get(name)}


@contextlib.contextmanager
def script(path="main.py", argv=()):
    """Run a file as `__main__`, and yield that module. Its own imports are then forgotten."""
    path = os.path.abspath(path)
    test_folder = os.path.dirname(os.getcwd())
    main = types.ModuleType("__main__")
    main.__file__ = path
    before = sys.modules["__main__"], sys.path, sys.argv, sys.dont_write_bytecode
    sys.modules["__main__"] = main
    libraries = [entry for entry in sys.path if entry.startswith((sys.prefix, sys.base_prefix))]
    sys.path = [os.path.dirname(path), *libraries]
    sys.argv = [path, *argv]
    sys.dont_write_bytecode = True
    importlib.invalidate_caches()
    linecache.checkcache()
    own_modules._own_names.cache_clear()  # It goes by the number of modules, which never falls.
    try:
        with open(path) as file:
            exec(compile(file.read(), path, "exec"), vars(main))
        yield main
    finally:
        sys.modules["__main__"], sys.path, sys.argv, sys.dont_write_bytecode = before
        for name, module in list(sys.modules.items()):
            if type(module) is types.ModuleType and test_folder in repr(module.__spec__):
                del sys.modules[name]
