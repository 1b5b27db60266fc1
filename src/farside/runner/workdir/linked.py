"""A local job's own directory: its frozen files, and links to the rest of the user's folder."""

from __future__ import annotations

import contextlib
import itertools
import os
import shutil
from collections import deque
from collections.abc import Callable

from farside.model.patterns import Patterns, fixed_folder
from farside.model.units import GIB
from farside.runner.blobs import sound
from farside.runner.files import clone, remove_tree, within
from farside.runner.launch import Launch
from farside.runner.workdir.frozen import changes_since_submit, frozen_digests
from farside.runner.workdir.in_place import is_tool_folder

_LEVELS_ABOVE = 3  # Of the project, so that `../data` is found.
_MOST_LINKS_ABOVE = 5000  # In each of those folders.
# A folder that would take more links than are left is linked as a whole.
_LINKS_FOR_OUTPUTS = 20_000
_LINKS_FOR_THE_REST = 2000
# Of the existing files that `outputs` names, the newest are copied: a script overwrites those.
_COPIED_OUTPUTS = 4 * GIB
_ALWAYS_COPIED = 3


class LinkedTree:
    """Builds the directory in `draft`, where each of the user's paths lies under its full path."""

    def __init__(self, launch: Launch, draft: str) -> None:
        self._launch = launch
        self._draft = draft
        self._root = launch.record.code.root
        self._cwd = launch.record.cwd
        self._outputs = Patterns(launch.record.spec.outputs)
        self._subfolders: dict[str, list[str]] = {}  # Of each folder that is a real one here.
        self._files: list[str] = []  # Those that are links here.

    def build(self) -> dict[str, str]:
        """Lay it out, and return the digests of its frozen files."""
        sound(f"{self._launch.blobs}/{self._launch.record.code.snapshot}")
        for start in (self._root, self._cwd):
            self._link_above(start)
            if start not in self._subfolders:
                self._replace_by_links(start, _entries(start))
        for pattern in self._launch.record.spec.outputs:
            folder = os.path.normpath(f"{self._cwd}/{fixed_folder(pattern)}")
            self.make_folder(folder)
            if os.path.isdir(named := os.path.normpath(f"{self._cwd}/{pattern}")):
                self.make_folder(named)
        if self._outputs:
            self._expand(self._cwd, self._may_hold_outputs, _LINKS_FOR_OUTPUTS)
        self._expand(self._root, self._is_plain_folder, _LINKS_FOR_THE_REST)
        self._copy_outputs()
        return self._copy_frozen()

    def make_folder(self, folder: str) -> None:
        """Make a folder and those above it real ones, with a link for each of their entries."""
        if folder == "/":
            return
        self.make_folder(os.path.dirname(folder))
        own = self._draft + folder
        if os.path.islink(own) or not os.path.isdir(own):
            self._replace_by_links(folder, _entries(folder))

    def _link_above(self, start: str) -> None:
        above = []
        while start != "/":
            start = os.path.dirname(start)
            above.append(start)
        for level, folder in reversed(list(enumerate(above))):
            if folder not in self._subfolders:
                is_linked = level < _LEVELS_ABOVE
                entries = _entries(folder, _MOST_LINKS_ABOVE) if is_linked else []
                self._replace_by_links(folder, entries)

    def _replace_by_links(self, folder: str, entries: list[os.DirEntry[str]]) -> None:
        own = self._draft + folder
        if folder != "/":
            remove_tree(own)
            os.mkdir(own)
        self._subfolders[folder] = []
        for entry in entries:
            if entry.name == "__pycache__":
                continue
            if entry.is_symlink() and within(os.path.realpath(entry.path), self._root):
                os.symlink(os.readlink(entry.path), self._draft + entry.path)  # As `last.ckpt` is.
                continue
            os.symlink(entry.path, self._draft + entry.path)
            with contextlib.suppress(OSError):
                if entry.is_dir():
                    self._subfolders[folder].append(entry.path)
                elif entry.is_file():
                    self._files.append(entry.path)

    def _expand(self, top: str, is_wanted: Callable[[str], bool], links: int) -> None:
        """Make the wanted folders below `top` real ones, shallowest first, while `links` last."""
        pending = deque(self._subfolders[top])
        while pending:
            folder = pending.popleft()
            if folder not in self._subfolders:
                if not is_wanted(folder) or folder == self._launch.home or is_tool_folder(folder):
                    continue
                entries = _entries(folder, links + 1)
                if len(entries) > links:
                    continue
                links -= len(entries)
                self._replace_by_links(folder, entries)
            pending.extend(self._subfolders[folder])

    def _may_hold_outputs(self, folder: str) -> bool:
        return self._outputs.may_match_below(os.path.relpath(folder, self._cwd))

    @staticmethod
    def _is_plain_folder(folder: str) -> bool:
        """A link of the user's may lead to a larger disk, where the job should go on writing."""
        return not os.path.islink(folder)

    def _copy_outputs(self) -> None:
        """Give the job its own copies of files that it may overwrite, or resume from."""
        found = {}
        for path in self._files:
            if within(path, self._cwd) and self._outputs.match(os.path.relpath(path, self._cwd)):
                with contextlib.suppress(OSError):
                    found[path] = os.stat(path)
        newest_first = sorted(found, key=lambda path: -found[path].st_mtime_ns)
        copied = 0
        room = shutil.disk_usage(self._draft).free // 2
        for number, path in enumerate(newest_first):
            limit = room if number < _ALWAYS_COPIED else min(room, _COPIED_OUTPUTS)
            if copied + found[path].st_size > limit or not os.access(path, os.R_OK):
                continue
            copied += found[path].st_size
            os.unlink(self._draft + path)
            with contextlib.suppress(FileNotFoundError):
                clone(path, self._draft + path)

    def _copy_frozen(self) -> dict[str, str]:
        changes = changes_since_submit(self._launch)
        digests = dict(frozen_digests(self._launch))
        for path in changes.upstream:
            del digests[path]
        for path, digest in digests.items():
            own = self._draft + path
            self.make_folder(os.path.dirname(path))
            remove_tree(own)
            shutil.copyfile(sound(f"{self._launch.blobs}/{digest}"), own)
            try:
                shutil.copystat(path, own)  # So that `make` builds nothing anew.
            except OSError:
                os.chmod(own, 0o755)
            if path in changes.edited:
                os.utime(own, (self._launch.record.submitted - 1,) * 2)
        return digests


def _entries(folder: str, most: int | None = None) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as listing:
            return list(itertools.islice(listing, most))
    except OSError:  # It is not there, or not ours to list.
        return []
