"""Keeps copies of jobs' TensorBoard event files, from any target."""

from __future__ import annotations

import os
import re
from typing import NamedTuple

from farside.client.download import view_of
from farside.client.handle import Handle
from farside.node.workdir.stream import FileRequest
from farside.state.files import length_of, open_private
from farside.state.job_folder import CHECKPOINT

_LONGEST_NAME = 50  # The characters of a job's name that go into the name of its run.


class EventFile(NamedTuple):
    """An event file that a job has written."""

    copy_path: str  # Where its copy belongs, from the folder of the job's run.
    size: int


def run_name(handle: Handle) -> str:
    """The name of a job's run in TensorBoard, which is also that of the folder of its copies."""
    safe_name = re.sub(r"[^\w.-]+", "_", handle.record.name)
    short_name = safe_name[:_LONGEST_NAME].lstrip(".")
    return f"{short_name}-{handle.id}"


def event_files(handle: Handle) -> dict[str, EventFile]:
    """All of a job's event files, wherever they lie, by their names in its manifest."""
    view = view_of(handle)
    in_checkpoint = {f"{CHECKPOINT}/{path}": name for path, name in view.checkpoint_dir.items()}
    # The copy of a file from above the working directory must stay inside the run's folder.
    in_work = {path.replace("../", ""): name for path, name in view.work.items()}
    names_by_copy_path = {**in_work, **in_checkpoint, **view.output_dir}
    return {
        name: EventFile(copy_path=path, size=view.manifest[name].size)
        for path, name in names_by_copy_path.items()
        if "tfevents" in os.path.basename(path)
    }


def catch_up(handle: Handle, run_folder: str) -> None:
    """Add to the copies in `run_folder` what the job has written since. It is safe to cut off."""
    files = event_files(handle)
    requests = []
    for name, file in files.items():
        copied = length_of(f"{run_folder}/{file.copy_path}")
        if copied < file.size:
            requests.append(FileRequest(name, copied))

    for part in handle.backend.fetch(handle.id, requests):
        path = f"{run_folder}/{files[part.name].copy_path}"
        if part.data and part.offset == length_of(path):
            os.makedirs(os.path.dirname(path), mode=0o700, exist_ok=True)
            with open(path, "ab", opener=open_private) as copy:
                copy.write(part.data)
