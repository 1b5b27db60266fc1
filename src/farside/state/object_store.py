"""What keeps jobs' files beyond the machine that ran them, and its plainest kind: a folder."""

from __future__ import annotations

import contextlib
import os
import shutil
from typing import Protocol

from farside.model.errors import TargetError
from farside.state.files import files_under, remove_tree, sync


class Store(Protocol):
    """A place that keeps files by name. They appear whole.

    Any method raises `TargetError` or `OSError` if it cannot be done.
    """

    def put(self, name: str, source: bytes | str) -> None:
        """Store some bytes, or the file at a path."""

    def read(self, name: str, offset: int = 0, size: int = -1) -> bytes | None:
        """A file's bytes from `offset` on, or None if there is no such file."""

    def size(self, name: str) -> int:
        """A file's size in bytes. Raises `FileNotFoundError` if there is no such file."""

    def sizes(self, folder: str) -> dict[str, int]:
        """The sizes of the files below a folder, by their paths from it."""

    def remove(self, folder: str) -> None:
        """Delete all the files below a folder."""

    def delete(self, name: str) -> None:
        """Delete one file, if it is there."""


class FolderStore:
    """A `Store` in a folder that this process can reach."""

    def __init__(self, path: str) -> None:
        self._path = path

    def _draft(self, name: str, writer: str) -> str:
        """The path of one writer's draft of a file, in a folder that is made if need be."""
        folder = os.path.dirname(f"{self._path}/{name}")
        os.makedirs(folder, exist_ok=True)
        return f"{folder}/.{writer}.part"

    def put(self, name: str, source: bytes | str) -> None:
        writer = os.urandom(8).hex()
        if isinstance(source, bytes):
            self.put_part(name, writer, source, offset=0, last=True)
            return
        draft = self._draft(name, writer)
        shutil.copyfile(source, draft)
        sync(draft)
        os.replace(draft, f"{self._path}/{name}")

    def put_part(self, name: str, writer: str, data: bytes, offset: int, last: bool) -> None:
        """Write a part of a file, which appears with its `last`. `writer` is a unique name."""
        draft = self._draft(name, writer)
        with open(draft, "r+b" if offset else "wb") as file:
            file.seek(offset)
            file.write(data)
        if last:
            sync(draft)  # Or a node that dies could leave a save that lists files with no contents.
            os.replace(draft, f"{self._path}/{name}")

    def read(self, name: str, offset: int = 0, size: int = -1) -> bytes | None:
        try:
            with open(f"{self._path}/{name}", "rb") as file:
                file.seek(offset)
                return file.read(size)
        except FileNotFoundError:
            return None

    def size(self, name: str) -> int:
        return os.path.getsize(f"{self._path}/{name}")

    def sizes(self, folder: str) -> dict[str, int]:
        top = f"{self._path}/{folder}"
        sizes = {}
        for path in files_under(top):
            if path.endswith(".part"):  # A draft.
                continue
            with contextlib.suppress(FileNotFoundError):  # Another client has just removed it.
                sizes[os.path.relpath(path, top)] = os.path.getsize(path)
        return sizes

    def remove(self, folder: str) -> None:
        parent, name = os.path.split(f"{os.path.realpath(self._path)}/{folder}")
        is_plain_name = name not in ("", ".", "..")
        is_direct = os.path.realpath(parent) == parent  # No link or `..` lies on the way.
        if not (is_plain_name and is_direct):
            raise TargetError(f"{folder!r} leads out of its place in the store, so it was left.")
        remove_tree(f"{parent}/{name}")

    def delete(self, name: str) -> None:
        self.remove(name)
