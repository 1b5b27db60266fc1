"""The board on which a machine's users tell each other what they hold and what they wait for.

It is a sticky folder of readable files. Each is live while some process holds a shared lock on it,
so a dead job's claim frees itself. Agents take turns, by a lock on the folder, to decide and write.
"""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import pwd
import stat
import time
from collections.abc import Iterator, Sequence
from typing import Any

from farside.model.errors import Error, TargetError
from farside.model.resources import Resources
from farside.node.agent.allocation import Need, Others, Pool, Reservation, Share
from farside.node.gpus import Gpu
from farside.state.files import discard, json_line

_PATIENCE = 0.2
_LARGEST = 2**20


def make_claims_folder(path: str) -> None:
    if not os.path.lexists(path):
        draft = f"{path}.{os.urandom(4).hex()}"  # So that nobody meets it before all may write.
        with contextlib.suppress(OSError):
            os.mkdir(draft)
            os.chmod(draft, 0o1777)
            if not os.path.lexists(path):
                os.rename(draft, path)
        with contextlib.suppress(OSError):
            os.rmdir(draft)
    if not os.access(f"{path}/.", os.R_OK | os.W_OK):
        raise TargetError(
            f"Claims are kept in {path}, which must be a folder that all may write to."
        )


def hold(path: str) -> int:
    """Keep a claim alive for as long as the returned descriptor is open."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o644)
    os.fchmod(descriptor, 0o644)
    fcntl.flock(descriptor, fcntl.LOCK_SH)
    return descriptor


def _told(holding: Reservation) -> dict[str, Any]:
    """Only figures and an id: names and commands are private."""
    need, (_, arrived, *_) = holding.need, holding.order
    return {
        "job": holding.job,
        "arrived": arrived,
        "cpus": holding.cpus,
        "memory": holding.memory,
        "cores": holding.share.cores,
        "cards": holding.share.gpus,
        "gpus": [str(request) for request in need.resources.gpus],
        "gpu_memory": need.gpu_memory if need.gpu_share else 0,
        "machine": [need.pool.cpus + need.pool.spare[0], need.pool.memory + need.pool.spare[1]],
    }


def _heard(told: dict[str, Any], owner: str) -> Reservation:
    cards = tuple(Gpu(str(c[0]), str(c[1]), str(c[2]), int(c[3])) for c in told["cards"])
    cpus, memory, part = float(told["cpus"]), int(told["memory"]), int(told["gpu_memory"])
    pool = Pool(float(told["machine"][0]), int(told["machine"][1]), (), cards)
    resources = Resources(cpus or None, memory or None, told["gpus"])
    need = Need(resources, pool, gpu_memory=part, gpu_share=bool(part))
    share = Share(tuple(map(int, told["cores"])), cards)
    return Reservation(
        str(told["job"])[:20], (0, int(told["arrived"])), need, cpus, memory, share, owner
    )


def _name_of(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return f"user {uid}"


class HostClaims:
    """One agent's use of it. A user's state folders on their own machine ignore each other."""

    def __init__(self, path: str, agent: str, shared: bool) -> None:
        self.path = path
        self._shared = shared
        self._line = f"{os.getuid()}-{agent}.waiting"
        self._held: dict[str, int] = {}
        self._over: list[str] = []

    @contextlib.contextmanager
    def turn(self) -> Iterator[Others | None]:
        """What the others have, which holds still meanwhile; None if one of them has the turn."""
        make_claims_folder(self.path)  # Again, in case /tmp was cleaned.
        folder, deadline = os.open(self.path, os.O_RDONLY), time.monotonic() + _PATIENCE
        try:
            while not _locked(folder) and time.monotonic() < deadline:
                time.sleep(0.002)
            if not _locked(folder):
                yield None
                return
            while self._over:  # Only now, so that our own waiting jobs keep their turn.
                self._drop(self._over.pop())
            yield self._read()
        finally:
            os.close(folder)

    def claim(self, holding: Reservation) -> str:
        """Returns the claim's path, for the job's runner to hold as well."""
        name = f"{os.getuid()}-{holding.job}"
        self._write(name, {"holding": [_told(holding)]})
        return f"{self.path}/{name}"

    def release(self, job: str) -> None:
        self._over.append(f"{os.getuid()}-{job}")

    def publish(self, waiting: Sequence[Reservation]) -> None:
        if waiting:
            self._write(self._line, {"waiting": list(map(_told, waiting))})
        else:
            self._drop(self._line)

    @property
    def unsettled(self) -> bool:
        return bool(self._over) or self._line in self._held

    def _write(self, name: str, facts: dict[str, Any]) -> None:
        if name not in self._held:
            self._held[name] = hold(f"{self.path}/{name}")
        data = json_line({**facts, "shared": self._shared})
        os.ftruncate(self._held[name], os.pwrite(self._held[name], data, 0))

    def _drop(self, name: str) -> None:
        if name in self._held:
            discard(f"{self.path}/{name}")
            os.close(self._held.pop(name))

    def _read(self) -> Others:
        others = Others([], [])
        for name in set(os.listdir(self.path)) - self._held.keys():
            # Anyone may have written anything here.
            with contextlib.suppress(OSError, ValueError, LookupError, TypeError, Error):
                uid, facts = _live_claim(f"{self.path}/{name}")
                if self._shared or facts["shared"] or uid != os.getuid():
                    for kind, found in others._asdict().items():
                        found += [_heard(told, _name_of(uid)) for told in facts.get(kind, ())]
        return others


def _locked(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _live_claim(path: str) -> tuple[int, dict[str, Any]]:
    with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
        found = os.fstat(file.fileno())
        if not stat.S_ISREG(found.st_mode) or _locked(file.fileno()):
            if found.st_uid == os.getuid():
                os.unlink(path)
            raise FileNotFoundError(path)
        return found.st_uid, dict(json.loads(file.read(_LARGEST)))
