"""The files that a batch of jobs needs on another machine, and how they cross a store."""

from __future__ import annotations

import hashlib
import io
import json
import os
import shutil
import zipfile
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from farside.model.attachments import is_remote, job_reference
from farside.model.errors import TargetError
from farside.model.record import Code, Record
from farside.model.units import MIB, format_progress
from farside.state.digests import digest_of_file, verified_blob
from farside.state.files import read_json, write_whole
from farside.state.gc_lock import GcLock
from farside.state.home import Home
from farside.state.job_folder import FUNCTION, RECORD, is_segment

if TYPE_CHECKING:
    from farside.state.object_store import Store

Files = Mapping[str, str]  # Paths here, by their names there.
# An object of a store: its name, its size, and where it goes; None for a zip to be unpacked.
StoredArtifact = tuple[str, int, "str | None"]

CHUNK = 8 * MIB
NEEDS = "needs.json"  # In a job's folder in a store: the shared objects that it has.
DELIVERY_NEEDS = "delivery-needs.json"  # Likewise, those that came with its delivery.

_SMALL = MIB  # A smaller file goes into a zip with others.
_BEST_COMPRESSION = 20  # A zip is not expected to shrink a file by more than this factor.


class Artifacts(NamedTuple):
    """The files that the jobs of a batch have in common."""

    shared: dict[str, str]  # Paths here, by their names in a far home.
    sent: dict[str, str]  # For each input that is a path of the submitter's, its manifest.


def artifacts_of(
    home: Home,
    jobs: Sequence[Record],
    progress: Callable[[str], object],
    known: Collection[str] = (),
) -> Artifacts:
    """The blobs of some jobs' code, environments and local inputs.

    Those of any snapshot or environment that is `known` to be there are left out.
    """
    shared = {}
    one_job_for_each_code = {(job.code.snapshot, job.code.environment): job for job in jobs}
    for job in one_job_for_each_code.values():
        for digest in _blobs_of(home, job.code, known):
            shared[f"blobs/{digest}"] = f"{home.blobs}/{digest}"
    paths = {
        name: source
        for name, source in jobs[0].spec.inputs.items()
        if not (is_remote(source) or job_reference(source))
    }
    inputs = input_artifacts(home, paths, progress)
    return Artifacts(shared={**shared, **inputs.shared}, sent=inputs.sent)


def input_artifacts(
    home: Home, inputs: Mapping[str, str], progress: Callable[[str], object]
) -> Artifacts:
    """The blobs of some inputs, which are given as paths of this machine by their names."""
    shared = {}
    sent = {}
    for name, source in inputs.items():
        from farside.node.staging.inputs.local import describe

        manifest, files = describe(home, source, progress)
        sent[name] = manifest
        for digest, path in files.items():
            shared[f"blobs/{digest}"] = path
    return Artifacts(shared=shared, sent=sent)


def _blobs_of(home: Home, code: Code, known: Collection[str]) -> Iterator[str]:
    """The digests of a snapshot and of an environment, each after those of the files it lists."""
    if f"blobs/{code.snapshot}" not in known:
        snapshot = read_json(verified_blob(f"{home.blobs}/{code.snapshot}"))
        for files in snapshot["folders"].values():
            yield from (entry["sha256"] for entry in files.values() if "sha256" in entry)
        yield code.snapshot
    if code.environment and f"blobs/{code.environment}" not in known:
        environment = read_json(verified_blob(f"{home.blobs}/{code.environment}"))
        yield from environment["wheels"].values()
        yield code.environment


def verified(home: Home, files: Files) -> Files:
    """Verify the blobs among some files, and return all the files.

    A blob that is damaged here must not be kept elsewhere under its digest.
    """
    for path in files.values():
        if os.path.dirname(path) == home.blobs:
            verified_blob(path)
    return files


def own_files(home: Home, job: Record) -> dict[str, str]:
    """The files of a job's own folder. The record comes last, since it makes a folder a job."""
    folder = home.job(job.id)
    names = [*folder.pickle_files(), RECORD] if job.call else [RECORD]
    return {f"jobs/{job.id}/{name}": folder / name for name in names}


def segments_among(files: Files) -> list[str]:
    """The names of those of some jobs' own files that are segments."""
    return [name for name in files if is_segment(os.path.basename(name))]


def zipped(files: Files, limit: float = float("inf")) -> bytes | None:
    """A zip of some files. None as soon as it is clear that it takes more than `limit` bytes."""
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, path in files.items():
            if data.tell() + os.path.getsize(path) / _BEST_COMPRESSION > limit:
                return None
            with open(path, "rb") as file, archive.open(name, "w") as entry:
                shutil.copyfileobj(file, entry)
    return data.getvalue() if data.tell() <= limit else None


def gc_lock_in(store: Store, place: str = "the store") -> GcLock:
    """The lock by which submits to a store and its collections exclude each other."""
    return GcLock(
        place,
        lambda: list(store.sizes("holds")),
        lambda name: store.put(f"holds/{name}", b"\n"),
        lambda name: store.delete(f"holds/{name}"),
    )


class ArtifactUploader:
    """Puts files in a store under their digests: large ones singly, small ones in zips.

    It is made and used within `gc_lock_in(store).submitting()`, and the files then stay for as long
    as a job that they were `record_needs`.
    """

    def __init__(self, store: Store, progress: Callable[[str], object]) -> None:
        self._store = store
        self._progress = progress
        self._digests: dict[int, str] = {}  # By inode: the jobs of a `map` share their function.
        self._stored_sizes = store.sizes("blobs")

    def upload(self, files: Files) -> list[StoredArtifact]:
        """Store those of the files that the store lacks, and return the objects that hold all."""
        sizes = {name: os.path.getsize(path) for name, path in files.items()}
        small = {name: files[name] for name in sorted(files) if sizes[name] < _SMALL}
        stored: list[StoredArtifact] = []
        done = 0
        total = sum(sizes.values())
        for group in _group_for_zips(small, sizes):
            key = f"{_digest(*group)}.zip"
            if key not in self._stored_sizes:
                self._put(key, zipped(group) or b"")
            stored.append((f"blobs/{key}", self._stored_sizes[key], None))
            done += sum(sizes[name] for name in group)
            self._report(done, total)
        for name in files.keys() - small.keys():
            key = self._key_of(name, files[name])
            if key not in self._stored_sizes:
                self._put(key, files[name])
            stored.append((f"blobs/{key}", sizes[name], name))
            done += sizes[name]
            self._report(done, total)
        return stored

    def upload_own(self, home: Home, job: Record) -> list[StoredArtifact]:
        """Store a job's own files, and return the objects that hold them.

        They go when the job is removed; all but its segments, which other jobs may have, and a
        large function of 0.1.0's, which a `map` shares.
        """
        files = own_files(home, job)
        del files[f"jobs/{job.id}/{RECORD}"]  # Its order has that.
        shared = {}
        own: list[StoredArtifact] = []
        for name, path in files.items():
            size = os.path.getsize(path)
            if is_segment(os.path.basename(name)):
                key = _digest(os.path.basename(name))  # Its name stands for its contents.
                if key not in self._stored_sizes:
                    self._put(key, path)
                own.append((f"blobs/{key}", size, name))
            elif name.endswith(FUNCTION) and size >= _SMALL:
                shared[name] = path
            else:
                self._store.put(name, path)
                own.append((name, size, name))
        return [*self.upload(shared), *own]

    def record_needs(
        self,
        job: str,
        stored_artifacts: Sequence[StoredArtifact],
        *others: str,
        listed_in: str = NEEDS,
    ) -> None:
        """List in the store the shared objects that a job needs, so that `gc` leaves them."""
        keys = [key for key, _, _ in stored_artifacts if key.startswith("blobs/")]
        self._store.put(f"jobs/{job}/{listed_in}", json.dumps([*keys, *others]).encode())

    def _report(self, done: int, total: int) -> None:
        self._progress(f"Sending to the store: {format_progress(done, total)}.")

    def _put(self, key: str, source: bytes | str) -> None:
        """Store a blob, given as its contents or as a path."""
        self._store.put(f"blobs/{key}", source)
        size = len(source) if isinstance(source, bytes) else os.path.getsize(source)
        self._stored_sizes[key] = size

    def _key_of(self, name: str, path: str) -> str:
        """The digest of a large file. A blob's name has that already."""
        if name.startswith("blobs/"):
            return name.removeprefix("blobs/")
        inode = os.stat(path).st_ino
        if inode not in self._digests:
            self._digests[inode] = digest_of_file(path)
        return self._digests[inode]


def _group_for_zips(files: Files, sizes: Mapping[str, int]) -> list[dict[str, str]]:
    """Deal files out by their names, so that an edit changes one or two zips of a few MiB each."""
    whole_chunks = sum(sizes[name] for name in files) // CHUNK
    group_count = 2 ** whole_chunks.bit_length()  # A power of two, which seldom changes.
    groups: dict[int, dict[str, str]] = {}
    for name, path in files.items():
        number = int(_digest(name)[:8], 16) % group_count
        groups.setdefault(number, {})[name] = path
    return list(groups.values())


def _digest(*names: str) -> str:
    return hashlib.sha256("\n".join(names).encode()).hexdigest()


def chunks(
    read: Callable[[str, int, int], bytes | None], name: str, size: int, offset: int = 0
) -> Iterator[bytes]:
    """A far file in pieces, up to its known size. Raises `FileNotFoundError` if it has less."""
    while offset < size:
        data = read(name, offset, min(CHUNK, size - offset))
        if not data:
            raise FileNotFoundError(name)
        offset += len(data)
        yield data


def download_artifacts(
    store: Store, stored_artifacts: Sequence[StoredArtifact], home: Home
) -> None:
    """Fetch a job's artifacts from a store into a home."""
    for key, size, name in stored_artifacts:
        try:
            if name is None:
                unzip(b"".join(chunks(store.read, key, size)), home.path)
                continue
            path = f"{home.path}/{name}"
            if os.path.exists(path):
                continue
            home.make(os.path.dirname(path))
            if is_segment(os.path.basename(name)):
                from farside.state import segments

                segments.store(home, path, chunks(store.read, key, size), size)
            else:
                write_whole(path, chunks(store.read, key, size))
        except FileNotFoundError:
            raise TargetError(f"The store no longer has {key}; submit the job again.") from None


def unzip(data: bytes, folder: str) -> None:
    """Unpack the files that a folder lacks. A name stands for its contents, and may be in use."""
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        for name in archive.namelist():
            path = f"{folder}/{name}"
            if not os.path.exists(path):
                os.makedirs(os.path.dirname(path), exist_ok=True)
                write_whole(path, [archive.read(name)])
