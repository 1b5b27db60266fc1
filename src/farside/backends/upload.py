"""Sends a desk the files that a batch of jobs needs, and that it lacks."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache

from farside.agent.home import Home
from farside.backends.desk import Part
from farside.backends.seam import Supplies
from farside.backends.session import Session
from farside.model.attachments import is_remote, job_of
from farside.model.record import Destination, Record
from farside.model.units import format_progress
from farside.runner.files import read_json
from farside.runner.folder import RECORD

_BATCH = 2**22


def _blobs(home: Home, job: Record, known: set[str]) -> Iterator[str]:
    if f"blobs/{job.code.snapshot}" not in known:
        folders = read_json(f"{home.blobs}/{job.code.snapshot}")["folders"].values()
        yield from (e["sha256"] for files in folders for e in files.values() if "sha256" in e)
        yield job.code.snapshot
    if job.code.environment and f"blobs/{job.code.environment}" not in known:
        yield from read_json(f"{home.blobs}/{job.code.environment}")["wheels"].values()
        yield job.code.environment


@cache
def _uv_version() -> str:
    from importlib.metadata import version

    return version("uv")


class Upload:
    def __init__(self, home: Home, session: Session, progress: Callable[[str], object]) -> None:
        self._home, self._session, self._progress = home, session, progress
        self._shared: dict[str, str] = {}  # Paths here, by their names in the far home.

    def send(self, jobs: Sequence[Record], supplies: Supplies, to: Destination) -> Supplies:
        """Returns the supplies as the far side has them."""
        home, session, first = self._home, self._session, jobs[0]
        for job in {(job.code.snapshot, job.code.environment): job for job in jobs}.values():
            digests = _blobs(home, job, session.known)
            self._shared.update({f"blobs/{digest}": f"{home.blobs}/{digest}" for digest in digests})
        sources = first.spec.inputs.items()
        sent = {n: self._add_input(s) for n, s in sources if not (is_remote(s) or job_of(s))}
        buckets = any(source.startswith(("s3:", "gs:")) for _, source in sources)
        bare = to.bare and first.call and not session.remembered("has_python", first.code.version)
        uv = self._add_uv(supplies) if first.code.environment or buckets or bare else None

        shared = {name: path for name, path in self._shared.items() if name not in session.known}
        begun: dict[str, int] = {}
        if len(shared) > 8 or sum(map(os.path.getsize, shared.values())) > 2**16:
            begun = session.call("lacking", list(shared), patient=True)
            shared = {name: shared[name] for name in begun}
        own = {
            f"jobs/{job.id}/{name}": home.job(job.id) / name
            for job in jobs
            for name in sorted(os.listdir(home.job(job.id).path), key=RECORD.__eq__)
        }
        self._transfer({**shared, **own}, begun)
        session.known.update(self._shared)
        return Supplies(session.about["kit"], supplies.indexes, uv, sent)

    def _add_input(self, path: str) -> str:
        from farside.pack.data import describe

        manifest, files = describe(self._home, path, self._progress)
        self._shared.update({f"blobs/{digest}": file for digest, file in files.items()})
        return manifest

    def _add_uv(self, supplies: Supplies) -> str:
        from farside.staging.tools import uv_for

        about = self._session.about
        name = f"tools/uv-{_uv_version()}-{about['platform']}"
        if name not in self._session.known:
            if theirs := self._session.remembered("uv", _uv_version()):
                return str(theirs)
            self._shared[name] = uv_for(about["platform"], self._home, supplies.indexes)
        return f"{about['home']}/{name}"

    def _transfer(self, files: Mapping[str, str], begun: Mapping[str, int]) -> None:
        done, total = (
            sum(begun.values()),
            sum({os.stat(p).st_ino: os.path.getsize(p) for p in files.values()}.values()),
        )
        batch, size = list[Part](), 0
        for part in _parts(files, begun):
            batch.append(part)
            size += len(part.data)
            if size >= _BATCH or len(batch) >= 2000:
                self._session.call("put", batch, patient=True)
                done, batch, size = done + size, [], 0
                self._progress(
                    f"Sending to {self._session.shell.name}: {format_progress(done, total)}."
                )
        self._session.call("put", batch, patient=True)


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
