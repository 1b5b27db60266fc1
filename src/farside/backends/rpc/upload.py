"""Sends an RPC server the files that a batch of jobs needs, and that it lacks."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache

from farside.backends.api import SetupResources
from farside.backends.rpc.client import RpcClient
from farside.backends.rpc.node.server import Part
from farside.backends.sync.node.artifacts import artifacts_of, checked, own_files
from farside.model.record import Destination, Record
from farside.model.units import format_progress
from farside.state.home import Home

_BATCH = 2**22


@cache
def _uv_version() -> str:
    from importlib.metadata import version

    return version("uv")


class Upload:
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
        self._session = session
        self._server = session.server(patient=patient)
        self._progress = progress
        self._hold = hold
        self._shared: dict[str, str] = {}  # Paths here, by their names in the far home.

    def send(
        self, jobs: Sequence[Record], setup_resources: SetupResources, to: Destination
    ) -> SetupResources:
        """Returns the supplies as the far side has them."""
        session, first = self._session, jobs[0]
        buckets = any(source.startswith(("s3:", "gs:")) for source in first.spec.inputs.values())
        bare = to.bare and first.call and not session.has_python(first.code.version)
        needed = first.code.environment or buckets or bare or first.spec.notify
        uv = self._add_uv(setup_resources) if needed else None
        return SetupResources(
            session.about.runtime_bundle, setup_resources.indexes, uv, self.send_files(jobs)
        )

    def send_files(self, jobs: Sequence[Record]) -> dict[str, str]:
        """Returns the manifests of the inputs that were among them."""
        while (sent := self._send_files(jobs)) is None:
            pass
        return sent

    def _send_files(self, jobs: Sequence[Record]) -> dict[str, str] | None:
        """None if it went by what the far home had before a collection."""
        session = self._session
        assumed = session.about.collection
        artifacts = artifacts_of(self._home, jobs, self._progress, session.known)
        self._shared.update(artifacts.shared)
        shared = {name: path for name, path in self._shared.items() if name not in session.known}
        begun: dict[str, int] = {}
        if len(shared) > 8 or sum(map(os.path.getsize, shared.values())) > 2**16:
            begun = self._server.lacking(list(shared))
            shared = {name: shared[name] for name in begun}
        own = {name: path for job in jobs for name, path in own_files(self._home, job).items()}
        if (collection := self._transfer({**checked(self._home, shared), **own}, begun)) != assumed:
            session.collected(collection)
            return None
        session.known.update(self._shared)
        return artifacts.sent

    def send_as(self, files: Mapping[str, str]) -> None:
        """Send other files, by their names in the far home. They arrive in order."""
        self._transfer(files, {})

    def _add_uv(self, setup_resources: SetupResources) -> str:
        from farside.node.staging.uv import uv_for

        about = self._session.about
        name = f"tools/uv-{_uv_version()}-{about.platform}"
        if name not in self._session.known:
            if theirs := self._session.find_uv(_uv_version()):
                return str(theirs)
            self._shared[name] = uv_for(about.platform, self._home, setup_resources.indexes)
        return f"{about.home}/{name}"

    def _transfer(self, files: Mapping[str, str], begun: Mapping[str, int]) -> str:
        done, total = (
            sum(begun.values()),
            sum({os.stat(p).st_ino: os.path.getsize(p) for p in files.values()}.values()),
        )
        batch, size = list[Part](), 0
        for part in _parts(files, begun):
            batch.append(part)
            size += len(part.data)
            if size >= _BATCH or len(batch) >= 2000:
                self._server.put(batch, self._hold)
                done, batch, size = done + size, [], 0
                self._progress(
                    f"Sending to {self._session.shell.name}: {format_progress(done, total)}."
                )
        return self._server.put(batch, self._hold)


def _parts(files: Mapping[str, str], begun: Mapping[str, int]) -> Iterator[Part]:
    seen: dict[tuple[int, int], str] = {}  # The jobs of a `map` share their function's file.
    for name, path in files.items():
        with open(path, "rb") as file:
            found = os.fstat(file.fileno())
            if (same := seen.setdefault((found.st_dev, found.st_ino), name)) != name:
                yield Part(name, b"", same_as=same)
                continue
            start = file.seek(min(begun.get(name, 0), max(0, found.st_size - 1)))
            for offset in range(start, found.st_size or 1, _BATCH):
                yield Part(name, file.read(_BATCH), offset, offset + _BATCH >= found.st_size)
