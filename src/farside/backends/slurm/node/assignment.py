"""What the login node and the allocations tell each other, in files that are safe on NFS.

A `assignment` in an attempt's folder says which element of which batch has the job. It is created
exclusively, before Slurm is asked. An idle allocation is taken by renaming its file.
"""

from __future__ import annotations

import contextlib
import os
from typing import Any, NamedTuple

from farside.model.stored import from_fields
from farside.state.files import create_whole, json_line, read_bytes, read_json
from farside.state.home import Home
from farside.state.job_folder import JobFolder, in_attempt

_FILE = "handover.json"


class Assignment(NamedTuple):
    attempt: int
    batch: str
    element: int
    warm: bool  # Whether the allocation was there already, for another job.
    staged: dict[str, Any]

    def path(self, folder: JobFolder) -> str:
        return folder / in_attempt(self.attempt, _FILE)

    def write(self, folder: JobFolder) -> bool:
        """False if the attempt has one already."""
        folder.make(in_attempt(self.attempt))
        return create_whole(self.path(folder), json_line(self._asdict()))

    def log(self, home: Home) -> str:
        return f"{batch_folder(home, self.batch)}/{self.element}.log"


def latest_assignment(folder: JobFolder, attempt: int) -> Assignment | None:
    for number in range(attempt, 0, -1):
        with contextlib.suppress(FileNotFoundError):
            return from_fields(Assignment, read_json(folder / in_attempt(number, _FILE)))
    return None


def batch_folder(home: Home, batch: str) -> str:
    return f"{home.cluster}/batches/{batch}"


def jobs_of(home: Home, batch: str) -> list[str]:
    """Their ids, by element."""
    ids: list[str] = read_json(f"{batch_folder(home, batch)}/jobs")
    return ids


def slurm_id(home: Home, assignment: Assignment) -> str | None:
    """None until sbatch has answered."""
    id = read_bytes(f"{batch_folder(home, assignment.batch)}/id").decode()
    return id.format(element=assignment.element) or None


def listed(folder: str) -> list[str]:
    """Listing also makes an NFS client forget that a name was absent."""
    try:
        return os.listdir(folder)
    except OSError:
        return []


def refresh(folder: JobFolder) -> None:
    for name in listed(folder.path):
        if name.startswith("attempt-"):
            listed(folder / name)
