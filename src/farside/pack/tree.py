"""Stores a whole folder for travel, at the cost of a `stat` for each file that has not changed."""

from __future__ import annotations

import contextlib
import glob
import marshal
import os
import re
import stat
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

from farside.model.errors import SpecError
from farside.model.units import format_size
from farside.pack.credentials import is_credential_file, untracked
from farside.pack.project import Rules, listing, own_files, unignored_folders
from farside.state import blobs
from farside.state.files import read_bytes, settled, stamp, within, write_whole
from farside.state.home import Home

IGNORE_FILE = ".farsideignore"
_SECRETS = re.compile(r"\.envrc|\.env(\.(?!example$|sample$|template$).+)?")
_NEVER_STORED: dict[str, Any] = {
    "listed": None,
    "names": [],
    "marks": [],
    "entries": marshal.dumps([]),
}

Entry = dict[str, Any]  # Of a manifest.
_Mark = tuple[int, int, int, int]  # A stamp, then the mode.


def entry_of(home: Home, path: str) -> Entry:
    if os.path.islink(path):
        return {"link": os.readlink(path)}
    try:
        with open(path, "rb") as file:
            runs = bool(os.fstat(file.fileno()).st_mode & 0o100)
            return {"sha256": blobs.put_file(home, file), "executable": runs}
    except PermissionError as problem:
        if problem.filename != path:
            raise
        raise SpecError(
            f"{path} cannot be read; allow that, or list it in {IGNORE_FILE}."
        ) from None


def _travelling(root: str, names: list[str], apart: list[str]) -> list[str]:
    @cache
    def rules(folder: str) -> Rules | None:
        """None if nothing in the folder travels."""
        above = rules(os.path.dirname(folder)) if folder else Rules()
        path, prefix = os.path.join(root, folder), folder and f"{folder}/"
        # git still lists what it tracked in a folder that has become a link.
        if not above or (
            folder and (above.ignore(prefix) or os.path.islink(path) or path in apart)
        ):
            return None
        file = os.path.join(path, IGNORE_FILE)
        return above.with_file(prefix, file) if os.path.isfile(file) else above

    def travels(name: str) -> bool:
        folder, _, base = name.rpartition("/")
        here = rules(folder)
        barred = _SECRETS.fullmatch(base) or (apart and f"{root}/{name}" in apart)
        return here is not None and not barred and not here.ignore(name)

    return list(filter(travels, names))


def _taken_back(root: str, ignore_file: str) -> Iterator[str]:
    """The files that an ignore file names after a `!`, which travel even if git ignores them.

    A pattern with a folder in it is looked for there. Any other is looked for in the folders that
    git does not ignore, so that no data set is searched.
    """
    text = read_bytes(f"{root}/{ignore_file}").decode("utf-8-sig", errors="replace")
    base = os.path.dirname(f"{root}/{ignore_file}")
    for pattern in re.findall(r"(?m)^!(.*\S)", text):
        if not pattern.strip("*/"):  # It only undoes a `*` of the same file.
            continue
        folders = [base]
        if "/" not in pattern.rstrip("/"):
            folders = sorted(each for each in unignored_folders(root) if within(each, base))
        for folder in folders:
            paths = glob.glob(f"{glob.escape(folder)}/{pattern.strip('/')}", recursive=True)
            for path in sorted(paths):
                yield from (os.path.relpath(file, root) for file in _files_at(path))


def _files_at(path: str) -> list[str]:
    if os.path.islink(path) or not os.path.isdir(path):
        return [path]
    return sorted(f"{folder}/{name}" for folder, _, names in os.walk(path) for name in names)


def not_excluded(root: str, paths: list[str], apart: list[str]) -> list[str]:
    """Those of some paths below `root` that no `.farsideignore` keeps here."""
    names = _travelling(root, [os.path.relpath(path, root) for path in paths], apart)
    return [f"{root}/{name}" for name in names]


def _marks(root: str, names: list[str]) -> list[_Mark | None]:
    marks: list[_Mark | None] = []
    folder = os.open(root, os.O_RDONLY)
    for name in names:
        try:
            found = os.lstat(name, dir_fd=folder)
            marks.append((found.st_ctime_ns, found.st_ino, found.st_size, found.st_mode))
        except OSError:  # Deleted, but still tracked.
            marks.append(None)
    os.close(folder)
    return marks


class Tree:
    """A folder's files that git would add, less `.farsideignore`, environments and credentials."""

    def __init__(self, home: Home, root: str, apart: Sequence[str]) -> None:
        """Paths that are `apart` reach the job another way, or not at all."""
        apart = [path for path in apart if within(path, root)]
        self._home, self.root, self._began = home, root, time.time_ns()
        # Among the blobs, so that it cannot outlive them.
        self._path = f"{home.blobs}/tree-{blobs.digest_of(os.fsencode(root))}"
        self._last: dict[str, Any] = _NEVER_STORED
        with contextlib.suppress(EOFError, ValueError, TypeError):
            self._last = marshal.loads(read_bytes(self._path))
        listed = listing(root)
        ignores = re.finditer(re.escape(IGNORE_FILE) + "\0", listed)
        files = [listed[listed.rfind("\0", 0, m.start()) + 1 : m.end() - 1] for m in ignores]
        for name in dict.fromkeys([IGNORE_FILE, *files]):
            listed += "".join(f"{each}\0" for each in _taken_back(root, name))
        self._stamps = [stamp(f"{root}/{name}") for name in (IGNORE_FILE, *files)]
        self._listed = [blobs.digest_of(os.fsencode(listed)), self._stamps, apart]
        self.names: list[str] = self._last["names"]
        if self._listed != self._last["listed"]:
            self.names = _travelling(root, own_files(root, listed), apart)
        self._marks = _marks(root, self.names)
        self._credentials = self._find_credentials()
        self.left_out = untracked(root, self._credentials)
        for name in self.left_out:
            self._marks[self.names.index(name)] = None
        self.size = sum(mark[2] for mark in self._marks if mark)

    def _find_credentials(self) -> list[str]:
        """Only the files that have changed since the last submit are read."""
        last = self._last
        if "credentials" in last and (last["names"], last["marks"]) == (self.names, self._marks):
            return list(last["credentials"])
        known = dict(zip(last["names"], last["marks"])) if "credentials" in last else {}
        found = []
        for name, mark in zip(self.names, self._marks):
            if not mark or not stat.S_ISREG(mark[3]):
                continue
            if known.get(name) == mark:
                is_credential = name in last["credentials"]
            else:
                is_credential = is_credential_file(f"{self.root}/{name}", mark[2])
            if is_credential:
                found.append(name)
        return found

    def sizes(self) -> dict[str, int]:
        pairs = zip(self.names, self._marks)
        return {f"{self.root}/{name}": mark[2] for name, mark in pairs if mark}

    def links(self) -> list[str]:
        pairs = zip(self.names, self._marks)
        return [f"{self.root}/{name}" for name, mark in pairs if mark and stat.S_ISLNK(mark[3])]

    def unchanged_since(self, occasion: object) -> str | None:
        """The snapshot that `remember` was given with this occasion, if no file has changed."""
        same = self._last["marks"] == self._marks and self._last["names"] == self.names
        return self._last["snapshot"] if same and self._last.get("occasion") == occasion else None

    def store(self) -> dict[str, Entry]:
        """The entries of its files, by path."""
        last = self._last
        known = dict(zip(last["names"], zip(last["marks"], marshal.loads(last["entries"]))))
        self._entries: list[Entry | None] = []
        for name, mark in zip(self.names, self._marks):
            old_mark, entry = known.get(name, (None, None))
            if mark != old_mark:
                entry = None
                with contextlib.suppress(FileNotFoundError):
                    if mark and (stat.S_ISREG(mark[3]) or stat.S_ISLNK(mark[3])):
                        entry = entry_of(self._home, f"{self.root}/{name}")
            self._entries.append(entry)
        return {f"{self.root}/{name}": e for name, e in zip(self.names, self._entries) if e}

    def remember(self, occasion: object, snapshot: str) -> None:
        """Call after `store`."""
        sure = all(settled(mark, self._began) for mark in self._stamps)
        state = {
            "listed": self._listed if sure else None,
            "names": self.names,
            "marks": [mark if settled(mark, self._began) else () for mark in self._marks],
            "entries": marshal.dumps(self._entries),  # Read only when something has changed.
            "credentials": self._credentials,
            "occasion": occasion,
            "snapshot": snapshot,
        }
        write_whole(self._path, [marshal.dumps(state)])

    def largest(self) -> list[tuple[str, int]]:
        """The top-level paths, each followed down for as long as one part holds nearly all."""
        sizes = Counter[str]()
        for name, mark in zip(self.names, self._marks):
            for end in (*(m.end() for m in re.finditer("/", name)), len(name)):
                sizes[name[:end]] += mark[2] if mark else 0
        tops = [path for path, _ in sizes.most_common() if "/" not in path.rstrip("/")][:5]
        paths = (
            max((p for p in sizes if p.startswith(top) and sizes[p] >= 0.9 * sizes[top]), key=len)
            if top.endswith("/")
            else top
            for top in tops
        )
        return [(os.path.join(self.root, path), sizes[path]) for path in paths]


def check_size(trees: list[Tree], root: str, limit: int) -> None:
    if (size := sum(tree.size for tree in trees)) > limit:
        paths = sorted((pair for tree in trees for pair in tree.largest()), key=lambda p: -p[1])
        listed = ", ".join(
            f"{path.removeprefix(root + '/')} ({format_size(part)})"
            for path, part in paths[:5]
            if part > size / 100
        )
        raise SpecError(
            f"The project at {root} holds {format_size(size)}, and at most {format_size(limit)} "
            f"is sent with a job. Its largest paths: {listed or 'none stands out'}. List what the "
            f"job does not need in {IGNORE_FILE}, pass data as `inputs`, or raise "
            "`max_project_size`."
        )
