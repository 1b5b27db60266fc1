"""Carries a job's files between its nodes, where they share no file system."""

from __future__ import annotations

import contextlib
import hashlib
import os
from collections.abc import Iterator
from functools import partial
from typing import BinaryIO

from farside.node.distributed.connection import Message, PeerConnection
from farside.node.runner.launch import Launch
from farside.node.workdir.archive import Archive
from farside.node.workdir.baseline import Baseline
from farside.node.workdir.manifest import (
    FILE,
    FOLDER,
    LINK,
    FileEntry,
    Manifest,
    checked_name,
    manifest_from_json,
    manifest_to_json,
)
from farside.node.workdir.saves import Saves
from farside.node.workdir.scan import list_files, scan
from farside.node.workdir.stream import FilePart, FileRequest, read_parts, stream_parts
from farside.state.files import Stamp, discard, files_under, remove_tree, stamp, within
from farside.state.job_folder import RANKS, RESTORED, JobFolder

_CHUNK = 2**20


def send_all(line: PeerConnection, launch: Launch) -> None:
    """From node 0, before an attempt: all that the job has so far."""
    manifest = list_files(launch.folder)
    line.send("manifest", files=manifest_to_json(manifest))
    requests = [FileRequest(name) for name, entry in manifest.items() if entry.kind == FILE]
    for part in stream_parts(partial(read_parts, launch.folder.__truediv__), requests):
        facts = {"name": part.name, "offset": part.offset, "last": part.last}
        line.send("part", part.data or b"", **facts)
    line.send("sent")


def receive_all(line: PeerConnection, launch: Launch) -> Manifest:
    """On another node: keep what `send_all` sends, to seed the job's directory with."""

    def parts() -> Iterator[FilePart]:
        while (said := line.receive())["kind"] == "part":
            yield FilePart(said["name"], said["offset"], said["data"], said["last"])

    manifest = manifest_from_json(line.receive()["files"])
    Archive(launch.folder / RESTORED, manifest, launch.record.cwd).fill(parts())
    return manifest


class Sender:
    """On a node other than the first: sends node 0 the job's changes, one whole save at a time."""

    def __init__(self, line: PeerConnection, launch: Launch, earlier: Manifest) -> None:
        self._line = line
        self._launch = launch
        limit = launch.record.spec.max_kept_size
        self._saves = Saves(launch.folder, launch.attempt, earlier, limit)

    def send_changes(self, *, over: bool) -> str | None:
        """Returns a sentence on the files that were too large to send, if there are any."""
        if not self._saves.is_ready():
            return None
        before = self._saves.last.manifest
        save = self._saves.make(self._send_contents, over=over)
        changed = {
            name: entry
            for name, entry in save.manifest.items()
            if name in save.copied or before.get(name) != entry
        }
        removed = sorted(before.keys() - save.files.keys() - save.too_large.keys())
        if changed or removed:
            self._line.send("commit", files=manifest_to_json(changed), removed=removed)
        self._saves.last = save
        return self._saves.describe_loss(save)

    def send_results(self) -> None:
        """Send what this node's ranks have returned."""
        top = self._launch.file(RANKS)
        for path in files_under(top):
            name = f"{RANKS}{path[len(top) :]}"
            with open(path, "rb") as file:
                self._send_contents(name, file, os.path.getsize(path))
            self._line.send("result", name=name)

    def _send_contents(self, name: str, file: BinaryIO, size: int) -> None:
        for offset in range(0, size or 1, _CHUNK):
            data = file.read(min(_CHUNK, size - offset))
            self._line.send("part", data, name=name, offset=offset)


class Receiver:
    """On node 0: takes one other node's changes. Make it before the job starts.

    It leaves alone a file that something else has written in this attempt.
    """

    def __init__(self, launch: Launch, node: int) -> None:
        self._launch = launch
        self._folder: JobFolder = launch.folder
        self._drafts = launch.file(f"{RANKS}/from-{node}")
        self._baseline = Baseline.read(launch.work)
        self._known: dict[str, Stamp | None] = {
            name: stamp(self._folder / name) for name in scan(self._folder)
        }

    def take(self, said: Message) -> None:
        if said["kind"] == "part":
            os.makedirs(self._drafts, exist_ok=True)
            with open(self._draft(said["name"]), "ab" if said["offset"] else "wb") as file:
                file.write(said["data"])
        elif said["kind"] == "result":
            path = os.path.normpath(self._launch.file(said["name"]))
            if within(path, self._launch.file(RANKS)):
                os.makedirs(os.path.dirname(path), exist_ok=True)
                os.replace(self._draft(said["name"]), path)
        else:
            for name in filter(self._is_free, map(checked_name, said["removed"])):
                with contextlib.suppress(OSError):  # An empty folder there may have files here.
                    os.unlink(self._folder / name)
            for name, entry in manifest_from_json(said["files"]).items():
                if self._is_free(name):
                    self._put(name, entry)
                discard(self._draft(name))

    def _draft(self, name: str) -> str:
        return f"{self._drafts}/{hashlib.sha256(os.fsencode(name)).hexdigest()}"

    def _is_free(self, name: str) -> bool:
        """Whether a path is as the attempt found it, or as this node last left it."""
        path = self._folder / name
        parent = os.path.realpath(os.path.dirname(path))
        if not within(parent, os.path.realpath(self._folder.path)):
            return False
        if not os.path.lexists(path) or stamp(path) == self._known.get(name, ()):
            return True
        work = self._launch.work
        is_in_work = within(path, work)
        return is_in_work and self._baseline.is_untouched(work, path[len(work) :], os.lstat(path))

    def _put(self, name: str, entry: FileEntry) -> None:
        path = self._folder / name
        if os.path.isdir(path) and not os.path.islink(path):
            return
        os.makedirs(os.path.dirname(path), exist_ok=True)
        if entry.kind == FILE:
            draft = self._draft(name)
            os.chmod(draft, entry.mode & 0o755)
            os.utime(draft, ns=(entry.mtime_ns, entry.mtime_ns))
            os.replace(draft, path)
        elif entry.kind == LINK:
            remove_tree(path)
            os.symlink(entry.link or self._folder / entry.target, path)
        elif entry.kind == FOLDER:
            remove_tree(path)
            os.mkdir(path)
        self._known[name] = stamp(path)
