"""Keeps all that is needed to find the cause of a violation."""

import contextlib
import os
import shutil
import subprocess
from pathlib import Path

LOG_TAIL = 2**20  # Bytes.
_BULKY = ("environments", "kits", "tools", "caches", "ballast")


def keep(destination, story, runs, folders):
    """Write a round's story and the witness's runs, and copy some folders and the daemons' logs."""
    shutil.rmtree(destination, ignore_errors=True)
    destination.mkdir(parents=True)
    (destination / "story.txt").write_text(story)
    (destination / "witness.txt").write_text("".join(f"{run}\n" for run in runs))
    (destination / "processes.txt").write_text(subprocess.getoutput("ps axfww"))
    for name, folder in folders.items():
        with contextlib.suppress(OSError):  # Sockets cannot be copied, and files may go meanwhile.
            ignore = shutil.ignore_patterns(*_BULKY)
            shutil.copytree(folder, destination / name, symlinks=True, ignore=ignore)
    (destination / "testbed").mkdir()
    for log in Path(os.environ["TESTBED_DIR"], "logs").glob("*.log"):
        with open(log, "rb") as file:
            file.seek(max(0, log.stat().st_size - LOG_TAIL))
            (destination / "testbed" / log.name).write_bytes(file.read())
