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
    """Paths here, by their names in the runtime bundle."""
    files = {}
    for package in _PACKAGES:
        top = os.path.dirname(str(getattr(find_spec(package), "origin", "")))
        for folder, _, names in os.walk(top):
            for name in (name for name in names if name.endswith(".py")):
                files[f"{package}{folder[len(top) :]}/{name}"] = f"{folder}/{name}"
    return files


@cache
def runtime_bundle_key() -> str:
    return key_of(
        sys.implementation.cache_tag, {n: stamp(p) for n, p in runtime_bundle_files().items()}
    )


def write_runtime_bundle(folder: str) -> None:
    import shutil

    for name, path in runtime_bundle_files().items():
        os.makedirs(os.path.dirname(f"{folder}/{name}"), exist_ok=True)
        shutil.copyfile(path, f"{folder}/{name}")


def runtime_bundle(home: Home) -> str:
    def make(folder: str) -> None:
        import compileall

        write_runtime_bundle(folder)
        compileall.compile_dir(folder, quiet=2)  # A job cannot, since it may not write here.

    return once(f"{home.path}/kits/{runtime_bundle_key()}", make)
