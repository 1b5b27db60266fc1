"""A copy of a job's files in a plain folder, on its way to a client, a retry or another job."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

from farside.node.workdir.manifest import (
    FILE,
    Manifest,
    checked_name,
    manifest_from_json,
    manifest_to_json,
)
from farside.node.workdir.stream import FilePart, receive
from farside.state.disk_full import retry_while_full
from farside.state.files import read_json_or_none, write_json

LISTING = "manifest.json"


class Archive(NamedTuple):
    """A folder with each of a job's files under its name.

    The manifest is written last, and alone has the links.
    """

    path: str
    manifest: Manifest
    cwd: str  # The job's working directory.
    complete: bool = True  # Whether the manifest lists all that the job has.

    @classmethod
    def read(cls, path: str) -> Archive | None:
        """The archive at a path, or None if there is no whole one."""
        if not os.path.isdir(path):
            return None
        data = read_json_or_none(f"{path}/{LISTING}")
        return cls.from_json(path, data) if data else None

    @classmethod
    def from_json(cls, path: str, data: Mapping[str, Any]) -> Archive:
        return cls(path, manifest_from_json(data["files"]), data["cwd"], data["complete"])

    def to_json(self) -> dict[str, object]:
        files = manifest_to_json(self.manifest)
        return {"files": files, "cwd": self.cwd, "complete": self.complete}

    def write_manifest(self) -> None:
        os.makedirs(self.path, 0o700, exist_ok=True)
        write_json(f"{self.path}/{LISTING}", self.to_json())

    def names(self) -> list[str]:
        """The names of its files, which are the entries that have contents."""
        return [name for name, entry in self.manifest.items() if entry.kind == FILE]

    def has(self, name: str) -> bool:
        return os.path.exists(f"{self.path}/{name}")

    def fill(self, parts: Iterable[FilePart], patience: float = 0) -> None:
        """Write its files, then its manifest. Raises `FileNotFoundError` if a file did not come.

        Each write waits out a full disk for `patience` seconds.
        """
        lacking = set(self.names())
        retry_while_full(partial(os.makedirs, self.path, 0o700, exist_ok=True), patience)
        for name, draft in receive(parts, self.manifest, self._path_for, patience):
            retry_while_full(partial(os.replace, draft, self._path_for(name)), patience)
            lacking.discard(name)
        if lacking:
            raise FileNotFoundError(f"{min(lacking)} could not be fetched")
        retry_while_full(self.write_manifest, patience)

    def _path_for(self, name: str) -> str:
        return f"{self.path}/{checked_name(name)}"
