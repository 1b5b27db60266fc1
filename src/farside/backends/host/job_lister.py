"""Lists the jobs in the state folders of a server or a login node, for a computer elsewhere."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from farside.node.garbage.in_use import queue_entries_in
from farside.state.files import read_json
from farside.state.home import HOST, Home
from farside.state.job_folder import FETCHED, RECORD
from farside.state.job_index import RECORD_ERRORS, JobStore


class ListedJob(NamedTuple):
    """A job that runs, or ran, from a state folder of this machine."""

    id: str
    record: dict[str, Any]
    is_this_hosts: bool  # False if it ran on another that shares the folder.
    queued_on: str | None = None  # Such a host, if the job has not ended. Only that can follow it.


class JobLister:
    """A handler for the RPC server. Its setting `home` names another folder than the server's."""

    def __init__(self, home: Home, url: str, settings: Mapping[str, object]) -> None:
        if other := settings.get("home"):
            home = Home(os.path.realpath(os.path.expandvars(os.path.expanduser(str(other)))))
        self._home = home

    def ids(self) -> list[str]:
        """All the jobs that have a record here."""
        folder = f"{self._home.path}/jobs"
        names = os.listdir(folder) if os.path.isdir(folder) else []
        return list(filter(JobStore(self._home).exists, names))

    def describe(self, ids: Sequence[str]) -> list[ListedJob]:
        """Those of some jobs that are in a queue here, or have ended here."""
        queue_entries = queue_entries_in(self._home)  # First, since an entry outlasts the ending.
        listed = []
        for id in ids:
            with contextlib.suppress(*RECORD_ERRORS):  # It is damaged, or being removed.
                if job := self._describe(id, queue_entries.get(id)):
                    listed.append(job)
        return listed

    def _describe(self, id: str, queue_entry: str | None) -> ListedJob | None:
        folder = self._home.job(id)
        was_sent_elsewhere = self._home.is_away(id) or os.path.exists(folder / FETCHED)
        if was_sent_elsewhere:
            return None
        record = read_json(folder / RECORD)
        if queue_entry == self._home.queue_entry(id):
            return ListedJob(id, record, is_this_hosts=True)
        if queue_entry:
            host = queue_entry.split("/")[-3]  # It is hosts/HOST/queue/ID.
            return ListedJob(id, record, is_this_hosts=False, queued_on=host)
        progress = folder.progress()
        if not progress.ended:  # It is still being sent, or is a copy for one of its other nodes.
            return None
        ran_on = (progress.started or {}).get("host", HOST)
        return ListedJob(id, record, is_this_hosts=ran_on == HOST)
