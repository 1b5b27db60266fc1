"""Sends an RPC server the files that a batch of jobs needs, and that it lacks."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache

from farside.backends.api import SetupResources
from farside.backends.rpc.client import RpcClient
from farside.backends.rpc.node.server import UploadPart
from farside.backends.sync.node.artifacts import (
    artifacts_of,
    input_artifacts,
    own_files,
    segments_among,
    verified,
)
from farside.model.record import Destination, Record
from farside.model.units import format_progress
from farside.state.home import Home

# One request carries about so many bytes, or so many parts.
_BATCH_SIZE = 2**22
_MOST_PARTS = 2000
# Up to so many files and bytes, sending them is quicker than asking first which are there.
_FEW_FILES = 8
_FEW_BYTES = 2**16


@cache
def _uv_version() -> str:
    from importlib.metadata import version

    return version("uv")


class Upload:
    """One submit's transfer of files to a far home.

    If it is `patient`, it waits for a machine that has stopped answering. With a `hold`, `gc` is
    kept off there until the caller lets that go.
    """

    def __init__(
        self,
        home: Home,
        session: RpcClient,
        progress: Callable[[str], object],
        *,
        patient: bool = True,
        hold: str | None = None,
    ) -> None:
        self._home = home
        self._rpc = session
        self._server = session.server(patient=patient)
        self._progress = progress
        self._hold = hold
        self._shared: dict[str, str] = {}  # Paths here, by their names in the far home.

    def send(
        self, jobs: Sequence[Record], setup_resources: SetupResources, to: Destination
    ) -> SetupResources:
        """Send the jobs' files, and uv if they need it. Returns what set-up has there."""
        uv = self._add_uv(setup_resources) if self._needs_uv(jobs[0], to) else None
        return SetupResources(
            runtime_bundle=self._rpc.about.runtime_bundle,
            indexes=setup_resources.indexes,
            uv=uv,
            sent=self.send_files(jobs),
        )

    def send_files(self, jobs: Sequence[Record]) -> dict[str, str]:
        """Send the jobs' files. Returns the manifests of the inputs that were among them."""
        manifests = None
        while manifests is None:
            manifests = self._try_to_send_files(jobs)
        return manifests

    def send_inputs(self, inputs: Mapping[str, str]) -> dict[str, str]:
        """Send inputs that come after their jobs' other files. Returns their manifests."""
        artifacts = input_artifacts(self._home, inputs, self._progress)
        self._server.put([], self._hold)  # From here on, what is there stays.
        bytes_there = self._server.lacking(list(artifacts.shared))
        self._transfer({name: artifacts.shared[name] for name in bytes_there}, bytes_there)
        return artifacts.sent

    def send_as(self, files: Mapping[str, str]) -> None:
        """Send other files, by their names in the far home. They arrive in order."""
        self._transfer(files, bytes_there={})

    def _try_to_send_files(self, jobs: Sequence[Record]) -> dict[str, str] | None:
        """Like `send_files`, but None if it went by what the far home had before a collection."""
        assumed_collection = self._rpc.about.collection
        artifacts = artifacts_of(self._home, jobs, self._progress, self._rpc.known)
        self._shared.update(artifacts.shared)
        shared = {name: path for name, path in self._shared.items() if name not in self._rpc.known}
        bytes_there: dict[str, int] = {}
        if _is_worth_asking_about(shared):
            bytes_there = self._server.lacking(list(shared))
            shared = {name: shared[name] for name in bytes_there}

        files = dict(verified(self._home, shared))
        for job in jobs:
            files.update(own_files(self._home, job))
        segment_sizes = {name: os.path.getsize(files[name]) for name in segments_among(files)}
        if segment_sizes:
            for name in self._server.link_segments(segment_sizes):
                del files[name]
        collection = self._transfer(files, bytes_there)
        if collection != assumed_collection:
            self._rpc.collected(collection)
            return None
        self._rpc.known.update(self._shared)
        return artifacts.sent

    def _needs_uv(self, job: Record, to: Destination) -> bool:
        """Whether set-up there must install a Python, the job's packages or a library of ours."""
        has_buckets = any(source.startswith(("s3:", "gs:")) for source in job.spec.inputs.values())
        lacks_python = to.bare and job.call and not self._rpc.has_python(job.code.version)
        return bool(job.code.environment or has_buckets or lacks_python or job.spec.notify)

    def _add_uv(self, setup_resources: SetupResources) -> str:
        """The path of a uv there: the machine's own, or else one that is added to the files."""
        from farside.node.staging.uv import uv_for

        about = self._rpc.about
        name = f"tools/uv-{_uv_version()}-{about.platform}"
        if name not in self._rpc.known:
            if theirs := self._rpc.find_uv(_uv_version()):
                return str(theirs)
            self._shared[name] = uv_for(about.platform, self._home, setup_resources.indexes)
        return f"{about.home}/{name}"

    def _transfer(self, files: Mapping[str, str], bytes_there: Mapping[str, int]) -> str:
        """Send files, less the bytes of each that are there. Returns the home's last collection."""
        done = sum(bytes_there.values())
        total = _size_without_repeats(files)
        batch: list[UploadPart] = []
        batch_size = 0
        for part in _parts(files, bytes_there):
            batch.append(part)
            batch_size += len(part.data)
            if batch_size >= _BATCH_SIZE or len(batch) >= _MOST_PARTS:
                self._server.put(batch, self._hold)
                done += batch_size
                batch = []
                batch_size = 0
                place = self._rpc.shell.name
                self._progress(f"Sending to {place}: {format_progress(done, total)}.")
        return self._server.put(batch, self._hold)


def _is_worth_asking_about(files: Mapping[str, str]) -> bool:
    return len(files) > _FEW_FILES or sum(map(os.path.getsize, files.values())) > _FEW_BYTES


def _size_without_repeats(files: Mapping[str, str]) -> int:
    """The bytes in some files, with those that are links to each other counted once."""
    size_by_inode = {}
    for path in files.values():
        found = os.stat(path)
        size_by_inode[found.st_ino] = found.st_size
    return sum(size_by_inode.values())


def _parts(files: Mapping[str, str], bytes_there: Mapping[str, int]) -> Iterator[UploadPart]:
    """Cut files into parts. Each has at least one, since the last makes it appear."""
    first_names: dict[tuple[int, int], str] = {}  # Jobs share functions and segments.
    for name, path in files.items():
        with open(path, "rb") as file:
            found = os.fstat(file.fileno())
            first_name = first_names.setdefault((found.st_dev, found.st_ino), name)
            if first_name != name:
                yield UploadPart(name, b"", same_as=first_name)
                continue
            last_byte = max(0, found.st_size - 1)
            start = min(bytes_there.get(name, 0), last_byte)
            file.seek(start)
            for offset in range(start, last_byte + 1, _BATCH_SIZE):
                is_last = offset + _BATCH_SIZE >= found.st_size
                yield UploadPart(name, file.read(_BATCH_SIZE), offset=offset, last=is_last)
