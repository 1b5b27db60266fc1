"""uv, for this machine and for others."""

from __future__ import annotations

import os
import platform
import re
import subprocess
import sys
from functools import cache
from importlib.util import find_spec

from farside.model.environment import IndexOptions
from farside.model.errors import TargetError
from farside.node.staging.indexes import Indexes
from farside.state.build_once import once
from farside.state.home import Home


def own_uv() -> str:
    """The path of the uv that was installed with farside."""
    from uv import find_uv_bin

    return os.path.realpath(find_uv_bin())


@cache
def usual_index() -> IndexOptions:
    """uv's own default, for a machine that must find uv itself before it can ask that."""
    if not find_spec("uv"):  # Within a job, which has only farside's runtime bundle.
        return []
    manual = subprocess.check_output([own_uv(), "help", "pip", "install", "--no-pager"], text=True)
    url = re.search(r"https://[\w.]+/simple\b", manual)
    return [("usual-index", url[0])] if url else []


def uv_for(system: str, home: Home, index: IndexOptions, ours: str | None = None) -> str:
    """The path of a uv that a system such as `x86_64-unknown-linux-gnu` can run.

    That is `ours` where possible, and else the static build of the same version.
    """
    ours = ours or own_uv()
    if sys.platform == "linux" and system == f"{platform.machine()}-unknown-linux-gnu":
        return ours
    machine = system.partition("-")[0]
    indexes = Indexes(index, gpu=False)
    if "linux" not in system:
        raise TargetError(
            f"Packages can be installed only on Linux, not {system}; install uv there."
        )
    version = subprocess.check_output([ours, "--version"], text=True).split()[1]

    def fetch(folder: str) -> None:
        words = ["pip", "install", "--no-config", "--only-binary=:all:", *indexes.flags()]
        words += [f"--python={sys.executable}", f"--python-platform={machine}-unknown-linux-musl"]
        words += [f"--target={folder}", f"uv=={version}"]
        variables = {**os.environ, **indexes.variables()}
        reply = subprocess.run([ours, *words], env=variables, capture_output=True, errors="replace")
        if reply.returncode:
            cause = " ".join(reply.stderr.split())
            raise TargetError(f"uv for {machine} Linux could not be fetched: {cause}")

    return once(f"{home.path}/tools/static-uv-{version}-{machine}", fetch) + "/bin/uv"
