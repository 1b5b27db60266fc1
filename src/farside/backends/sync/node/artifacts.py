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
from farside.model.record import Record
from farside.model.units import MIB, format_progress
from farside.state.digests import digest_of_file, verified_blob
from farside.state.files import read_json, write_whole
from farside.state.gc_lock import GcLock
from farside.state.home import Home
from farside.state.job_folder import ARGUMENTS, FUNCTION, RECORD

if TYPE_CHECKING:
    from farside.state.object_store import Store

Files = Mapping[str, str]  # Paths here, by their names there.
# An object of a store: its name, its size, and where it goes; None for a zip to be unpacked.
StoredArtifact = tuple[str, int, "str | None"]

CHUNK = 8 * MIB
NEEDS = "needs.json"  # In a job's folder in a store: the shared objects that it has.


class Artifacts(NamedTuple):
    shared: dict[str, str]
    sent: dict[str, str]  # For each input that is a path of the submitter's, its manifest.


def artifacts_of(
    home: Home,
    jobs: Sequence[Record],
    progress: Callable[[str], object],
    known: Collection[str] = (),
) -> Artifacts:
    """Less the files of any snapshot or environment that is `known` to be there."""
    artifacts = Artifacts({}, {})
    for job in {(job.code.snapshot, job.code.environment): job for job in jobs}.values():
        digests = _blobs(home, job, known)
        artifacts.shared.update({f"blobs/{digest}": f"{home.blobs}/{digest}" for digest in digests})
    for name, source in jobs[0].spec.inputs.items():
        if not (is_remote(source) or job_reference(source)):
            from farside.node.staging.inputs.local import describe

            artifacts.sent[name], files = describe(home, source, progress)
            artifacts.shared.update({f"blobs/{digest}": file for digest, file in files.items()})
    return artifacts


def _blobs(home: Home, job: Record, known: Collection[str]) -> Iterator[str]:
    if f"blobs/{job.code.snapshot}" not in known:
        folders = read_json(verified_blob(f"{home.blobs}/{job.code.snapshot}"))["folders"].values()
        yield from (e["sha256"] for files in folders for e in files.values() if "sha256" in e)
        yield job.code.snapshot
    if job.code.environment and f"blobs/{job.code.environment}" not in known:
        yield from read_json(verified_blob(f"{home.blobs}/{job.code.environment}"))[
            "wheels"
        ].values()
        yield job.code.environment


def checked(home: Home, files: Files) -> Files:
    """So that a blob that is damaged here is not kept elsewhere under its digest."""
    for path in files.values():
        if os.path.dirname(path) == home.blobs:
            verified_blob(path)
    return files


def own_files(home: Home, job: Record) -> dict[str, str]:
    """The record comes last, since it makes a folder a job."""
    names = (FUNCTION, ARGUMENTS, RECORD) if job.call else (RECORD,)
    return {f"jobs/{job.id}/{name}": home.job(job.id) / name for name in names}


def zipped(files: Files, limit: float = float("inf")) -> bytes | None:
    """None as soon as it is clear that they take more than `limit` bytes."""
    with zipfile.ZipFile(data := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, path in files.items():
            if data.tell() + os.path.getsize(path) / 20 > limit:
                return None
            with open(path, "rb") as file, archive.open(name, "w") as entry:
                shutil.copyfileobj(file, entry)
    return data.getvalue() if data.tell() <= limit else None


def gc_lock_in(store: Store, place: str = "the store") -> GcLock:
    return GcLock(
        place,
        lambda: list(store.sizes("holds")),
        lambda name: store.put(f"holds/{name}", b"\n"),
        lambda name: store.delete(f"holds/{name}"),
    )


class ArtifactUploader:
    """Puts files in a store under their digests: large ones singly, small ones in zips.

    It is made and used within `holds_in(store).submitting()`, and the files then stay for as long
    as a job that they were `kept_for`.
    """

    def __init__(self, store: Store, progress: Callable[[str], object]) -> None:
        self._store, self._progress = store, progress
        self._digests: dict[int, str] = {}  # By inode: the jobs of a `map` share their function.
        self._there = store.sizes("blobs")

    def ship(self, files: Files) -> list[StoredArtifact]:
        sizes = {name: os.path.getsize(path) for name, path in files.items()}
        small = [name for name in sorted(files) if sizes[name] < MIB]
        # An edit then changes one or two zips, of a few MiB each.
        count = 2 ** (sum(sizes[name] for name in small) // CHUNK).bit_length()
        groups: dict[int, dict[str, str]] = {}
        for name in small:
            groups.setdefault(int(_digest(name)[:8], 16) % count, {})[name] = files[name]
        stored_artifacts, done, total = list[StoredArtifact](), 0, sum(sizes.values())
        for group in groups.values():
            key = f"{_digest(*group)}.zip"
            if key not in self._there:
                self._put(key, zipped(group) or b"")
            stored_artifacts.append((f"blobs/{key}", self._there[key], None))
            done += sum(sizes[name] for name in group)
            self._progress(f"Sending to the store: {format_progress(done, total)}.")
        for name in files.keys() - small:
            key = name[6:] if name.startswith("blobs/") else self._digest_of(files[name])
            if key not in self._there:
                self._put(key, files[name])
            stored_artifacts.append((f"blobs/{key}", sizes[name], name))
            done += sizes[name]
            self._progress(f"Sending to the store: {format_progress(done, total)}.")
        return stored_artifacts

    def ship_own(self, home: Home, job: Record) -> list[StoredArtifact]:
        """They go when the job is removed; all but a large function, which a `map` shares."""
        files = own_files(home, job)
        del files[f"jobs/{job.id}/{RECORD}"]  # Its order has that.
        sizes = {name: os.path.getsize(path) for name, path in files.items()}
        shared = {n: files.pop(n) for n in sizes if n.endswith(FUNCTION) and sizes[n] >= MIB}
        for name, path in files.items():
            self._store.put(name, path)
        return [*self.ship(shared), *((name, sizes[name], name) for name in files)]

    def kept_for(self, job: str, stored_artifacts: Sequence[StoredArtifact], *others: str) -> None:
        keys = [key for key, _, _ in stored_artifacts if key.startswith("blobs/")]
        self._store.put(f"jobs/{job}/{NEEDS}", json.dumps([*keys, *others]).encode())

    def _put(self, key: str, source: bytes | str) -> None:
        self._store.put(f"blobs/{key}", source)
        self._there[key] = len(source) if isinstance(source, bytes) else os.path.getsize(source)

    def _digest_of(self, path: str) -> str:
        if (inode := os.stat(path).st_ino) not in self._digests:
            self._digests[inode] = digest_of_file(path)
        return self._digests[inode]


def _digest(*names: str) -> str:
    return hashlib.sha256("\n".join(names).encode()).hexdigest()


def chunks(
    read: Callable[[str, int, int], bytes | None], name: str, size: int, offset: int = 0
) -> Iterator[bytes]:
    """A far file up to its known size. Raises `FileNotFoundError` if it has less."""
    while offset < size:
        if not (data := read(name, offset, min(CHUNK, size - offset))):
            raise FileNotFoundError(name)
        offset += len(data)
        yield data


def unload(store: Store, stored_artifacts: Sequence[StoredArtifact], home: Home) -> None:
    for key, size, name in stored_artifacts:
        try:
            if name is None:
                data = b"".join(chunks(store.read, key, size))
                unzip(data, home.path)
            elif not os.path.exists(path := f"{home.path}/{name}"):
                home.make(os.path.dirname(path))
                write_whole(path, chunks(store.read, key, size))
        except FileNotFoundError:
            raise TargetError(f"The store no longer has {key}; submit the job again.") from None


def unzip(data: bytes, folder: str) -> None:
    """What is there already stays: a name stands for its contents, and may be in use."""
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        for name in archive.namelist():
            if not os.path.exists(path := f"{folder}/{name}"):
                os.makedirs(os.path.dirname(path), exist_ok=True)
                write_whole(path, [archive.read(name)])
