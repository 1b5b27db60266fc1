"""Lists a job's files and brings them to this machine, from any target."""

from __future__ import annotations

import itertools
import math
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence

from farside.client.console import Relay, say
from farside.client.handle import Handle
from farside.client.links import keep_links
from farside.model.errors import Error, SpecError
from farside.model.status import State
from farside.model.units import count_of, format_progress
from farside.node.workdir.archive import Archive
from farside.node.workdir.in_place import written_in_place
from farside.node.workdir.manifest import REMOVED, Manifest
from farside.node.workdir.placing import Placer
from farside.node.workdir.stream import FilePart, FileRequest, receive
from farside.node.workdir.view import SHOWN_AS, FileView, Selection
from farside.state.files import draft_beside, within
from farside.state.job_folder import CHECKPOINT, OUTPUTS, WORK

_ABOVE = "_parent"  # Stands for `..` in a download.


def view_of(handle: Handle, *, everything: bool = True) -> FileView:
    """The job's files. Without `everything`, what a local job wrote in place is not looked for."""
    manifest = handle.backend.files(handle.id)
    if everything:
        manifest = {**written_in_place(handle.home.path, handle.record), **manifest}
    return FileView.of(handle.record, manifest)


def select(
    handle: Handle, paths: Sequence[str] | None, checkpoint: bool
) -> tuple[FileView, Selection]:
    """The files that some patterns match, and those of the checkpoint; by default, the outputs."""
    view = view_of(handle, everything=paths is not None)
    if paths is None:
        return view, view.checkpoint_dir if checkpoint else view.outputs()
    if "" in paths:
        raise SpecError("A path is empty; give a pattern, or '.' for all files.")
    selection, unmatched = view.matching(paths)
    if unmatched and unmatched != ["."]:
        raise SpecError(
            f"Job {handle.id} has no file that matches {unmatched[0]!r}; "
            f"`farside files {handle.id}` lists its files."
        )
    return view, {**view.checkpoint_dir, **selection} if checkpoint else selection


def download(
    handle: Handle, dest: str, paths: Sequence[str] | None, checkpoint: bool, relay: Relay
) -> list[str]:
    """Copy some of a job's files into a folder, and return the paths of the copies."""
    succeeded = handle.status().state == State.SUCCEEDED
    view, selection = select(handle, paths, checkpoint)
    destinations = {_below(dest, path): name for path, name in selection.items()}
    links = keep_links(destinations, dest, view.work, view.links(WORK))
    for area, files in ((OUTPUTS, view.output_dir), (CHECKPOINT, view.checkpoint_dir)):
        for folder in (dest, *(f"{dest}/{name}" for name in SHOWN_AS[area])):
            links.update(keep_links(destinations, folder, files, view.links(area)))
    _check_inside([*destinations, *links], dest)
    # It was asked for by name, so it takes the place of what another job's download left.
    placer = Placer(
        handle.home.path, handle.record, succeeded=succeeded, others_until=math.inf, beside=True
    )
    _place(handle, view.manifest, destinations, links, placer, relay)
    return placer.placed


def bring_home(handle: Handle, relay: Relay) -> None:
    """Put the outputs of a job that has ended where a plain run would have left them."""
    assert handle.final is not None
    record = handle.record
    folder = f"{record.cwd}/outputs"
    is_new = not os.path.exists(folder)
    placer = Placer(handle.home.path, record, succeeded=handle.final.state == State.SUCCEEDED)
    try:
        view = view_of(handle, everything=False)
        destinations = {f"{folder}/{path}": name for path, name in view.output_dir.items()}
        links = keep_links(destinations, folder, view.output_dir, view.links(OUTPUTS))
        _check_inside([*destinations, *links], folder)
        removed = []
        if record.code.copied:  # A local job has put these in place itself.
            named = {f"{record.cwd}/{path}": name for path, name in view.named().items()}
            links.update(keep_links(named, record.cwd, view.work, view.links(WORK)))
            destinations = {**named, **destinations}
            removed = [f"{record.cwd}/{path}" for path in view.removed_outputs()]
        _place(handle, view.manifest, destinations, links, placer, relay, removed)
        if is_new and record.code.copied and view.output_dir:
            with open(f"{folder}/.farsideignore", "w") as file:
                file.write("*\n")  # Or the next job would carry them.
    except (Error, OSError) as problem:
        handle.unfetched = True
        say(f"{str(problem).rstrip('.')}. All are kept; `farside get {handle.id}` fetches them.")
    if copies := [os.path.relpath(path) for path in placer.placed]:
        listed = ", ".join(copies if len(copies) <= 3 else [*copies[:3], "…"])
        relay.say(f"fetched {count_of(len(copies), 'output')}: {listed}")


def copy_as_input(handle: Handle, path: str, folder: str) -> None:
    """Make a new folder with what the input `job:JOB/PATH` stands for."""
    view = view_of(handle, everything=bool(path))
    selection = view.as_input(path)
    if path and not selection:
        raise SpecError(f"inputs: job {handle.id} has no file {path!r}.")
    os.mkdir(folder)
    destinations = {f"{folder}/{each}": name for each, name in selection.items()}
    for draft, destination in _drafts(handle, view.manifest, destinations, Relay()):
        os.replace(draft, destination)


def copy_as_archive(handle: Handle, folder: str) -> None:
    """Make a new folder with all of a job's files, for a job that resumes from it."""
    manifest = {n: entry for n, entry in view_of(handle).manifest.items() if entry.kind != REMOVED}
    archive = Archive(folder, manifest, handle.record.cwd)
    archive.fill(_parts(handle, manifest, archive.names(), Relay()))


def _below(dest: str, path: str) -> str:
    if path.startswith("../"):
        path = "/".join(_ABOVE if part == ".." else part for part in path.split("/"))
    return os.path.join(dest, path)


def _check_inside(destinations: Iterable[str], folder: str) -> None:
    top = os.path.realpath(folder)
    for parent, path in {_parent_of(path): path for path in destinations}.items():
        if not within(os.path.realpath(parent), top):
            name = os.path.relpath(path, folder)
            raise Error(f"{name!r} would land outside {folder}, so nothing was fetched")


def _place(
    handle: Handle,
    manifest: Manifest,
    destinations: Selection,
    links: dict[str, str],
    placer: Placer,
    relay: Relay,
    removed: Sequence[str] = (),
) -> None:
    obstacles = {parent: _file_in_the_way(parent) for parent in set(map(_parent_of, destinations))}
    free = {path: name for path, name in destinations.items() if not obstacles[_parent_of(path)]}
    try:
        placer.place(itertools.chain(_drafts(handle, manifest, free, relay), _link_drafts(links)))
        if removed and len(free) == len(destinations):
            placer.remove(removed)
    finally:
        order = {path: number for number, path in enumerate(destinations)}
        placer.placed.sort(key=lambda path: order.get(path, len(order)))
        for sentence in placer.report(os.getcwd()):
            say(sentence)  # Even with --quiet: the file is not what its user would take it for.
    if obstacle := next(filter(None, obstacles.values()), None):
        left_out = count_of(len(destinations) - len(free), "file")
        raise Error(
            f"Left out {left_out}, since {os.path.relpath(obstacle)} is a file here and a folder "
            "in the job; move it, or fetch into another folder"
        )


def _link_drafts(links: dict[str, str]) -> Iterator[tuple[str, str]]:
    for path, text in links.items():
        os.makedirs(os.path.dirname(path), exist_ok=True)
        draft = draft_beside(path)
        os.symlink(text, draft)
        yield draft, path


def _parent_of(path: str) -> str:
    return path.rpartition("/")[0]


def _file_in_the_way(folder: str) -> str | None:
    """The file that keeps a folder from being made, if there is one."""
    while folder and not os.path.lexists(folder):
        folder = os.path.dirname(folder)
    return folder if os.path.isfile(folder) else None


def _drafts(
    handle: Handle, manifest: Manifest, destinations: Mapping[str, str], relay: Relay
) -> Iterator[tuple[str, str]]:
    """Fetch each file once, and yield a draft for each of its destinations."""
    wanted: dict[str, list[str]] = {}
    for destination, name in destinations.items():
        wanted.setdefault(name, []).append(destination)
    lacking = set(wanted)
    parts = _parts(handle, manifest, list(wanted), relay)
    for name, draft in receive(parts, manifest, lambda name: wanted[name][0]):
        lacking.discard(name)
        first, *others = wanted[name]
        for other in others:  # A link gave it another path.
            os.makedirs(os.path.dirname(other), exist_ok=True)
            yield shutil.copy2(draft, draft_beside(other)), other
        yield draft, first
    if not lacking:
        return
    path = os.path.relpath(wanted[min(lacking)][0])
    if handle.final:
        raise Error(f"{count_of(len(lacking), 'file')} could not be read, such as {path}")
    relay.say(
        f"Left out {count_of(len(lacking), 'file')} that the job was changing, such as {path}"
    )


def _parts(
    handle: Handle, manifest: Manifest, names: Sequence[str], relay: Relay
) -> Iterator[FilePart]:
    total = sum(manifest[name].size for name in names)
    done = told = 0
    asked = set(names)
    for part in handle.backend.fetch(handle.id, [FileRequest(name) for name in names]):
        if part.name not in asked:
            raise Error(f"The target of job {handle.id} sent a file that was not asked for")
        done += len(part.data or b"")
        if done - told > total / 1000:
            told = done
            relay.progress(f"Fetching files: {format_progress(done, total)}.")
        yield part
    relay.end_progress()
