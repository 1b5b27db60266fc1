"""What becomes of a job's own directory once no attempt is to follow."""

from __future__ import annotations

import contextlib
import os
import stat
from collections.abc import Iterator

from farside.model.attachments import RESUMED
from farside.model.errors import Error
from farside.model.patterns import Patterns
from farside.model.record import Record
from farside.model.units import count_of
from farside.runner.files import clone, draft_beside, link_or_copy, remove_tree, stamp, within
from farside.runner.folder import HAS_GUESTS, PASSING, SEEDED, WORK, JobFolder
from farside.runner.workdir.baseline import BASELINE, Baseline, is_laid_out, walk
from farside.runner.workdir.in_place import changed_in_place
from farside.runner.workdir.inputs import evict_damaged
from farside.runner.workdir.manifest import (
    FILE,
    FOLDER,
    LINK,
    FileEntry,
    Manifest,
    area_of,
    path_from,
)
from farside.runner.workdir.placing import Placer
from farside.runner.workdir.scan import list_files
from farside.runner.workdir.view import FileView


def close_directory(home: str, folder: JobFolder, *, succeeded: bool) -> Iterator[str]:
    """Put a local job's files in place, and clear away what the job did not write.

    Yields sentences for the job's log. Safe to repeat.
    """
    work = folder / WORK
    if not is_laid_out(work):
        return
    try:
        record = folder.record()
        if record.spec.inputs:
            evict_damaged(home, work)
        if not record.code.copied:
            yield from _LocalEnding(home, folder, record, succeeded).run()
        yield from _remarks(record, FileView.of(record, list_files(folder)))
    except (Error, OSError) as problem:
        yield (
            f"Its files could not all be put in place ({problem}); "
            f"`farside get {os.path.basename(folder.path)} --all` fetches them."
        )
    # A machine that passes keeps them for its last save, and jobs that this one submitted use them.
    if not os.path.exists(folder / PASSING) and not os.path.exists(folder / HAS_GUESTS):
        prune(work)


def _remarks(record: Record, view: FileView) -> Iterator[str]:
    outputs = view.outputs()
    for pattern in record.spec.outputs:
        if not any(map(Patterns([pattern]).match, outputs)):
            yield f"The outputs pattern {pattern!r} matched no file that the job wrote."
    named = view.named()
    for path in sorted(named.keys() & view.output_dir.keys()):
        if named[path] != view.output_dir[path]:
            yield f"The output folder has a {path!r} too, and that one is the output."
    others = [path for path in view.work if path not in named]
    if others and record.code.copied:
        shown = ", ".join(others[:3] if len(others) <= 3 else [*others[:3], "…"])
        yield (
            f"The job wrote {count_of(len(others), 'file')} that `outputs` does not name "
            f"({shown}); `farside get {record.id} --all` fetches them."
        )


class _LocalEnding:
    """Leaves the user's folder with what a local job wrote in its own directory."""

    def __init__(self, home: str, folder: JobFolder, record: Record, succeeded: bool) -> None:
        self._home = home
        self._folder = folder
        self._record = record
        self._succeeded = succeeded
        self._work = folder / WORK
        self._baseline = Baseline.read(self._work)
        self._outputs = Patterns(record.spec.outputs)
        self._room = record.spec.max_kept_size
        self._moved: list[str] = []
        self._problems: list[OSError] = []

    def run(self) -> Iterator[str]:
        self._copy_renamed_links()
        self._adopt_outputs()
        # The job began with other jobs' files as they were then, so it may replace those.
        laid_out = os.path.getmtime(f"{self._work}/{BASELINE}")
        placer = Placer(
            self._home,
            self._record,
            succeeded=self._succeeded,
            others_until=laid_out,
            upstream_until=laid_out if self._record.spec.after else 0,
        )
        try:
            placer.place(self._drafts(list_files(self._folder)))
        finally:
            yield from placer.report(self._record.cwd)
        for path in set(self._moved).intersection(placer.placed):
            os.unlink(self._work + path)
        if self._problems:
            raise self._problems[0]

    def _copy_renamed_links(self) -> None:
        """A link of ours that the job renamed must keep the contents that it stood for."""
        for name, entry in list_files(self._folder).items():
            is_ours = entry.kind == LINK and self._baseline.links.get(entry.link) == entry.link
            if is_ours and area_of(name) == WORK and os.path.isfile(entry.link):
                self._copy_in(entry.link, name)

    def _adopt_outputs(self) -> None:
        """Copy in the outputs that the job wrote straight into the user's folder.

        It can do that through a link, or by a full path. The second cannot be told from the user's
        own edit, and is believed only if the job succeeded and the pattern matched nothing else.
        """
        record = self._record
        if not self._outputs:
            return
        own = FileView.of(record, list_files(self._folder)).named()
        patterns = record.spec.outputs
        unmatched = Patterns(p for p in patterns if not any(map(Patterns([p]).match, own)))
        for name in changed_in_place(self._home, record, self._outputs, top=record.cwd):
            path = name[len(WORK) :]
            relative = path_from(record.cwd, name)
            through_link = os.path.realpath(self._folder / name) == os.path.realpath(path)
            by_full_path = self._succeeded and unmatched.match(relative)
            if relative not in own and (through_link or by_full_path):
                self._make_real_folder(os.path.dirname(path))
                self._copy_in(path, name)

    def _make_real_folder(self, folder: str) -> None:
        if folder != self._record.cwd:
            self._make_real_folder(os.path.dirname(folder))
        if os.path.islink(self._work + folder):
            os.unlink(self._work + folder)
        os.makedirs(self._work + folder, exist_ok=True)

    def _copy_in(self, path: str, name: str) -> None:
        draft = draft_beside(self._folder / name)
        with contextlib.suppress(FileNotFoundError):
            clone(path, draft)
            os.replace(draft, self._folder / name)

    def _drafts(self, manifest: Manifest) -> Iterator[tuple[str, str]]:
        record = self._record
        names = record.spec.inputs.keys() - {RESUMED}
        inputs = [os.path.normpath(f"{record.cwd}/{name}") for name in names]
        for name, entry in sorted(manifest.items(), key=lambda item: -item[1].mtime_ns):
            path = name[len(WORK) :]
            if area_of(name) != WORK or entry.kind not in (FILE, LINK, FOLDER):
                continue
            is_output = self._outputs.match(path_from(record.cwd, name))
            if not is_output and any(within(path, top) for top in inputs):
                continue  # What a job does to an input is its own affair.
            if not within(path, record.code.root) and self._is_as_seeded(name):
                continue  # Another machine may have chosen that path.
            try:
                if entry.kind == FOLDER:
                    with contextlib.suppress(FileExistsError):
                        os.makedirs(path, exist_ok=True)
                else:
                    yield self._draft_of(name, entry, is_output), path
            except OSError as problem:
                self._problems.append(problem)

    def _is_as_seeded(self, name: str) -> bool:
        seeded = stamp(self._folder / SEEDED)
        return seeded is not None and os.lstat(self._folder / name).st_ctime_ns <= seeded[0]

    def _draft_of(self, name: str, entry: FileEntry, is_output: bool) -> str:
        path = name[len(WORK) :]
        os.makedirs(os.path.dirname(path), exist_ok=True)
        draft = draft_beside(path)
        try:
            if entry.kind == LINK:
                os.symlink(entry.link or self._real_path(entry.target), draft)
            elif is_output or entry.size <= self._room:
                self._room -= 0 if is_output else entry.size
                clone(self._folder / name, draft)
            else:  # The user's folder alone keeps it.
                link_or_copy(self._folder / name, draft)
                self._moved.append(path)
        except OSError:
            remove_tree(draft)
            raise
        return draft

    def _real_path(self, name: str) -> str:
        return name[len(WORK) :] if area_of(name) == WORK else self._folder / name


def prune(work: str) -> None:
    """Delete what the job did not write. With the baseline gone, all that is left is the job's."""
    if not is_laid_out(work):
        return
    with contextlib.suppress(Error, OSError):  # What cannot be deleted stays in the baseline.
        baseline = Baseline.read(work)
        for path, found in walk(work):
            if path != f"/{BASELINE}" and baseline.is_untouched(work, path, found):
                (os.rmdir if stat.S_ISDIR(found.st_mode) else os.unlink)(work + path)
        for folder, subfolders, _ in os.walk(work, topdown=False):
            if "__pycache__" in subfolders:
                remove_tree(f"{folder}/__pycache__")
            with contextlib.suppress(OSError):
                os.rmdir(folder)
        os.unlink(f"{work}/{BASELINE}")
