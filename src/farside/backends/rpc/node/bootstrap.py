"""The first code to run on another machine, sent as one line. It imports nothing of farside's.

It says whether the runtime bundle is there, takes it if not, and becomes the RPC server.
"""

from __future__ import annotations

import os
import sys


def arrive(home: str, key: str, mark: str) -> None:
    """Serve a home from the runtime bundle with this key. `mark` is this connection's own."""
    os.umask(0o077)
    home = os.path.realpath(os.path.expandvars(os.path.expanduser(home)))
    runtime_bundle = f"{home}/kits/{key}"
    is_there = os.path.isdir(runtime_bundle)
    greeting = "ready" if is_there else "lacking"
    # A shell's start-up files may have printed anything before this.
    os.write(1, f"\n{mark} {greeting}\n".encode())
    if not is_there:
        _receive_bundle(runtime_bundle, draft=f"{runtime_bundle}.{mark}")
    sys.path.insert(0, runtime_bundle)
    server = __import__("farside.backends.rpc.node.server", fromlist=["serve"])
    server.serve(home)


def _receive_bundle(runtime_bundle: str, draft: str) -> None:
    """Unpack the zip that follows on stdin, after a line with its size. It appears whole."""
    import io
    import shutil
    import zipfile

    size = int(sys.stdin.buffer.readline())
    data = sys.stdin.buffer.read(size)
    os.makedirs(os.path.dirname(runtime_bundle), exist_ok=True)
    try:
        zipfile.ZipFile(io.BytesIO(data)).extractall(draft)
        os.rename(draft, runtime_bundle)
    except OSError:
        shutil.rmtree(draft, ignore_errors=True)
        if not os.path.isdir(runtime_bundle):  # Else another connection was first.
            raise
