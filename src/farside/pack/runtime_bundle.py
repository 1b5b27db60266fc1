"""The runtime bundle: this farside and what it needs in a job, for a Python that has neither."""

from __future__ import annotations

import os
import sys
from functools import cache
from importlib.util import find_spec

from farside.state.build_once import key_of, once
from farside.state.files import stamp
from farside.state.home import Home

# The last two let a job run jobs of its own.
_PACKAGES = ("farside", "cloudpickle", "pathspec", "platformdirs")


@cache
def runtime_bundle_files() -> dict[str, str]:
    """The paths here of the bundle's files, by their names in it."""
    files = {}
    for package in _PACKAGES:
        top = os.path.dirname(str(getattr(find_spec(package), "origin", "")))
        for folder, subfolders, names in os.walk(top):
            subfolders[:] = [name for name in subfolders if name != "__pycache__"]
            folder_in_bundle = package + folder.removeprefix(top)
            for name in names:
                if name.endswith(".py"):
                    files[f"{folder_in_bundle}/{name}"] = f"{folder}/{name}"
    return files


@cache
def runtime_bundle_key() -> str:
    """A name for the bundle, which changes with any of its files and with Python's version."""
    stamps = {name: stamp(path) for name, path in runtime_bundle_files().items()}
    return key_of(sys.implementation.cache_tag, stamps)


def write_runtime_bundle(folder: str) -> None:
    """Copy the bundle's files into a folder."""
    import shutil

    for name, path in runtime_bundle_files().items():
        os.makedirs(os.path.dirname(f"{folder}/{name}"), exist_ok=True)
        shutil.copyfile(path, f"{folder}/{name}")


def runtime_bundle(home: Home) -> str:
    """The folder of the bundle in a state folder, made now unless it is there."""
    return once(f"{home.path}/kits/{runtime_bundle_key()}", write_runtime_bundle)
