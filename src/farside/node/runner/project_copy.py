"""A copy of a job's project. It holds each file under its full path."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterable
from typing import Any

from farside.model.record import Code
from farside.state.digests import verified_blob
from farside.state.files import discard, read_json, remove_tree, within


def _snapshot_folders(code: Code, blobs: str) -> dict[str, dict[str, Any]]:
    """The entries of a snapshot, by the full path of their folder and then by name."""
    folders = read_json(verified_blob(f"{blobs}/{code.snapshot}"))["folders"]
    return {
        os.path.normpath(os.path.join(code.root, name)): entries
        for name, entries in folders.items()
    }


def _files_in(folders: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
    files = {}
    for folder, entries in folders.items():
        for name, entry in entries.items():
            files[f"{folder}/{name}"] = entry
    return files


def snapshot_files(code: Code, blobs: str) -> dict[str, dict[str, Any]]:
    """The entries of a snapshot, by the paths that they had."""
    return _files_in(_snapshot_folders(code, blobs))


def outermost(folders: Iterable[str]) -> list[str]:
    """The folders that lie in none of the others."""
    tops: list[str] = []
    for folder in sorted(set(folders), key=len):
        if not any(within(folder, top) for top in tops):
            tops.append(folder)
    return tops


def build_context(dockerfile: str, cwd: str) -> str:
    """The folder to build an image in.

    It is `cwd`, as in `docker build -f docker/Dockerfile .`, unless the file lies elsewhere.
    """
    return cwd if within(dockerfile, cwd) else os.path.dirname(dockerfile)


class ProjectCopy:
    """A snapshot, and the folder `path` to unpack it in. Its files get the time `mtime`."""

    def __init__(self, code: Code, blobs: str, path: str, mtime: int) -> None:
        self.path = path
        self._blobs = blobs
        self._mtime = mtime
        folders = _snapshot_folders(code, blobs)
        self._files = _files_in(folders)
        within_project = (folder for folder in folders if within(folder, code.root))
        self._folders = {code.root, *within_project, *map(os.path.dirname, self._files)}
        self.tops = outermost(self._folders)

    def unpack(self) -> None:
        for folder in self._folders:
            os.makedirs(self.path + folder, exist_ok=True)
        for name, entry in self._files.items():
            path = self.path + name
            if "link" in entry:
                discard(path)
                os.symlink(entry["link"], path)
            else:
                blob = verified_blob(f"{self._blobs}/{entry['sha256']}")
                shutil.copyfile(blob, path)
                if entry["executable"]:
                    os.chmod(path, 0o755)
            os.utime(path, (self._mtime, self._mtime), follow_symlinks=False)

    def has(self, name: str) -> bool:
        """Whether the snapshot has a file or link with this full path."""
        return name in self._files

    def digests(self) -> dict[str, str]:
        """The digest of each regular file, by its full path."""
        return {name: entry["sha256"] for name, entry in self._files.items() if "sha256" in entry}

    def links_to_outer_folders(self) -> dict[str, str]:
        """Where each link that leads to a folder outside the project led on the submitter."""
        return {name: entry["folder"] for name, entry in self._files.items() if "folder" in entry}

    def make_folder(self, name: str) -> None:
        """Make a real folder, in the place of any link or file on the way to it."""
        place = self.path
        for part in name.strip("/").split("/"):
            place += f"/{part}"
            if os.path.islink(place) or os.path.isfile(place):
                os.unlink(place)
            os.makedirs(place, exist_ok=True)

    def make_mount_point(self, name: str, *, is_folder: bool) -> None:
        """Make a folder, or an empty file, for something to be mounted on."""
        if is_folder:
            self.make_folder(name)
            return
        self.make_folder(os.path.dirname(name))
        remove_tree(self.path + name)
        open(self.path + name, "xb").close()

    def link(self, name: str, source: str) -> None:
        """Put a link to `source` in the place of whatever the copy has at `name`."""
        self.make_folder(os.path.dirname(name))
        remove_tree(self.path + name)
        os.symlink(source, self.path + name)
