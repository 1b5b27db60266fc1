"""What nothing uses in a state folder. It runs on the machine that has the folder."""

from __future__ import annotations

import contextlib
import glob
import json
import os
import re
import stat
from collections import Counter
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from farside.model.attachments import is_remote
from farside.model.errors import Error
from farside.model.record import Record
from farside.node.staging.venv import TOOL
from farside.node.workdir.provenance import WRITERS, jobs_named_in
from farside.state import gc_lock
from farside.state.blobs import digest_of
from farside.state.files import read_bytes, read_json, remove_tree, within, write_whole
from farside.state.groups import read_group
from farside.state.home import Home
from farside.state.job_folder import RECORD
from farside.state.job_index import DAMAGED, JobStore

BLOBS, ENVIRONMENTS, RUNTIME_BUNDLES, INPUTS = "blobs", "environments", "kits", "inputs"
LAYERS, IMAGES, DRAFTS, RECORDS = "layers", "images", "drafts", "records"
_INDEX, _TRASH, _OBJECTS = "index.jsonl", "trash-", "inputs/buckets/objects"
_FETCHED = f"{INPUTS}/web", f"{INPUTS}/git", f"{INPUTS}/buckets"
# The names that farside gives. A state folder may also have its user's `inputs` or `jobs/20240101`.
_ID = r"\d[0-9a-z]{6}[a-z]"
_OURS = rf"\.?((tree-|data-|python-)?[0-9a-f]{{16,64}}|(job|checkpoint)-{_ID})(\..+)?"


class Survey(NamedTuple):
    names: dict[str, list[str]]  # Paths from the home, by kind.
    sizes: dict[str, int]  # By kind.
    notes: list[str]


def _names(home: Home, folder: str, form: str = _OURS) -> list[str]:
    """Empty for a folder that is, or lies behind, a link: what is there may be anybody's."""
    path = f"{home.path}/{folder}"
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        if os.path.realpath(path) == f"{os.path.realpath(home.path)}/{folder}".rstrip("/"):
            return sorted(name for name in os.listdir(path) if re.fullmatch(form, name))
    return []


def _files(path: str) -> Iterator[os.stat_result]:
    with contextlib.suppress(OSError):
        if not stat.S_ISDIR((found := os.lstat(path)).st_mode):
            yield found
        else:
            for name in os.listdir(path):
                yield from _files(f"{path}/{name}")


def size_of(path: str) -> int:
    """Links are not followed."""
    return sum(found.st_size for found in _files(path))


def queue_entries_in(home: Home) -> dict[str, str]:
    """Their paths by job, whichever of the hosts that share the home has them."""
    queues = (f"{glob.escape(home.path)}/{host}/queue/*" for host in ("hosts/*", "cluster"))
    return {os.path.basename(path): path for queue in queues for path in glob.glob(queue)}


class _Uses:
    """What a home's jobs and processes need, but for the jobs that it is to be `without`."""

    def __init__(self, home: Home, without: Collection[str]) -> None:
        self._home = home
        self.jobs: set[str] = set()
        self.blobs: set[str] = set()
        self.paths: set[str] = set()  # From the home, with the folders above them.
        self.whole: dict[str, str] = {}  # Kinds of which any may be needed, and why.
        self.queue_entries: dict[str, dict[str, Any]] = {}
        self._read: set[str] = set()
        for id, path in queue_entries_in(home).items():
            self.queue_entries[id] = {}
            with contextlib.suppress(*DAMAGED):
                self.queue_entries[id] = read_json(path)["staging"] or {}
        for id in os.listdir(f"{home.path}/jobs") if os.path.isdir(f"{home.path}/jobs") else ():
            try:
                if id.partition(".")[0] not in without:
                    self._of_job(home.job(id).record(), id)
            except (Error, AttributeError, *DAMAGED):
                if os.path.lexists(home.job(id) / RECORD):
                    self.jobs.add(id)
                    why = f"job {id} cannot be read; `farside rm {id}` removes it"
                    self._keep_all(why, BLOBS, ENVIRONMENTS, INPUTS, IMAGES)
        self._of_processes()

    def _keep_all(self, why: str, *kinds: str) -> None:
        self.whole.update(dict.fromkeys(kinds, why))

    def _keep(self, *paths: object) -> None:
        for path in paths:
            if isinstance(path, str) and within(path, self._home.path):
                parts = os.path.relpath(path, self._home.path).split("/")
                self.paths.update("/".join(parts[: n + 1]) for n in range(len(parts)))

    def _listing(self, digest: str | None, field: str) -> list[Any]:
        """Keep a blob that names others. Its entries are given only once."""
        if not digest or digest in self._read:
            return []
        self._read.add(digest)
        self.blobs.add(digest)
        data = read_bytes(f"{self._home.blobs}/{digest}")
        return list(json.loads(data)[field].values()) if data else []

    def _of_job(self, job: Record, id: str) -> None:
        self.jobs.add(id)
        records = job, *self._home.job(id).patterns()
        for code in (each.code for each in records):
            for files in self._listing(code.snapshot, "folders"):
                self.blobs.update(entry["sha256"] for entry in files.values() if "sha256" in entry)
            self.blobs.update(self._listing(code.environment, "wheels"))
        sources = [path for each in records for path in each.options.get("inputs", {}).values()]
        self.blobs.update(f"data-{digest_of(os.fsencode(source))}" for source in sources)
        granted, staging = self._home.job(id).progress().granted, self.queue_entries.get(id, {})
        staged = (granted or {}).get("staged", {})
        inputs = [*staged.get("inputs", {}).values(), *staged.get("linked", ())]
        self._keep(*sources, *inputs, staged.get("environment"), staged.get("image"))
        self._keep(staging.get("kit"))
        laid_out = re.findall(r"/inputs/([0-9a-f]{64})/", "\n".join(inputs))
        for sent in (*staging.get("sent", {}).values(), *laid_out):
            self.blobs.update(digest for digest, _ in self._listing(sent, "files"))
        if staging and not granted:  # Only its agent knows what has been made for it.
            packages = job.code.environment or job.code.copied or any(map(is_remote, sources))
            kinds = [ENVIRONMENTS] * bool(packages) + [INPUTS] * bool(sources)
            self._keep_all(f"job {id} has yet to start", *kinds, *[IMAGES] * bool(job.spec.image))

    def _of_processes(self) -> None:
        """Warm interpreters, and all else that runs from an environment or a runtime bundle."""
        home = self._home
        for path in glob.glob("/proc/[0-9]*/cmdline"):
            with contextlib.suppress(OSError):
                self._keep(*os.fsdecode(read_bytes(path)).split("\0"))
        for mark in (mark for mark in gc_lock.holds_of(home).marks() if mark.live):
            self.paths.add(f"{RUNTIME_BUNDLES}/{mark.about}")
            if mark.kind == gc_lock.AGENT and not mark.here:
                self._keep_all("another host may have warm interpreters", ENVIRONMENTS)
        if _names(home, "cluster/idle", ".+"):
            self._keep_all(
                "an allocation is being kept warm", ENVIRONMENTS, RUNTIME_BUNDLES, IMAGES
            )
        if (
            self.queue_entries
        ):  # A runner goes on with the runtime bundle of the agent that started it.
            self._keep_all("a job has not ended", RUNTIME_BUNDLES)


def _unused(home: Home, uses: _Uses, runtime_bundle: str) -> dict[str, list[str]]:
    def spare(folder: str, form: str = _OURS) -> list[str]:
        paths = (f"{folder}/{name}" for name in _names(home, folder, form))
        return [path for path in paths if path not in uses.paths]

    # After a digest's dot comes its bytecode; before one, nothing but a draft.
    blobs = [n for n in _names(home, BLOBS) if n.partition(".")[0] not in uses.blobs]
    drafts = [f"{BLOBS}/{name}" for name in blobs if name.startswith(".")]
    drafts += [*spare("tools", r"\.uv-.+\.part"), *_names(home, "", _TRASH + "[0-9a-f]{12}")]
    jobs = (id for id in _names(home, "jobs", rf"{_ID}(\.\d+)?") if id not in uses.queue_entries)
    drafts += [f"jobs/{id}" for id in jobs if not os.path.lexists(home.job(id) / RECORD)]
    blobs = [f"{BLOBS}/{name}" for name in blobs if not name.startswith(".")]
    if uses.jobs and all(name.startswith(f"{BLOBS}/tree-") for name in blobs):
        blobs = []

    built = spare(ENVIRONMENTS)
    environments = [path for path in built if not os.path.exists(f"{home.path}/{path}/{TOOL}")]
    if environments or ENVIRONMENTS not in uses.paths:  # uv's cache links to all their files.
        environments += spare(ENVIRONMENTS, r"\.cache")

    inputs = [path for folder in (INPUTS, *_FETCHED) for path in spare(folder)]
    if f"{INPUTS}/web" in uses.paths:  # Its notes of what each URL gave last.
        inputs = [path for path in inputs if not re.fullmatch(rf"{INPUTS}/web/\w+\.json", path)]
    kept = (p for p in uses.paths if os.path.dirname(p) == os.path.dirname(_OBJECTS))
    linked = {found.st_ino for path in kept for found in _files(f"{home.path}/{path}")}
    for path in spare(_OBJECTS):
        inputs += [path] * linked.isdisjoint(f.st_ino for f in _files(f"{home.path}/{path}"))

    return {
        BLOBS: blobs,
        ENVIRONMENTS: environments,
        RUNTIME_BUNDLES: [
            path for path in spare(RUNTIME_BUNDLES) if path != f"{RUNTIME_BUNDLES}/{runtime_bundle}"
        ],
        INPUTS: inputs,
        LAYERS: spare(LAYERS),
        IMAGES: [path for path in spare(IMAGES) if ".sif" in path],
        DRAFTS: drafts,
        RECORDS: list(_stale_records(home, uses)),
    }


def _stale_records(home: Home, uses: _Uses) -> Iterator[str]:
    for name in _names(home, "groups", rf"{_ID}\.json"):
        with contextlib.suppress(Error, *DAMAGED):
            if uses.jobs.isdisjoint(read_group(home, name.removesuffix(".json")).jobs):
                yield f"groups/{name}"
    for folder in ("away", "watched"):
        yield from (f"{folder}/{id}" for id in _names(home, folder, _ID) if id not in uses.jobs)
    for name in _names(home, WRITERS, r"[0-9a-f]{24}\.json"):
        with contextlib.suppress(*DAMAGED):
            if uses.jobs.isdisjoint(jobs_named_in(f"{home.path}/{WRITERS}/{name}")):
                yield f"{WRITERS}/{name}"
    if not uses.jobs.issuperset(JobStore(home).indexed()):
        yield _INDEX


def _scan(
    home: Home, runtime_bundle: str, without: Collection[str]
) -> tuple[dict[str, list[str]], list[str]]:
    uses = _Uses(home, without)
    found = {kind: names for kind, names in _unused(home, uses, runtime_bundle).items() if names}
    notes = [f"all {kind} stay, since {why}" for kind, why in uses.whole.items() if kind in found]
    return {kind: names for kind, names in found.items() if kind not in uses.whole}, notes


def survey(home: Home, runtime_bundle: str, without: Collection[str] = ()) -> Survey:
    """What could go once some jobs have. `runtime_bundle` is the caller's, and stays."""
    found, notes = _scan(home, runtime_bundle, set(without))
    sizes, seen = dict.fromkeys(found, 0), Counter[tuple[int, int]]()
    for kind, names in found.items():
        for file in (f for name in names if name != _INDEX for f in _files(f"{home.path}/{name}")):
            key = file.st_dev, file.st_ino
            seen[key] += 1
            sizes[kind] += file.st_size * (seen[key] == file.st_nlink)  # Freed with its last link.
    return Survey(found, sizes, notes)


def collect(home: Home, runtime_bundle: str, agreed: Collection[str]) -> list[str]:
    """Delete those of a survey's names that are still unused, and return them.

    Submits wait only while they are moved aside, and a kill leaves nothing half there.
    """
    marks, agreed = gc_lock.holds_of(home), set(agreed)
    trash = f"{home.path}/{_TRASH}{os.urandom(6).hex()}"
    with marks.collecting() as check:
        doomed = [
            n for names in _scan(home, runtime_bundle, ())[0].values() for n in names if n in agreed
        ]
        # First those that remember what is here. On a full disk that also makes a little room.
        if any(name.startswith(f"{BLOBS}/") for name in doomed):
            for name in (name for name in _names(home, BLOBS) if name.startswith("tree-")):
                remove_tree(f"{home.blobs}/{name}")
        if doomed:
            home.note_collection()
        for number, name in enumerate(doomed):
            check()
            if name == _INDEX:
                with contextlib.suppress(OSError):
                    write_whole(f"{home.path}/{name}", JobStore(home).pruned_index())
                continue
            try:
                home.make(trash)
                os.rename(f"{home.path}/{name}", f"{trash}/{number}")
            except OSError:  # The disk is full, or that folder is on another.
                remove_tree(f"{home.path}/{name}")
    with contextlib.suppress(FileNotFoundError):  # Another collection has taken it over.
        remove_tree(trash)
    for mark in (mark for mark in marks.marks() if not mark.live):
        marks.drop(mark.name)
    return doomed
