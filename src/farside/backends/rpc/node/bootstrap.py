"""The first code to run on another machine, sent as one line. It imports nothing of farside's.

It says whether the runtime bundle is there, takes it if not, and becomes the RPC server.
"""

from __future__ import annotations

import os
import sys


def arrive(home: str, key: str, mark: str) -> None:
    os.umask(0o077)
    home = os.path.realpath(os.path.expandvars(os.path.expanduser(home)))
    runtime_bundle = f"{home}/kits/{key}"
    lacking = not os.path.isdir(runtime_bundle)
    # A shell's start-up files may have printed anything before this.
    os.write(1, f"\n{mark} {'lacking' if lacking else 'ready'}\n".encode())
    if lacking:
        import compileall
        import io
        import shutil
        import zipfile

        data, draft = (
            sys.stdin.buffer.read(int(sys.stdin.buffer.readline())),
            f"{runtime_bundle}.{mark}",
        )
        os.makedirs(f"{home}/kits", exist_ok=True)
        try:
            zipfile.ZipFile(io.BytesIO(data)).extractall(draft)
            compileall.compile_dir(f"{draft}/farside", ddir=f"{runtime_bundle}/farside", quiet=2)
            os.rename(draft, runtime_bundle)
        except OSError:
            shutil.rmtree(draft, ignore_errors=True)
            if not os.path.isdir(runtime_bundle):  # Else another connection was first.
                raise
    sys.path.insert(0, runtime_bundle)
    __import__("farside.backends.rpc.node.server", fromlist=["serve"]).serve(home)
