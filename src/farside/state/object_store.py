"""What keeps jobs' files beyond the machine that ran them, and its plainest kind: a folder."""

from __future__ import annotations

import contextlib
import os
import shutil
from typing import Protocol

from farside.model.errors import TargetError
from farside.state.files import files_under, remove_tree, sync


class Store(Protocol):
    """Its files appear whole. Any method raises `TargetError` or `OSError` if it cannot be done."""

    def put(self, name: str, source: bytes | str) -> None:
        """Store some bytes, or the file at a path."""

    def read(self, name: str, offset: int = 0, size: int = -1) -> bytes | None:
        """None if there is no such file."""

    def size(self, name: str) -> int:
        """Raises `FileNotFoundError`."""

    def sizes(self, folder: str) -> dict[str, int]:
        """Of the files below a folder, by their paths from it."""

    def remove(self, folder: str) -> None: ...

    def delete(self, name: str) -> None:
        """One file, if it is there."""


class Folder:
    def __init__(self, path: str) -> None:
        self._path = path

    def _draft(self, name: str, writer: str) -> str:
        os.makedirs(folder := os.path.dirname(f"{self._path}/{name}"), exist_ok=True)
        return f"{folder}/.{writer}.part"

    def put(self, name: str, source: bytes | str) -> None:
        if isinstance(source, bytes):
            return self.put_part(name, os.urandom(8).hex(), source, 0, True)
        shutil.copyfile(source, draft := self._draft(name, os.urandom(8).hex()))
        sync(draft)
        return os.replace(draft, f"{self._path}/{name}")

    def put_part(self, name: str, writer: str, data: bytes, offset: int, last: bool) -> None:
        with open(draft := self._draft(name, writer), "r+b" if offset else "wb") as file:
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
        whole = (path for path in files_under(top) if not path.endswith(".part"))
        found = {}
        for path in whole:
            with contextlib.suppress(FileNotFoundError):  # Another client has just removed it.
                found[os.path.relpath(path, top)] = os.path.getsize(path)
        return found

    def remove(self, folder: str) -> None:
        above, name = os.path.split(f"{os.path.realpath(self._path)}/{folder}")
        if name in ("", ".", "..") or os.path.realpath(above) != above:
            raise TargetError(f"{folder!r} leads out of its place in the store, so it was left.")
        remove_tree(f"{above}/{name}")

    def delete(self, name: str) -> None:
        self.remove(name)
