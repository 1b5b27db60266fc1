"""Finds and deletes what nothing uses in a state folder. It runs on the machine that has it."""

from __future__ import annotations

import contextlib
import glob
import json
import os
import re
import stat
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

from farside.model.attachments import VALUE_PATH, is_remote, job_reference
from farside.model.errors import Error
from farside.model.record import Code, Record
from farside.node.staging.inputs.jobs import cache_entry
from farside.node.staging.venv import TOOL
from farside.node.workdir.provenance import WRITERS, jobs_named_in
from farside.state import gc_lock
from farside.state.blobs import digest_of
from farside.state.cache_index import CACHE, CacheIndex
from farside.state.delivery import Delivery
from farside.state.files import read_bytes, read_json, remove_tree, within, write_whole
from farside.state.groups import read_group
from farside.state.home import SCRATCH_LINK, Home
from farside.state.job_folder import RECORD, is_segment
from farside.state.job_index import RECORD_ERRORS, JobStore
from farside.state.segments import SEGMENTS

# The kinds of garbage. All but the last two are also folders of the home.
BLOBS = "blobs"
ENVIRONMENTS = "environments"
RUNTIME_BUNDLES = "kits"
INPUTS = "inputs"
LAYERS = "layers"
IMAGES = "images"
DRAFTS = "drafts"
RECORDS = "records"

_INDEX = "index.jsonl"
_TRASH = "trash-"
_TREE_CACHE = "tree-"  # Begins the name of a blob that remembers a project's last snapshot.
_WEB_INPUTS = f"{INPUTS}/web"
_BUCKET_INPUTS = f"{INPUTS}/buckets"
_BUCKET_OBJECTS = f"{_BUCKET_INPUTS}/objects"
_INPUT_FOLDERS = INPUTS, _WEB_INPUTS, f"{INPUTS}/git", _BUCKET_INPUTS

# The names that farside gives. A state folder may also have its user's `inputs` or `jobs/20240101`.
_ID = r"\d[0-9a-z]{6}[a-z]"
_OWN_NAME = rf"\.?((tree-|data-|python-)?[0-9a-f]{{16,64}}|(job|checkpoint)-{_ID})(\..+)?"


class Survey(NamedTuple):
    """What could be deleted from one place, with notes on what has to stay."""

    names: dict[str, list[str]]  # Paths from the home, by kind.
    sizes: dict[str, int]  # By kind.
    notes: list[str]


def _names_in(home: Home, folder: str, pattern: str = _OWN_NAME) -> list[str]:
    """The names in a folder of the home that match a pattern.

    Empty for a folder that is, or lies behind, a link: what is there may be anybody's. The link to
    the home's own folder on scratch is the exception.
    """
    path = f"{home.path}/{folder}"
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        path_without_links = f"{os.path.realpath(home.path)}/{folder}".rstrip("/")
        if within(folder, SCRATCH_LINK):
            path_without_links = home.bulk + folder.removeprefix(SCRATCH_LINK)
        if os.path.realpath(path) == path_without_links:
            return sorted(name for name in os.listdir(path) if re.fullmatch(pattern, name))
    return []


def _file_stats(path: str, *, with_segments: bool = True) -> Iterator[os.stat_result]:
    """The `lstat` of a file, or of every file below a folder."""
    with contextlib.suppress(OSError):
        found = os.lstat(path)
        if stat.S_ISDIR(found.st_mode):
            for name in os.listdir(path):
                if with_segments or not is_segment(name):
                    yield from _file_stats(f"{path}/{name}", with_segments=with_segments)
        else:
            yield found


def size_without_segments(path: str) -> int:
    """The bytes in a job's folder, less those that jobs may share. Links are not followed."""
    return sum(file.st_size for file in _file_stats(path, with_segments=False))


def segment_sizes(home: Home, newest_first: Sequence[str]) -> dict[str, int]:
    """By job, the bytes of its segments. Each counts only for the newest job that has it.

    Jobs are removed from the oldest on, so that is the one whose removal frees the room.
    """
    sizes = dict.fromkeys(newest_first, 0)
    counted: set[int] = set()
    for id in newest_first:
        folder = home.job(id)
        for name in folder.segments():
            for file in _file_stats(folder / name):
                if file.st_ino not in counted:
                    counted.add(file.st_ino)
                    sizes[id] += file.st_size
    return sizes


def queue_entries_in(home: Home) -> dict[str, str]:
    """The path of each job's queue entry, whichever of the hosts that share the home has it."""
    entries = {}
    for host in ("hosts/*", "cluster"):
        for path in glob.glob(f"{glob.escape(home.path)}/{host}/queue/*"):
            entries[os.path.basename(path)] = path
    return entries


def _staging_in(queue_entry: str) -> dict[str, Any]:
    """The stored fields of a queue entry's `Staging`. Empty if it has none, or cannot be read."""
    try:
        return read_json(queue_entry)["staging"] or {}
    except RECORD_ERRORS:
        return {}


class _InUse:
    """What a home's jobs and processes need, leaving out the jobs in `without`."""

    def __init__(self, home: Home, without: Collection[str]) -> None:
        self._home = home
        self._bulk = home.bulk
        self._listings_read: set[str] = set()
        self.jobs: set[str] = set()
        self.blobs: set[str] = set()
        self.paths: set[str] = set()  # From the home, with the folders above them.
        self.whole_kinds: dict[str, str] = {}  # Kinds of which any may be needed, and why.
        # Every job that has a queue entry, with that entry's staging.
        self.queued = {id: _staging_in(path) for id, path in queue_entries_in(home).items()}
        self._mark_jobs(without)
        self._mark_processes()

    def _keep_kinds(self, why: str, *kinds: str) -> None:
        self.whole_kinds.update(dict.fromkeys(kinds, why))

    def _keep_paths(self, *paths: object) -> None:
        """Keep each value that is a path in the home, with the folders above it."""
        for path in paths:
            if not isinstance(path, str):
                continue
            if self._bulk != self._home.path and within(path, self._bulk):
                path = self._home.scratch_link + path.removeprefix(self._bulk)
            if within(path, self._home.path):
                parts = os.path.relpath(path, self._home.path).split("/")
                for depth in range(1, len(parts) + 1):
                    self.paths.add("/".join(parts[:depth]))

    def _keep_listing(self, digest: str | None, field: str) -> list[Any]:
        """Keep a blob that names others, and return its entries unless it was read before."""
        if not digest or digest in self._listings_read:
            return []
        self._listings_read.add(digest)
        self.blobs.add(digest)
        data = read_bytes(f"{self._home.blobs}/{digest}")
        return list(json.loads(data)[field].values()) if data else []

    def _mark_jobs(self, without: Collection[str]) -> None:
        home = self._home
        if not os.path.isdir(f"{home.path}/jobs"):
            return
        for id in os.listdir(f"{home.path}/jobs"):
            if id.partition(".")[0] in without:  # ID.NODE is one host's part of the job ID.
                continue
            try:
                self._mark_job(id, home.job(id).record())
            except (Error, AttributeError, *RECORD_ERRORS):
                if os.path.lexists(home.job(id) / RECORD):
                    self.jobs.add(id)
                    why = f"job {id} cannot be read; `farside rm {id}` removes it"
                    self._keep_kinds(why, BLOBS, ENVIRONMENTS, INPUTS, IMAGES)

    def _mark_job(self, id: str, job: Record) -> None:
        self.jobs.add(id)
        folder = self._home.job(id)
        sources: list[str] = []
        for record in (job, *folder.trial_templates()):  # With the jobs that this one will make.
            self._mark_code(record.code)
            sources += record.options.get("inputs", {}).values()
        for source in sources:  # The cache of each input's digests.
            self.blobs.add(f"data-{digest_of(os.fsencode(source))}")
        self._keep_paths(*sources)

        granted = folder.progress().granted or {}
        staging = self.queued.get(id, {})
        self._mark_staged(staging, granted.get("staged", {}))
        if id in self.queued:
            self._mark_values(sources)
        if job.external and (id in self.queued or self._home.is_away(id)):
            delivery = Delivery.read(folder) or Delivery()
            self._keep_paths(*delivery.inputs.values())
            self._mark_staged({"sent": delivery.sent}, {})
        if staging and not granted:  # Only its agent knows what has been made for it.
            self._keep_kinds(f"job {id} has yet to start", *_kinds_staged_for(job, sources))

    def _mark_values(self, sources: Sequence[str]) -> None:
        """Keep the cached copies of values. A runner makes those, so no grant names them."""
        for job, path in filter(None, map(job_reference, sources)):
            if path == VALUE_PATH:
                for is_linked in (False, True):
                    self._keep_paths(cache_entry(self._home, job, path, is_linked=is_linked))

    def _mark_code(self, code: Code) -> None:
        for files in self._keep_listing(code.snapshot, "folders"):
            self.blobs.update(entry["sha256"] for entry in files.values() if "sha256" in entry)
        self.blobs.update(self._keep_listing(code.environment, "wheels"))

    def _mark_staged(self, staging: dict[str, Any], staged: dict[str, Any]) -> None:
        """Keep what the stored fields of a job's `Staging` and `Staged` name."""
        inputs = [*staged.get("inputs", {}).values(), *staged.get("linked", ())]
        self._keep_paths(*inputs, staged.get("environment"), staged.get("image"))
        self._keep_paths(staging.get("kit"))
        # An input that was sent is laid out in a folder that has its listing's digest as a name.
        laid_out = re.findall(r"/inputs/([0-9a-f]{64})/", "\n".join(inputs))
        for listing in (*staging.get("sent", {}).values(), *laid_out):
            self.blobs.update(digest for digest, _ in self._keep_listing(listing, "files"))

    def _mark_processes(self) -> None:
        """Keep the environments and runtime bundles that processes, such as warm ones, run from."""
        for path in glob.glob("/proc/[0-9]*/cmdline"):
            with contextlib.suppress(OSError):
                self._keep_paths(*os.fsdecode(read_bytes(path)).split("\0"))
        for mark in gc_lock.gc_lock_of(self._home).marks():
            if not mark.live:
                continue
            self.paths.add(f"{RUNTIME_BUNDLES}/{mark.about}")
            if mark.kind == gc_lock.AGENT and not mark.here:
                self._keep_kinds("another host may have warm interpreters", ENVIRONMENTS)
        if _names_in(self._home, "cluster/idle", ".+"):
            why = "an allocation is being kept warm"
            self._keep_kinds(why, ENVIRONMENTS, RUNTIME_BUNDLES, IMAGES)
        # A runner goes on with the runtime bundle of the agent that started it.
        if self.queued:
            self._keep_kinds("a job has not ended", RUNTIME_BUNDLES)


def _kinds_staged_for(job: Record, sources: Sequence[str]) -> list[str]:
    """The kinds of thing that staging may make for a job whose inputs have these sources."""
    kinds = []
    if job.code.environment or job.code.copied or any(map(is_remote, sources)):
        kinds.append(ENVIRONMENTS)
    if sources:
        kinds.append(INPUTS)
    if job.spec.image:
        kinds.append(IMAGES)
    return kinds


class _Unused:
    """Lists what a home has beside what is in use, as paths from the home."""

    def __init__(self, home: Home, in_use: _InUse) -> None:
        self._home = home
        self._in_use = in_use
        # What follows a digest's dot is its bytecode. A name that begins with a dot is a draft.
        self._blob_names = [
            name for name in _names_in(home, BLOBS) if name.partition(".")[0] not in in_use.blobs
        ]

    def by_kind(self, own_bundle: str) -> dict[str, list[str]]:
        """Every kind's paths. `own_bundle` is the runtime bundle of the caller, and stays."""
        own_path = f"{RUNTIME_BUNDLES}/{own_bundle}"
        tops = ["", f"{SCRATCH_LINK}/"]  # Where the caches lie.
        images = [path for top in tops for path in self._in(top + IMAGES)]
        return {
            BLOBS: self._blobs(),
            ENVIRONMENTS: [path for top in tops for path in self._environments(top)],
            RUNTIME_BUNDLES: [path for path in self._in(RUNTIME_BUNDLES) if path != own_path],
            INPUTS: [path for top in tops for path in self._inputs(top)],
            LAYERS: self._in(LAYERS),
            IMAGES: [path for path in images if ".sif" in path or ".sqsh" in path],
            DRAFTS: self._drafts(),
            RECORDS: list(self._records()),
        }

    def _in(self, folder: str, pattern: str = _OWN_NAME) -> list[str]:
        """The unused paths in one folder."""
        paths = (f"{folder}/{name}" for name in _names_in(self._home, folder, pattern))
        return [path for path in paths if path not in self._in_use.paths]

    def _inodes(self, path: str) -> Iterator[int]:
        return (file.st_ino for file in _file_stats(f"{self._home.path}/{path}"))

    def _blobs(self) -> list[str]:
        names = [name for name in self._blob_names if not name.startswith(".")]
        has_only_caches = all(name.startswith(_TREE_CACHE) for name in names)
        if self._in_use.jobs and has_only_caches:
            return []
        return [f"{BLOBS}/{name}" for name in names]

    def _environments(self, top: str) -> list[str]:
        home = self._home.path
        folder = top + ENVIRONMENTS
        paths = [path for path in self._in(folder) if not os.path.exists(f"{home}/{path}/{TOOL}")]
        is_any_in_use = folder in self._in_use.paths
        if paths or not is_any_in_use:  # uv's cache links to all their files.
            paths += self._in(folder, r"\.cache")
        return paths

    def _inputs(self, top: str) -> list[str]:
        paths = [path for folder in _INPUT_FOLDERS for path in self._in(top + folder)]
        web = top + _WEB_INPUTS
        if web in self._in_use.paths:  # Keep its notes of what each URL gave last.
            paths = [path for path in paths if not re.fullmatch(rf"{web}/\w+\.json", path)]

        # An object from a bucket stays while an input in use has a hard link to it.
        linked: set[int] = set()
        for path in self._in_use.paths:
            if os.path.dirname(path) == top + _BUCKET_INPUTS:
                linked.update(self._inodes(path))
        for path in self._in(top + _BUCKET_OBJECTS):
            if linked.isdisjoint(self._inodes(path)):
                paths.append(path)
        return paths

    def _drafts(self) -> list[str]:
        """What was half written or half removed."""
        home = self._home
        paths = [f"{BLOBS}/{name}" for name in self._blob_names if name.startswith(".")]
        paths += self._in("tools", r"\.uv-.+\.part")
        paths += _names_in(home, "", _TRASH + "[0-9a-f]{12}")
        for id in _names_in(home, "jobs", rf"{_ID}(\.\d+)?"):
            if id not in self._in_use.queued and not os.path.lexists(home.job(id) / RECORD):
                paths.append(f"jobs/{id}")
        return paths

    def _records(self) -> Iterator[str]:
        """The files that are only about jobs that are gone, and the index if it lists any."""
        home = self._home
        jobs = self._in_use.jobs
        for name in _names_in(home, "groups", rf"{_ID}\.json"):
            with contextlib.suppress(Error, *RECORD_ERRORS):
                if jobs.isdisjoint(read_group(home, name.removesuffix(".json")).jobs):
                    yield f"groups/{name}"
        for folder in ("away", "watched", "held"):
            for id in _names_in(home, folder, _ID):
                if id not in jobs:
                    yield f"{folder}/{id}"
        for name in _names_in(home, WRITERS, r"[0-9a-f]{24}\.json"):
            with contextlib.suppress(*RECORD_ERRORS):
                if jobs.isdisjoint(jobs_named_in(f"{home.path}/{WRITERS}/{name}")):
                    yield f"{WRITERS}/{name}"
        yield from self._cache_entries()
        yield from self._segments()
        if not jobs.issuperset(JobStore(home).indexed()):
            yield _INDEX

    def _segments(self) -> Iterator[str]:
        """The segments to which no job has a link, or their folder if it has no other."""
        for fingerprint in _names_in(self._home, SEGMENTS, "[0-9a-f]{32}"):
            folder = f"{SEGMENTS}/{fingerprint}"
            names = _names_in(self._home, folder, ".+")
            paths = [f"{folder}/{name}" for name in names]
            unused = [path for path in paths if self._has_one_link(path)]
            yield from [folder] if unused == paths else unused

    def _has_one_link(self, path: str) -> bool:
        return all(file.st_nlink == 1 for file in _file_stats(f"{self._home.path}/{path}"))

    def _cache_entries(self) -> Iterator[str]:
        """The cache's entries for jobs that are gone, or their folder if it has no other."""
        index = CacheIndex(self._home)
        for digest in _names_in(self._home, CACHE, "[0-9a-f]{16,64}"):
            with contextlib.suppress(OSError):
                entries = index.entries(digest)
                unused = [entry for entry in entries if entry.job not in self._in_use.jobs]
                if unused == entries:
                    yield f"{CACHE}/{digest}"
                else:
                    yield from (f"{CACHE}/{digest}/{entry.number}" for entry in unused)


def _scan(
    home: Home, runtime_bundle: str, without: Collection[str]
) -> tuple[dict[str, list[str]], list[str]]:
    """The paths that may be deleted by kind, and a note for each kind that stays as a whole."""
    in_use = _InUse(home, without)
    unused = _Unused(home, in_use).by_kind(runtime_bundle)
    deletable = {
        kind: names for kind, names in unused.items() if names and kind not in in_use.whole_kinds
    }
    notes = [
        f"all {kind} stay, since {why}" for kind, why in in_use.whole_kinds.items() if unused[kind]
    ]
    return deletable, notes


def _bytes_freed(home: Home, names_by_kind: dict[str, list[str]]) -> dict[str, int]:
    """What deleting these paths would free, by kind. A file is freed with its last link."""
    sizes = dict.fromkeys(names_by_kind, 0)
    links_seen = Counter[tuple[int, int]]()
    for kind, names in names_by_kind.items():
        for name in names:
            if name == _INDEX:  # It is pruned, not deleted.
                continue
            for file in _file_stats(f"{home.path}/{name}"):
                identity = file.st_dev, file.st_ino
                links_seen[identity] += 1
                if links_seen[identity] == file.st_nlink:
                    sizes[kind] += file.st_size
    return sizes


def survey(home: Home, runtime_bundle: str, without: Collection[str] = ()) -> Survey:
    """What could be deleted once the jobs in `without` have been.

    `runtime_bundle` is the caller's, and stays.
    """
    names, notes = _scan(home, runtime_bundle, set(without))
    return Survey(names=names, sizes=_bytes_freed(home, names), notes=notes)


def collect(home: Home, runtime_bundle: str, agreed: Collection[str]) -> list[str]:
    """Delete those of a survey's names that are still unused, and return them.

    Submits wait only while they are moved aside, and a kill leaves nothing half there.
    """
    lock = gc_lock.gc_lock_of(home)
    agreed = set(agreed)
    trash = f"{home.path}/{_TRASH}{os.urandom(6).hex()}"
    with lock.collecting() as check_lock:
        unused, _ = _scan(home, runtime_bundle, without=())
        to_delete = [name for names in unused.values() for name in names if name in agreed]
        _invalidate_caches(home, to_delete)
        for number, name in enumerate(to_delete):
            check_lock()
            if name == _INDEX:
                _prune_index(home)
            else:
                _move_to_trash(home, name, trash, number)
    with contextlib.suppress(FileNotFoundError):  # Another collection has taken it over.
        remove_tree(trash)
    for mark in lock.marks():
        if not mark.live:
            lock.drop(mark.name)
    return to_delete


def _invalidate_caches(home: Home, to_delete: Sequence[str]) -> None:
    """Drop whatever remembers that these paths are here, before any of them goes.

    On a full disk that also makes a little room.
    """
    if any(name.startswith(f"{BLOBS}/") for name in to_delete):
        for name in _names_in(home, BLOBS):
            if name.startswith(_TREE_CACHE):
                remove_tree(f"{home.blobs}/{name}")
    if to_delete:
        home.note_collection()


def _prune_index(home: Home) -> None:
    with contextlib.suppress(OSError):
        write_whole(f"{home.path}/{_INDEX}", JobStore(home).pruned_index())


def _move_to_trash(home: Home, name: str, trash: str, number: int) -> None:
    """Move a path into the trash under a number, or delete it in place where that fails."""
    try:
        home.make(trash)
        os.rename(f"{home.path}/{name}", f"{trash}/{number}")
    except OSError:  # The disk is full, or that folder is on another.
        remove_tree(f"{home.path}/{name}")
