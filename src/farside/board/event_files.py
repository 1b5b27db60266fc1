"""Keeps copies of jobs' TensorBoard event files, from any target."""

from __future__ import annotations

import os
import re
from typing import NamedTuple

from farside.client.download import view_of
from farside.client.handle import Handle
from farside.node.workdir.stream import FileRequest
from farside.state.files import length_of, private
from farside.state.job_folder import CHECKPOINT


class EventFile(NamedTuple):
    copy: str  # Its path in the job's run.
    size: int


def run_name(handle: Handle) -> str:
    name = re.sub(r"[^\w.-]+", "_", handle.record.name)[:50].lstrip(".")
    return f"{name}-{handle.id}"


def event_files(handle: Handle) -> dict[str, EventFile]:
    """All that the job has written, wherever they lie, by their names in its manifest."""
    view = view_of(handle)
    in_checkpoint = {f"{CHECKPOINT}/{path}": name for path, name in view.checkpoint_dir.items()}
    in_work = {path.replace("../", ""): name for path, name in view.work.items()}
    return {
        name: EventFile(path, view.manifest[name].size)
        for path, name in {**in_work, **in_checkpoint, **view.output_dir}.items()
        if "tfevents" in os.path.basename(path)
    }


def catch_up(handle: Handle, run: str) -> None:
    """Add to the copies in the folder `run` what the job has written since. Safe to cut off."""
    files = event_files(handle)
    requests = []
    for name, file in files.items():
        if (length := length_of(f"{run}/{file.copy}")) < file.size:
            requests.append(FileRequest(name, length))
    for part in handle.backend.fetch(handle.id, requests):
        path = f"{run}/{files[part.name].copy}"
        if part.data and part.offset == length_of(path):
            os.makedirs(os.path.dirname(path), 0o700, exist_ok=True)
            with open(path, "ab", opener=private) as copy:
                copy.write(part.data)
