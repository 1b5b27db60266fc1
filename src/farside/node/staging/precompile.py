"""When to compile all that a job could import, in the place of only what it does import."""

from __future__ import annotations

import contextlib
import os
import sys

from farside.state.files import append
from farside.state.staging_spec import Staging

# A job imports a small part of its packages, but compiles that on one core. uv uses every core.
_CPUS_TO_BE_QUICKER = 6


def can_save_bytecode(staging: Staging) -> bool:
    """Whether a job can leave what it compiles to later jobs. This process has its variables."""
    if staging.engine:  # A container has the environment and the bundle read-only.
        return False
    return not os.environ.get("PYTHONDONTWRITEBYTECODE")


def should_precompile_packages(staging: Staging, cpus: float) -> bool:
    """Whether to compile a new environment, on a machine with so many CPUs."""
    if not can_save_bytecode(staging):
        return True
    if not staging.runs_here:  # A login node spares the allocations that.
        return True
    return cpus >= _CPUS_TO_BE_QUICKER


def precompile_bundle(runtime_bundle: str) -> None:
    """Compile a runtime bundle for this Python's version, unless that has been done."""
    mark = f"{runtime_bundle}/compiled-{sys.implementation.cache_tag}"
    if os.path.exists(mark):
        return
    import compileall

    compileall.compile_dir(runtime_bundle, quiet=2)
    with contextlib.suppress(OSError):  # A job runs without bytecode too.
        append(mark, b"")
