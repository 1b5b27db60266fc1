"""Decides which of a job's files to copy off its machine, so that no copy is half a save."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable, Collection
from typing import BinaryIO, NamedTuple

from farside.model.patterns import Patterns
from farside.model.units import MIB, count_of, format_size
from farside.node.workdir.baseline import is_laid_out
from farside.node.workdir.manifest import FILE, Manifest, area_of, is_log, path_from, shown_name
from farside.node.workdir.open_files import Kill, open_for_writing, read_kill
from farside.node.workdir.scan import Scanned, scan
from farside.state.files import ctime_ns_of, is_settled, stamp
from farside.state.job_folder import CHECKPOINT, SEEDED, WORK, JobFolder, in_attempt

CopyFile = Callable[[str, BinaryIO, int], object]  # Is given a file's name, the file and its size.

_RECENT = 3e9  # Nanoseconds before a crash, within which a file may have been cut short.
_SHRUNK = 0.9  # A file with less than this share of its earlier size seems cut short.
_LONGEST_SAVE = 900.0  # Seconds.
_MOST_PINNED = 200  # Files that are held open at once.


class Save(NamedTuple):
    """One whole state of a job's files."""

    files: dict[str, Scanned]
    copied: set[str]  # Those that were copied for it. The others are as in the save before.
    held_back: set[str]  # Those whose present contents it lacks, since they may be unfinished.
    too_large: dict[str, int]  # The sizes of those that did not fit.

    @property
    def manifest(self) -> Manifest:
        return {name: scanned.entry for name, scanned in self.files.items()}


class Saves:
    """Makes one save after another of a job's folder. `earlier` is what the job was seeded with.

    The files of one top-level folder are taken to belong together, as a checkpoint's do. While one
    of them is being written, they all stay as they were last saved; unless that has gone on for
    longer than any save does. Logs are taken as they are. Files that no option names are kept up
    to `limit` bytes, newest first.
    """

    def __init__(self, folder: JobFolder, attempt: int, earlier: Manifest, limit: int) -> None:
        record = folder.record()
        self._folder = folder
        self._attempt = attempt
        self._cwd = record.cwd
        self._outputs = Patterns(record.spec.outputs)
        self._limit = limit
        self._busy_since: dict[str, float] = {}
        self._unreadable: set[str] = set()  # In the latest save.
        self._given_up: set[str] = set()  # The changes that the last save of all has held back.
        self._is_first = True
        self._needs_seed = bool(earlier)
        seeded = {name: Scanned(entry) for name, entry in earlier.items()}
        self.last = Save(files=seeded, copied=set(), held_back=set(), too_large={})

    def is_ready(self) -> bool:
        """Whether the job's directory has been laid out, with all that it was to be seeded with."""
        is_seeded = not self._needs_seed or os.path.exists(self._folder / SEEDED)
        return is_seeded and is_laid_out(self._folder / WORK)

    def make(self, copy: CopyFile, *, over: bool) -> Save:
        """Copy the files that have changed. Set `last` to the result once that is in force.

        `over` says that the attempt has ended.
        """
        began = time.time_ns()
        now = scan(self._folder)
        if self._is_first:
            self._recognize_seeded(now)
        too_large = self._past_limit(now)
        open_files = {} if over else open_for_writing(self._folder)
        appended = {name for name, appends in open_files.items() if appends}
        unfinished = self._torn(now) if over else open_files.keys() - appended
        busy = {name for name in unfinished if name in now and not is_log(name)}

        def is_taken_as_is(name: str) -> bool:
            return name in appended or is_log(name)

        held_back = self._held_back(now, busy, is_taken_as_is, over)
        changed = [name for name in now if self._has_changed(name, now[name])]
        wanted = [name for name in changed if name not in held_back and name not in too_large]
        self._unreadable = set()
        spoilt = self._copy_all(wanted, now, copy, is_taken_as_is)
        if spoilt:
            busy |= spoilt
            held_back |= self._held_back(now, busy, is_taken_as_is, over) | spoilt
        if over:
            self._given_up = {name for name in held_back if self._is_new(name, now.get(name))}
        held_back |= self._unreadable
        self._busy_since = {name: self._busy_since.get(name, time.monotonic()) for name in busy}

        files = {}
        for name, scanned in now.items():
            # A mapped file changes with no new stamp, as does any within one tick of the clock.
            is_certain = name not in open_files and is_settled(scanned.stamp, began)
            files[name] = scanned if is_certain else Scanned(scanned.entry)
        for name in (*held_back, *too_large):
            files.pop(name, None)
            if name in self.last.files and (name in held_back or name in changed):
                files[name] = self.last.files[name]
        copied = set(wanted) - held_back
        return Save(files=files, copied=copied, held_back=held_back, too_large=too_large)

    def describe_loss(self, save: Save) -> str | None:
        """Sentences on the files that the latest save could not take, if there are any."""
        sentences = []
        if save.too_large:
            sentences.append(self._describe_limit(save))
        if self._unreadable:
            count = count_of(len(self._unreadable), "file")
            first = shown_name(self._cwd, min(self._unreadable))
            sentences.append(f"Permissions kept {count} from being saved, such as {first}.")
        if self._given_up:
            count = count_of(len(self._given_up), "file")
            first = shown_name(self._cwd, min(self._given_up))
            sentences.append(
                f"The job may have been killed as it saved, so its last changes to {count} were "
                f"not kept, such as {first}."
            )
        return " ".join(sentences) or None

    def _describe_limit(self, save: Save) -> str:
        largest = path_from(self._cwd, max(save.too_large, key=save.too_large.__getitem__))
        return (
            f"The files that `outputs` does not name are kept up to {format_size(self._limit)}, "
            f"which leaves out {count_of(len(save.too_large), 'file')} "
            f"({format_size(sum(save.too_large.values()))}), such as {largest}. "
            "Name them in `outputs`, or raise `max_kept_size`."
        )

    def _recognize_seeded(self, now: dict[str, Scanned]) -> None:
        """Give their stamps to the files that are as they were seeded, so that none is read."""
        self._is_first = False
        seeded = stamp(self._folder / SEEDED)
        if not seeded:
            return
        for name, earlier in self.last.files.items():
            found = now.get(name)
            if not found or not found.stamp:
                continue
            if found.entry == earlier.entry and ctime_ns_of(found.stamp) <= ctime_ns_of(seeded):
                self.last.files[name] = found

    def _has_changed(self, name: str, found: Scanned) -> bool:
        return found.entry.kind == FILE and self.last.files.get(name) != found

    def _is_new(self, name: str, found: Scanned | None) -> bool:
        """Whether a file is known to differ from the last save, and not only may."""
        if not found or found.entry.kind != FILE:
            return False
        return name not in self.last.files or self.last.files[name].entry != found.entry

    def _past_limit(self, now: dict[str, Scanned]) -> dict[str, int]:
        """The sizes of the files that no option names and that do not fit, by name."""
        sizes = {name: found.entry.size for name, found in now.items() if area_of(name) == WORK}
        if sum(sizes.values()) <= self._limit:
            return {}
        unnamed = [name for name in sizes if not self._outputs.match(path_from(self._cwd, name))]
        room = self._limit
        too_large = {}
        for name in sorted(unnamed, key=lambda name: -now[name].entry.mtime_ns):
            if sizes[name] <= room:
                room -= sizes[name]
            else:
                too_large[name] = sizes[name]
        return too_large

    def _group_of(self, name: str) -> str:
        """A key that the files that belong together have in common."""
        area, _, path = name.partition("/")
        if area == CHECKPOINT:
            return area
        if area == WORK:
            path = path_from(self._cwd, name)
        folder, slash, _ = path.partition("/")
        return f"{area}/{folder}" if slash else area

    def _saved_groups(self) -> set[str]:
        return {self._group_of(name) for name in self.last.files if not is_log(name)}

    def _held_back(
        self,
        now: dict[str, Scanned],
        busy: Collection[str],
        is_taken_as_is: Callable[[str], bool],
        over: bool,
    ) -> set[str]:
        """The names that stay as they were last saved, or unsaved, because some are `busy`."""
        if not busy:
            return set()
        moment = time.monotonic()
        groups = set()
        for name in busy:
            busy_for = moment - self._busy_since.get(name, moment)
            if busy_for < _LONGEST_SAVE:
                groups.add(self._group_of(name))
        if over:  # Part of a save is better than none, and no other will follow.
            groups &= self._saved_groups()
        names = {*now, *self.last.files}
        held_back = {
            name for name in names if self._group_of(name) in groups and not is_taken_as_is(name)
        }
        is_final = over and self._folder.progress().ended is not None
        for name in busy:
            # With no earlier version to replace and no retry to mislead, it is worth having.
            is_harmless = is_final and name not in self.last.files and area_of(name) != CHECKPOINT
            if not is_harmless:
                held_back.add(name)
        return held_back

    def _torn(self, now: dict[str, Scanned]) -> set[str]:
        """The files that may be half written, since the job was killed."""
        kill = read_kill(self._folder / in_attempt(self._attempt))
        if kill is None:
            return set()
        groups = self._saved_groups()
        suspects = {name for name in now if self._is_suspect(name, now[name], kill, groups)}
        return suspects.union(kill.open_files)

    def _is_suspect(self, name: str, found: Scanned, kill: Kill, saved_groups: set[str]) -> bool:
        """Whether a kill that gave no warning seems to have cut a file short."""
        if not self._is_new(name, found):
            return False
        is_recent = found.entry.mtime_ns >= kill.time_ns - _RECENT
        if kill.lost_its_runner:
            return is_recent or name in self._busy_since
        if not is_recent:
            return False
        earlier = self.last.files.get(name)
        has_shrunk = earlier is not None and found.entry.size < _SHRUNK * earlier.entry.size
        # Saving is what most often takes a job past its memory.
        return has_shrunk or (kill.out_of_memory and self._group_of(name) in saved_groups)

    def _copy_all(
        self,
        names: list[str],
        now: dict[str, Scanned],
        copy: CopyFile,
        is_taken_as_is: Callable[[str], bool],
    ) -> set[str]:
        """Copy files, and return those that were changed or deleted meanwhile."""
        names = sorted(names, key=lambda name: now[name].entry.size)
        spoilt = set()
        with contextlib.ExitStack() as stack:
            # The large ones are opened first, since the job may replace them before their turn.
            pinned = {}
            for name in names[-_MOST_PINNED:]:
                if now[name].entry.size >= MIB:
                    with contextlib.suppress(FileNotFoundError, PermissionError):
                        pinned[name] = stack.enter_context(open(self._folder / name, "rb"))
            for name in names:
                entry = now[name].entry
                try:
                    file = pinned.get(name) or open(self._folder / name, "rb")  # noqa: SIM115
                except FileNotFoundError:
                    spoilt.add(name)
                    continue
                except PermissionError:
                    self._unreadable.add(name)
                    continue
                with file:
                    copy(name, file, entry.size)
                    after = os.fstat(file.fileno())
                if is_taken_as_is(name):
                    is_whole = after.st_size >= entry.size
                else:
                    is_whole = (after.st_size, after.st_mtime_ns) == (entry.size, entry.mtime_ns)
                if not is_whole:
                    spoilt.add(name)
        return spoilt
