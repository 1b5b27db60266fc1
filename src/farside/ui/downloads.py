"""Which of a job's outputs the page may have, and their bytes."""

from __future__ import annotations

import os
from collections.abc import Iterator

from farside.client.download import view_of
from farside.client.handle import Handle
from farside.node.workdir.stream import FileRequest
from farside.node.workdir.view import FileView, Selection
from farside.state.files import within


def _downloadable(handle: Handle, view: FileView) -> Selection:
    """The outputs, less any that a local job has linked to a file outside its folder."""
    job_folder = os.path.realpath(handle.home.job(handle.id).path)
    return {
        path: name
        for path, name in sorted(view.outputs().items())
        if within(os.path.realpath(f"{job_folder}/{name}"), job_folder)
    }


def outputs(handle: Handle) -> dict[str, int]:
    """The size of each output that can be downloaded, by its path."""
    view = view_of(handle, everything=False)
    return {path: view.manifest[name].size for path, name in _downloadable(handle, view).items()}


def output(handle: Handle, path: str) -> Iterator[bytes]:
    """One output's bytes. Raises `FileNotFoundError` if it is none, or changes while it is read."""
    view = view_of(handle, everything=False)
    name = _downloadable(handle, view).get(path)
    if name is None:
        raise FileNotFoundError(f"Job {handle.id} has no output {path!r}.")
    bytes_sent = 0
    for part in handle.backend.fetch(handle.id, [FileRequest(name)]):
        if part.data is None or part.offset != bytes_sent:
            raise FileNotFoundError(f"Job {handle.id} changed {path!r} while it was being read.")
        bytes_sent += len(part.data)
        yield part.data
