"""Deletes what farside keeps in /tmp, as systemd-tmpfiles would. It never cleans this machine's."""

import contextlib
import ctypes
import os
import shutil
import subprocess

from farside.state.home import CLAIMS_FOLDER, runtime_folder

_CLONE_NEWNS = 0x20000


def make_private(folder):
    """Put `folder` in the place of farside's folder in /tmp, for this process and its children."""
    if ctypes.CDLL(None, use_errno=True).unshare(_CLONE_NEWNS):
        raise OSError(ctypes.get_errno(), "The campaign cannot have mounts of its own")
    subprocess.run(["mount", "--make-rslave", "/"], check=True)
    folder.chmod(0o700)
    subprocess.run(["mount", "--bind", folder, runtime_folder()], check=True)


def clean(chance, private, claims):
    """Empty the folder that was given to `make_private`, and remove the test's folder of claims."""
    for path in private.iterdir():
        with contextlib.suppress(FileNotFoundError):
            if path.is_dir():
                shutil.rmtree(path, ignore_errors=True)
            else:
                os.unlink(path)
    shutil.rmtree(claims, ignore_errors=True)
    return True


def clean_on_server(chance, host, uid):
    """Remove a user's folder from the /tmp of one of the testbed's servers."""
    remove = ["docker", "exec", host, "rm", "-rf", f"/tmp/farside-{uid}", CLAIMS_FOLDER]
    return subprocess.run(remove, capture_output=True).returncode == 0
