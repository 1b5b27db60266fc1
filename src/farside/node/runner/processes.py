"""The processes of a job, as Linux shows them. Elsewhere the process group stands for them."""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
from collections.abc import Iterable
from typing import NamedTuple

from farside.node.machine import LINUX
from farside.state.files import read_bytes

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_TICKS = os.sysconf("SC_CLK_TCK")
_prctl = ctypes.CDLL(None).prctl if LINUX else None


def adopt_orphans(adopt: bool = True) -> None:
    """Become the parent of every descendant that loses its own, so that none can slip away."""
    if _prctl:
        _prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(adopt), 0, 0, 0)


def die_with_parent() -> None:
    if _prctl:
        _prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL), 0, 0, 0)


class Process(NamedTuple):
    pid: int
    parent: int
    session: int
    cpu_seconds: float  # With that of the children it has waited for.
    dead: bool


def read_proc(pid: int | str, name: str) -> bytes:
    """A file of /proc/PID, or nothing if the process has gone or is not ours to see."""
    try:
        return read_bytes(f"/proc/{pid}/{name}")
    except PermissionError:
        return b""


def all_pids() -> set[int]:
    return {int(name) for name in os.listdir("/proc") if name.isdigit()} if LINUX else set()


def _look(pids: Iterable[int]) -> list[Process]:
    found = []
    for pid in pids:
        if stat := read_proc(pid, "stat").rpartition(b")")[2].split():
            seconds = sum(map(int, stat[11:15])) / _TICKS
            dead = stat[0] == b"Z" and stat[17] == b"1"  # Threads can outlive the first.
            found.append(Process(pid, int(stat[1]), int(stat[3]), seconds, dead))
    return found


def _below(roots: Iterable[int], processes: list[Process]) -> list[Process]:
    children: dict[int, list[Process]] = {}
    for process in processes:
        children.setdefault(process.parent, []).append(process)
    found = [child for root in roots for child in children.pop(root, ())]
    for process in found:
        found += children.pop(process.pid, ())
    return found


def descendants() -> list[Process]:
    """Every process below this one."""
    return _below([os.getpid()], _look(all_pids()))


class Family:
    """`descendants`, cheap enough to ask often: a stranger stays one, so it is read only once."""

    def __init__(self) -> None:
        self._foreign_users: set[int] = set()

    def members(self) -> list[Process]:
        pids = all_pids()
        self._foreign_users &= pids
        seen = _look(pids - self._foreign_users)
        # A process whose parent ended during the look may yet turn out to be ours.
        known = {0, *self._foreign_users, *(process.pid for process in seen)}
        unsure = [process for process in seen if process.parent not in known]
        unsure += _below([process.pid for process in unsure], seen)
        ours = _below([os.getpid()], seen)
        self._foreign_users |= {process.pid for process in {*seen} - {*ours} - {*unsure}}
        return ours


def orphans(session: int | None, mark: bytes) -> list[int]:
    """What a killed runner left: its session, all with `mark` in their environment, and theirs."""
    processes = [process for process in _look(all_pids()) if not process.dead]
    roots = [
        process.pid
        for process in processes
        if process.session == session or mark in read_proc(process.pid, "environ").split(b"\0")
    ]
    return [*roots, *(process.pid for process in _below(roots, processes))]


def send(pids: Iterable[int], number: int) -> None:
    """Signal each process (a negative id is a group) that is still there and may be signalled."""
    for pid in pids:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)
