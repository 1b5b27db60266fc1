"""Carries a job's files between its nodes, where they share no file system."""

from __future__ import annotations

import contextlib
import hashlib
import os
from collections.abc import Iterable, Iterator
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
from farside.state.disk_full import retry_while_full, usual_patience
from farside.state.files import Stamp, discard, files_under, remove_tree, stamp, within
from farside.state.job_folder import RANKS, RESTORED, JobFolder

_CHUNK = 2**20


def send_all(follower: PeerConnection, launch: Launch) -> None:
    """Send another node, before an attempt, all the files that the job has so far on node 0."""
    manifest = list_files(launch.folder)
    follower.send("manifest", files=manifest_to_json(manifest))
    requests = [FileRequest(name) for name, entry in manifest.items() if entry.kind == FILE]
    read = partial(read_parts, lambda name: launch.folder / name)
    for part in stream_parts(read, requests):
        follower.send("part", part.data or b"", name=part.name, offset=part.offset, last=part.last)
    follower.send("sent")


def receive_all(leader: PeerConnection, launch: Launch) -> Manifest:
    """Keep what `send_all` sends, to seed the job's directory on this node with."""
    manifest = manifest_from_json(leader.receive()["files"])
    archive = Archive(launch.folder / RESTORED, manifest, launch.record.cwd)
    archive.fill(_receive_parts(leader), usual_patience())
    return manifest


def _receive_parts(leader: PeerConnection) -> Iterator[FilePart]:
    while True:
        message = leader.receive()
        if message["kind"] != "part":
            return
        yield FilePart(message["name"], message["offset"], message["data"], message["last"])


class FileSender:
    """Sends node 0 the changes that the job makes on another node, one whole save at a time."""

    def __init__(self, leader: PeerConnection, launch: Launch, earlier: Manifest) -> None:
        self._leader = leader
        self._launch = launch
        limit = launch.record.spec.max_kept_size
        self._saves = Saves(launch.folder, launch.attempt, earlier, limit)

    def send_changes(self, *, over: bool) -> str | None:
        """Send what has changed since the last save.

        Returns a sentence on the files that were too large to send, if there are any.
        """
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
            self._leader.send("commit", files=manifest_to_json(changed), removed=removed)
        self._saves.last = save
        return self._saves.describe_loss(save)

    def send_results(self) -> None:
        """Send what this node's ranks have returned."""
        top = self._launch.file(RANKS)
        for path in files_under(top):
            name = RANKS + path.removeprefix(top)
            with open(path, "rb") as file:
                self._send_contents(name, file, os.path.getsize(path))
            self._leader.send("result", name=name)

    def _send_contents(self, name: str, file: BinaryIO, size: int) -> None:
        for offset in range(0, max(size, 1), _CHUNK):  # An empty file has one part too.
            data = file.read(min(_CHUNK, size - offset))
            self._leader.send("part", data, name=name, offset=offset)


class FileReceiver:
    """Applies one other node's changes to the job's files on node 0. Make it before the job starts.

    It leaves alone a file that something else has written in this attempt.
    """

    def __init__(self, launch: Launch, node: int) -> None:
        self._launch = launch
        self._folder: JobFolder = launch.folder
        self._drafts = launch.file(f"{RANKS}/from-{node}")
        self._baseline = Baseline.read(launch.work)
        # Each file as the attempt found it, or as this receiver last left it.
        self._stamps: dict[str, Stamp | None] = {
            name: stamp(self._folder / name) for name in scan(self._folder)
        }

    def handle(self, message: Message) -> None:
        """Act on one message of a `FileSender`. It waits out a full disk."""
        if message["kind"] == "part":
            name, offset, data = message["name"], message["offset"], message["data"]
            retry_while_full(lambda: self._add_part(name, offset, data))
        elif message["kind"] == "result":
            retry_while_full(lambda: self._put_result(message["name"]))
        else:  # A "commit".
            self._remove(message["removed"])
            self._put_all(manifest_from_json(message["files"]))

    def _draft(self, name: str) -> str:
        """Where a file's parts are gathered until it is put in place."""
        return f"{self._drafts}/{hashlib.sha256(os.fsencode(name)).hexdigest()}"

    def _add_part(self, name: str, offset: int, data: bytes) -> None:
        os.makedirs(self._drafts, exist_ok=True)
        with open(self._draft(name), "r+b" if offset else "wb") as file:
            file.seek(offset)  # An earlier try may have written some of it.
            file.write(data)

    def _put_result(self, name: str) -> None:
        path = os.path.normpath(self._launch.file(name))
        if within(path, self._launch.file(RANKS)):
            os.makedirs(os.path.dirname(path), exist_ok=True)
            os.replace(self._draft(name), path)

    def _remove(self, names: Iterable[str]) -> None:
        for name in map(checked_name, names):
            if self._may_change(name):
                with contextlib.suppress(OSError):  # An empty folder there may have files here.
                    os.unlink(self._folder / name)

    def _put_all(self, manifest: Manifest) -> None:
        for name, entry in manifest.items():
            if self._may_change(name):
                retry_while_full(partial(self._put, name, entry))
            discard(self._draft(name))

    def _may_change(self, name: str) -> bool:
        """Whether a path in the job's folder is as the attempt found it or this node left it."""
        path = self._folder / name
        parent = os.path.realpath(os.path.dirname(path))
        if not within(parent, os.path.realpath(self._folder.files)):
            return False
        if not os.path.lexists(path):
            return True
        if name in self._stamps and stamp(path) == self._stamps[name]:
            return True
        work = self._launch.work
        if not within(path, work):
            return False
        return self._baseline.is_untouched(work, path[len(work) :], os.lstat(path))

    def _put(self, name: str, entry: FileEntry) -> None:
        """Put a file, link or folder in place, unless a real folder is there."""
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
        self._stamps[name] = stamp(path)
