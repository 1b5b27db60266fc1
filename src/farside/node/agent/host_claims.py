"""The claims by which a machine's users tell each other what they hold and what they wait for.

They are readable files in a sticky folder. Each is live while some process holds a shared lock on
it, so a dead job's claim frees itself. Agents take turns, by a lock on the folder, to decide and
write. Those agents may be of different releases, so the files' names and keys are fixed.
"""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import pwd
import stat
from collections.abc import Iterator, Sequence
from typing import Any

from farside.model.errors import Error, TargetError
from farside.model.resources import Resources
from farside.node.agent.shares import ARRIVAL, ForeignClaims, Need, Pool, Reservation, Share
from farside.node.gpus import Gpu
from farside.state.files import discard, json_line

_TURN_PATIENCE = 0.2  # Seconds for which an agent waits for another's turn to end.
_TURN_PAUSE = 0.002
_LARGEST_CLAIM = 2**20  # Bytes.
_LONGEST_JOB_ID = 20
_STICKY_FOR_ALL = 0o1777
_READABLE_BY_ALL = 0o644

# What reading a claim may raise. Anyone may have written anything there.
_UNREADABLE = (OSError, ValueError, LookupError, TypeError, OverflowError, RecursionError, Error)


def make_claims_folder(path: str) -> None:
    """Create the folder unless it is there. Raises `TargetError` if this user cannot use it."""
    if not os.path.lexists(path):
        draft = f"{path}.{os.urandom(4).hex()}"  # So that nobody meets it before all may write.
        with contextlib.suppress(OSError):
            os.mkdir(draft)
            os.chmod(draft, _STICKY_FOR_ALL)
            if not os.path.lexists(path):
                os.rename(draft, path)
        with contextlib.suppress(OSError):
            os.rmdir(draft)
    if not os.access(f"{path}/.", os.R_OK | os.W_OK):
        raise TargetError(
            f"Claims are kept in {path}, which must be a folder that all may write to."
        )


def hold_claim(path: str) -> int:
    """Keep a claim alive for as long as the returned descriptor is open."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, _READABLE_BY_ALL)
    os.fchmod(descriptor, _READABLE_BY_ALL)
    fcntl.flock(descriptor, fcntl.LOCK_SH)
    return descriptor


def _reservation_to_json(reservation: Reservation) -> dict[str, Any]:
    """A reservation as others see it: only figures and an id. Names and commands are private."""
    need = reservation.need
    pool = need.pool
    return {
        "job": reservation.job,
        "arrived": reservation.order[ARRIVAL],
        "cpus": reservation.cpus,
        "memory": reservation.memory,
        "cores": reservation.share.cores,
        "cards": reservation.share.gpus,
        "gpus": [str(request) for request in need.resources.gpus],
        "gpu_memory": need.gpu_memory if need.gpu_share else 0,
        "machine": [pool.cpus + pool.spare_cpus, pool.memory + pool.spare_memory],
    }


def _card_from_json(values: Sequence[Any]) -> Gpu:
    id, vendor, model, memory, *_ = values
    return Gpu(id=str(id), vendor=str(vendor), model=str(model), memory=int(memory))


def _reservation_from_json(data: dict[str, Any], owner: str) -> Reservation:
    """Another user's reservation. Each value is converted, since it may be of any type."""
    cards = tuple(_card_from_json(card) for card in data["cards"])
    cores = tuple(int(core) for core in data["cores"])
    cpus = float(data["cpus"])
    memory = int(data["memory"])
    gpu_memory = int(data["gpu_memory"])
    machine_cpus, machine_memory, *_ = data["machine"]
    need = Need(
        resources=Resources(cpus or None, memory or None, data["gpus"]),
        pool=Pool(cpus=float(machine_cpus), memory=int(machine_memory), cores=(), gpus=cards),
        gpu_memory=gpu_memory,
        gpu_share=bool(gpu_memory),
    )
    return Reservation(
        job=str(data["job"])[:_LONGEST_JOB_ID],
        order=(0, int(data["arrived"])),  # Between users, priority does not count.
        need=need,
        cpus=cpus,
        memory=memory,
        share=Share(cores=cores, gpus=cards),
        owner=owner,
    )


def _user_name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return f"user {uid}"


class HostClaims:
    """One agent's use of the claims folder.

    `shared` says that the machine is a server. On a user's own machine, the agents of that user's
    several state folders ignore each other.
    """

    def __init__(self, path: str, agent: str, shared: bool) -> None:
        self.path = path
        self._shared = shared
        self._waiting_file = f"{os.getuid()}-{agent}.waiting"
        self._held: dict[str, int] = {}  # The descriptors that keep our files live, by name.
        self._released: list[str] = []  # The names of files to delete in our next turn.

    @contextlib.contextmanager
    def turn(self) -> Iterator[ForeignClaims | None]:
        """Take the turn, and yield the claims of others, which hold still meanwhile.

        Yields None if another agent has the turn and does not end it soon.
        """
        make_claims_folder(self.path)  # Again, in case /tmp was cleaned.
        folder = os.open(self.path, os.O_RDONLY)
        try:
            if not _wait_for_lock(folder):
                yield None
                return
            while self._released:  # Only now, so that our own waiting jobs keep their turn.
                self._delete(self._released.pop())
            yield self._read_foreign()
        finally:
            os.close(folder)

    def claim(self, reservation: Reservation) -> str:
        """Write a running job's claim. Returns its path, for the job's runner to hold as well."""
        name = _claim_name(reservation.job)
        self._write(name, {"holding": [_reservation_to_json(reservation)]})
        return f"{self.path}/{name}"

    def release(self, job: str) -> None:
        """Have a job's claim deleted in this agent's next turn."""
        self._released.append(_claim_name(job))

    def publish(self, waiting: Sequence[Reservation]) -> None:
        """Tell other users what this agent's jobs wait for."""
        if waiting:
            reservations = [_reservation_to_json(each) for each in waiting]
            self._write(self._waiting_file, {"waiting": reservations})
        else:
            self._delete(self._waiting_file)

    @property
    def unsettled(self) -> bool:
        """Whether this agent needs another turn, even if none of its jobs waits."""
        return bool(self._released) or self._waiting_file in self._held

    def _write(self, name: str, contents: dict[str, Any]) -> None:
        if name not in self._held:
            self._held[name] = hold_claim(f"{self.path}/{name}")
        descriptor = self._held[name]
        written = os.pwrite(descriptor, json_line({**contents, "shared": self._shared}), 0)
        os.ftruncate(descriptor, written)

    def _delete(self, name: str) -> None:
        if name in self._held:
            discard(f"{self.path}/{name}")
            os.close(self._held.pop(name))

    def _read_foreign(self) -> ForeignClaims:
        holding: list[Reservation] = []
        waiting: list[Reservation] = []
        for name in set(os.listdir(self.path)) - self._held.keys():
            with contextlib.suppress(*_UNREADABLE):
                uid, claim = _read_live_claim(f"{self.path}/{name}")
                if self._shared or claim["shared"] or uid != os.getuid():
                    owner = _user_name(uid)
                    holding += _reservations_in(claim, "holding", owner)
                    waiting += _reservations_in(claim, "waiting", owner)
        return ForeignClaims(holding=holding, waiting=waiting)


def _claim_name(job: str) -> str:
    return f"{os.getuid()}-{job}"


def _reservations_in(claim: dict[str, Any], key: str, owner: str) -> list[Reservation]:
    return [_reservation_from_json(data, owner) for data in claim.get(key, ())]


def _try_lock(descriptor: int) -> bool:
    """Take an exclusive lock. False if anyone else has a lock on the file."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _wait_for_lock(descriptor: int) -> bool:
    """Take an exclusive lock. False if it does not come free soon."""
    from farside.model.backoff import backoff  # Runners import this module, and never wait.

    for _ in backoff(first=_TURN_PAUSE, longest=_TURN_PAUSE, deadline=_TURN_PATIENCE):
        if _try_lock(descriptor):
            return True
    return False


def _read_live_claim(path: str) -> tuple[int, dict[str, Any]]:
    """The id of a claim's owner, and its contents.

    Raises `FileNotFoundError` for one that nobody holds, which is deleted if it is this user's.
    """
    with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
        found = os.fstat(file.fileno())
        is_live = stat.S_ISREG(found.st_mode) and not _try_lock(file.fileno())
        if not is_live:
            if found.st_uid == os.getuid():
                os.unlink(path)
            raise FileNotFoundError(path)
        return found.st_uid, dict(json.loads(file.read(_LARGEST_CLAIM)))
