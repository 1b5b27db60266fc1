"""What becomes of a job's own directory once no attempt is to follow."""

from __future__ import annotations

import contextlib
import os
import stat
from collections.abc import Iterator
from typing import NamedTuple

from farside.model.errors import Error
from farside.model.interaction import NOTEBOOKS
from farside.model.record import Record
from farside.model.units import count_of
from farside.node.workdir.baseline import BASELINE, Baseline, is_laid_out, walk
from farside.node.workdir.inputs import evict_damaged
from farside.node.workdir.local_ending import LocalEnding
from farside.node.workdir.scan import list_files, take_inventory
from farside.node.workdir.view import FileView, unmatched_patterns
from farside.state.files import remove_tree, write_json
from farside.state.job_folder import DELETED, EPHEMERAL, HAS_GUESTS, WORK, JobFolder

_MOST_SHOWN = 3  # Paths in one sentence.


class Remark(NamedTuple):
    """A sentence for a job's log."""

    text: str
    is_urgent: bool = False  # Whether it tells what became of the user's own files.


def close_directory(home: str, folder: JobFolder, *, succeeded: bool) -> Iterator[Remark]:
    """Put a local job's files in place, and clear away what the job did not write.

    Safe to repeat.
    """
    work = folder / WORK
    if not is_laid_out(work):
        return
    try:
        record = folder.record()
        if record.spec.inputs:
            evict_damaged(home, work)
        if not record.code.copied:
            for text in LocalEnding(home, folder, record, succeeded).run():
                yield Remark(text, is_urgent=True)
        view = FileView.of(record, list_files(folder))
        if record.code.copied:
            _record_deletions(folder, record, view)
        if folder.is_on_scratch:
            take_inventory(folder)
        yield from map(Remark, _remarks(record, view, may_be_purged=folder.is_on_scratch))
    except (Error, OSError) as problem:
        cure = f"`farside get {os.path.basename(folder.path)} --all` fetches them"
        text = f"Its files could not all be put in place ({problem}); {cure}."
        yield Remark(text, is_urgent=True)
    # A machine that passes keeps them for its last save, and jobs that this one submitted use them.
    if not os.path.exists(folder / EPHEMERAL) and not os.path.exists(folder / HAS_GUESTS):
        prune(work)


def _record_deletions(folder: JobFolder, record: Record, view: FileView) -> None:
    """Store the names of the outputs that the job deleted, which only the baseline tells."""
    names = [f"{WORK}{record.cwd}/{path}" for path in view.removed_outputs()]
    if names:
        write_json(folder / DELETED, {"names": names})


def _remarks(record: Record, view: FileView, *, may_be_purged: bool) -> Iterator[str]:
    """Sentences on how the job's files differ from what its `outputs` led the user to expect."""
    for pattern in unmatched_patterns(record.spec.outputs, view.outputs()):
        if record.interaction and pattern == NOTEBOOKS:  # The user did not ask for it.
            continue
        yield f"The outputs pattern {pattern!r} matched no file that the job wrote."
    named = view.named()
    for path in sorted(named.keys() & view.output_dir.keys()):
        if named[path] != view.output_dir[path]:
            yield f"The output folder has a {path!r} too, and that one is the output."
    others = [path for path in view.work if path not in named]
    if others and record.code.copied:
        shown = ", ".join(others[:_MOST_SHOWN])
        if len(others) > _MOST_SHOWN:
            shown += ", …"
        them = "it" if len(others) == 1 else "them"
        until = ", until the site purges its scratch" if may_be_purged else ""
        yield (
            f"The job wrote {count_of(len(others), 'file')} that `outputs` does not name "
            f"({shown}); `farside get {record.id} --all` fetches {them}{until}."
        )


def prune(work: str) -> None:
    """Delete what the job did not write. With the baseline gone, all that is left is the job's."""
    if not is_laid_out(work):
        return
    with contextlib.suppress(Error, OSError):  # What cannot be deleted stays in the baseline.
        baseline = Baseline.read(work)
        for path, found in walk(work):
            if path == f"/{BASELINE}" or not baseline.is_untouched(work, path, found):
                continue
            if stat.S_ISDIR(found.st_mode):
                os.rmdir(work + path)
            else:
                os.unlink(work + path)
        for folder, subfolders, _ in os.walk(work, topdown=False):
            if "__pycache__" in subfolders:
                remove_tree(f"{folder}/__pycache__")
            with contextlib.suppress(OSError):  # It is not empty.
                os.rmdir(folder)
        os.unlink(f"{work}/{BASELINE}")
