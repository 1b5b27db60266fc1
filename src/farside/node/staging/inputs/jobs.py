"""Brings another job's files into the cache of inputs, where no job can change the originals."""

from __future__ import annotations

import os

from farside.model.errors import TargetError
from farside.node.workdir.in_place import written_in_place
from farside.node.workdir.scan import list_files, path_of
from farside.node.workdir.view import FileView
from farside.state.build_once import key_of, once
from farside.state.files import clone, link_or_copy, within
from farside.state.home import Home


def cache_entry(home: Home, job: str, path: str, *, is_linked: bool = False) -> str:
    """The folder that has the files of the input `job:JOB/PATH`, by their paths in that job."""
    return f"{home.path}/inputs/job-{job}.{key_of(path, is_linked)}"


def cached_input(home: Home, job: str, path: str, *, may_link: bool) -> str:
    """The path of what `job:JOB/PATH` stands for.

    With `may_link` the cache shares the job's own files, so its reader must not be able to write.
    """
    folder = home.job(job)

    def fill(draft: str) -> None:
        record = folder.record()
        manifest = list_files(folder)
        selection = FileView.of(record, manifest).as_input(path)
        if path and not selection:
            selection = FileView.of(record, written_in_place(home.path, record)).as_input(path)
        if path and not selection:
            raise TargetError(f"Job {job} has no output {path!r}.")
        os.mkdir(draft)
        for each, name in selection.items():
            source = os.path.realpath(path_of(folder, name))
            os.makedirs(os.path.dirname(f"{draft}/{each}"), exist_ok=True)
            is_stored = within(source, os.path.realpath(folder.path))
            (link_or_copy if may_link and is_stored else clone)(source, f"{draft}/{each}")

    top = cache_entry(home, job, path)  # A machine with a store has fetched it by now.
    if not os.path.exists(top):
        top = once(cache_entry(home, job, path, is_linked=may_link), fill)
    return os.path.normpath(f"{top}/{path}")
