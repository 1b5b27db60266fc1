"""Fills the disk of a state folder, and truncates its files."""

import contextlib
import errno
import os
import re
import subprocess
import time
from pathlib import Path
from typing import NamedTuple

from campaign.faults import LONGEST

# What farside keeps of its own, as a path from the state folder.
OWN_FILE = re.compile(
    r"index\.jsonl|(groups|blobs|machines|cache)/.*|.*/queue/\w+|jobs/\w+/(attempt-\d+/)?[\w.-]+"
)
_AMONG_THE_DAEMONS = ["nsenter", "--target=1", "--mount"]  # So that they too see a mount.


@contextlib.contextmanager
def small_disk(folder, owner=0):
    """Put a tmpfs in the place of a folder, with the same files."""
    folder.mkdir(exist_ok=True)
    files = {path: path.read_bytes() for path in folder.iterdir()}
    options = f"size=256m,mode=700,uid={owner}"
    mount = ["mount", "-t", "tmpfs", "-o", options, "tmpfs", folder]
    subprocess.run([*_AMONG_THE_DAEMONS, *mount], check=True)
    for path, data in files.items():
        path.write_bytes(data)
    try:
        yield folder
    finally:
        subprocess.run([*_AMONG_THE_DAEMONS, "umount", "--lazy", folder], check=True)


def fill(chance, disks):
    """For a while, take all the room of one small disk as soon as it comes free."""
    ballast = chance.choice(disks) / "ballast"
    until = time.monotonic() + LONGEST * chance.random()
    has_been_full = False
    with open(ballast, "wb", buffering=0) as file:
        while not has_been_full or time.monotonic() < until:
            try:
                file.write(bytes(2**20))
            except OSError as problem:
                assert problem.errno == errno.ENOSPC
                has_been_full = True
                time.sleep(0.005)
    ballast.unlink()
    return True


class StateFile(NamedTuple):
    path: Path
    name: str  # From its state folder.
    stat: os.stat_result


def truncate(chance, homes, damaged):
    """Cut short a file, mostly one that was written lately. Adds all its names to `damaged`."""
    files = [file for home in homes for file in _own_files(home)]
    if not files:
        return False
    files.sort(key=lambda file: file.stat.st_mtime, reverse=True)
    among_the_newest = chance.choice([10, 40, len(files)])
    victim = chance.choice(files[:among_the_newest])
    size = chance.choice([0, chance.randrange(victim.stat.st_size)])
    try:
        os.truncate(victim.path, size)
    except FileNotFoundError:
        return False
    # They are listed again, since a job that is being submitted may have just linked the file.
    files += [file for home in homes for file in _own_files(home, with_empty=True)]
    damaged.update(file.name for file in files if os.path.samestat(file.stat, victim.stat))
    return f"{victim.path} to {size} bytes"


def _own_files(home, with_empty=False):
    for folder, _, names in os.walk(home):
        for path in (Path(folder, name) for name in names):
            name = str(path.relative_to(home))
            if not OWN_FILE.fullmatch(name):
                continue
            with contextlib.suppress(FileNotFoundError):
                stat = path.stat()
                if stat.st_size or with_empty:
                    yield StateFile(path, name, stat)
