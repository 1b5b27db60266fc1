"""Writes an attempt to the pod's log as lines of JSON, which is how a client follows it.

Each line has a number, so that a reader knows what it has had and what it has missed.
"""

from __future__ import annotations

import base64
import contextlib
import itertools
import os
import sys
import time
from collections.abc import Collection, Mapping

from farside.backends.kubernetes.node.contract import CARRIED
from farside.backends.sync.node.summary import Summary
from farside.node.workdir.archive import LISTING, Archive
from farside.state.files import json_line, read_bytes, write_json
from farside.state.job_folder import FILES, METRICS, OUTPUT, SUMMARY, JobFolder, in_attempt
from farside.state.log_frames import frame, whole_frames

_numbers = itertools.count(1)
_STEP = 2**22
_REPEAT = 20.0  # Seconds. A log that has been rotated must say again how things stand.
_MOST_LISTED = 2000


def _text(data: bytes) -> str:
    return data.decode(errors="surrogateescape")


class LogWriter:
    def __init__(self, folder: JobFolder, attempt: int) -> None:
        self._folder, self._attempt = folder, attempt
        self._job = os.path.basename(folder.path)
        self._offsets = {OUTPUT: 0, METRICS: 0}
        self._last: Summary | None = None
        self._repeat_at = 0.0

    def _write(self, **facts: object) -> None:
        head = {"n": next(_numbers), "job": self._job, "attempt": self._attempt}
        sys.stdout.buffer.write(json_line({**head, **facts}))

    def _unread(self, name: str) -> bytes:
        return read_bytes(
            self._folder / in_attempt(self._attempt, name), self._offsets[name], _STEP
        )

    def relay(self) -> bool:
        """Write what the job has printed and reported since. False if that was nothing."""
        before = dict(self._offsets)
        for stream, data in whole_frames(self._unread(OUTPUT)):
            self._write(at=self._offsets[OUTPUT], stream=stream, text=_text(data))
            self._offsets[OUTPUT] += len(frame(stream, data))
        if data := self._unread(METRICS):
            self._write(at=self._offsets[METRICS], metrics=_text(data))
            self._offsets[METRICS] += len(data)
        sys.stdout.buffer.flush()
        return self._offsets != before

    def carry(
        self, whole: Mapping[str, int], archive: Archive, first: Collection[str]
    ) -> dict[str, int]:
        """Write as much as fits of what an attempt has left, and return the sizes of the rest.

        `whole` has the sizes of its own files. Of the job's files, those named `first` go first.
        """
        sizes = dict(whole)
        for name in sorted(archive.names(), key=lambda name: name not in first):
            sizes[name] = archive.manifest[name].size
        room = CARRIED + 4096
        left = {}
        for name, size in sizes.items():
            cost = size + len(name) + 200
            if cost > room:
                left[name] = size
            elif name in whole:
                room -= cost
                self._write_file(name, read_bytes(self._folder / in_attempt(self._attempt, name)))
            else:
                room -= cost
                self._write_file(f"{FILES}/{name}", read_bytes(self._folder / name))
        if len(archive.manifest) > _MOST_LISTED:
            carried = {name: archive.manifest[name] for name in sizes.keys() - {*left, *whole}}
            left.update(dict.fromkeys(archive.manifest.keys() - sizes.keys(), 0))
            archive = archive._replace(manifest=carried, complete=False)
        self._write_file(f"{FILES}/{LISTING}", json_line(archive.to_json()))
        return left

    def _write_file(self, name: str, data: bytes) -> None:
        self._write(file=in_attempt(self._attempt, name), data=base64.b64encode(data).decode())

    def _as_relayed(self, summary: Summary) -> Summary:
        """A summary claims no more of a file than has been written to the log."""
        return summary._replace(sizes={**summary.sizes, **self._offsets})

    def tell(self, summary: Summary) -> None:
        """Write a summary, if it has news."""
        is_due = time.monotonic() > self._repeat_at
        is_known = self._last is not None and summary.events == self._last.events
        if is_known and not is_due and not summary.offer:
            return
        self._last = summary
        self._repeat_at = time.monotonic() + _REPEAT
        told = self._as_relayed(summary).to_json()
        with contextlib.suppress(OSError):
            write_json(self._folder / SUMMARY, told)
        self._write(**told)
        sys.stdout.buffer.flush()

    def sign_off(self, last: Summary | None = None) -> None:
        """The ending goes in the pod's status too, where rotation cannot reach it."""
        last = last or self._last
        assert last is not None
        events = {name: lines[-1:] for name, lines in last.events.items()}
        told = self._as_relayed(last._replace(events=events)).to_json()
        with contextlib.suppress(OSError), open("/dev/termination-log", "wb") as file:
            file.write(json_line({**told, "job": self._job}))
