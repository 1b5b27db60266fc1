"""Gives ready jobs to allocations that are kept warm, and the rest to sbatch as arrays."""

from __future__ import annotations

import contextlib
import os
import re
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from farside.agent.entry import Entry
from farside.agent.home import Home
from farside.agent.ticket import Ticket
from farside.backends.slurm.handover import Handover, batch_folder, listed
from farside.backends.slurm.script import megabytes
from farside.backends.slurm.site import UNTRACKED, ask, configuration
from farside.model.errors import TargetError, Unreachable
from farside.runner.files import discard, remove_tree, write_json, write_whole

_AT_A_LIMIT = r"\w*(Max|Grp)Submit\w*|temporarily un\w+"
_PAUSE = 2.0  # The least seconds between tries at a limit.


class _Limit(NamedTuple):
    name: str
    met: float
    room: int  # How many to try at once.
    full: bool


def kind_of(job: Entry) -> str:
    """Equal for jobs that could have each other's allocation."""
    assert job.request is not None
    return f"{job.request['kind']}-{job.progress.resources(job.record.spec).memory}"


class Feeder:
    def __init__(self, home: Home) -> None:
        self._home = home
        self._largest_array: int | None = None
        self._limits: dict[str, _Limit] = {}  # By kind.

    def try_again(self) -> None:
        """Something has changed, so there may be room."""
        self._limits = {kind: limit._replace(full=False) for kind, limit in self._limits.items()}

    def why_held(self, job: Entry) -> str:
        if limit := self._limits.get(kind_of(job)):
            return (
                f"Waiting for room: the cluster limits how many jobs may be queued ({limit.name})."
            )
        if job.record.parallel:
            return f"Waiting for its turn in a group that runs {job.record.parallel} at a time."
        return "Being handed to Slurm."

    def feed(
        self, jobs: Sequence[Entry], running: list[str | None]
    ) -> Iterator[tuple[Entry, str | None]]:
        """Yields each job that was handed over, or refused and why. `running` are groups' ids."""
        lots: dict[tuple[str, str | None], list[Entry]] = {}
        for job in jobs:
            lots.setdefault((kind_of(job), job.record.group), []).append(job)
        for (kind, group), lot in lots.items():
            while lot:
                parallel, busy = lot[0].record.parallel, running.count(group)
                # An array holds its own elements to `parallel`, but knows nothing of another's.
                room = parallel - busy if parallel and busy else len(lot)
                if limit := self._limits.get(kind):
                    soon = limit.full or time.monotonic() < limit.met + _PAUSE
                    room = 0 if soon else min(room, limit.room)
                if room <= 0:
                    break
                if len(lot) == 1 and self._give_to_idle(lot[0], kind):
                    count, problem = 1, None
                else:
                    count, problem = self._submit_some(lot[:room], kind)
                running += [group] * count
                yield from ((job, problem) for job in lot[:count])
                lot = lot[count:]
            if not lot:
                self._limits.pop(kind, None)

    def _handover(self, job: Entry, batch: str, element: int, *, warm: bool) -> Handover:
        assert job.staged is not None
        return Handover(job.progress.attempt, batch, element, warm, job.staged._asdict())

    def _give_to_idle(self, job: Entry, kind: str) -> bool:
        folder, needs = f"{self._home.cluster}/idle", job.record.spec.timeout
        for name in (name for name in listed(folder) if name.startswith(f"{kind}_")):
            _, batch, element, ends, half_way = name.split("_")
            if time.time() > (float(ends) - needs - 30 if needs else float(half_way)):
                continue
            handover = self._handover(job, batch, int(element), warm=True)
            if not handover.write(job.folder):
                return True
            with contextlib.suppress(FileNotFoundError):
                os.rename(f"{folder}/{name}", f"{folder}/{batch}_{element}_{job.record.id}")
                return True
            discard(handover.path(job.folder))
        return False

    def _submit_some(self, jobs: list[Entry], kind: str) -> tuple[int, str | None]:
        """How many from the front were dealt with, and why they were refused if they were."""
        environment = Ticket.read(self._home.ticket(jobs[0].record.id)).public_environment()
        if len(jobs) > 1 and self._largest_array is None:
            with contextlib.suppress(TargetError):
                config = configuration(environment)
                limits = re.findall(r"max_array_tasks=(\d+)", config.get("SchedulerParameters", ""))
                self._largest_array = max(1, min(map(int, [config["MaxArraySize"], *limits])))
        jobs = jobs[: self._largest_array or 1000]
        while jobs:
            try:
                self._submit(jobs, environment)
                return len(jobs), None
            except TargetError as problem:
                if not (limit := re.search(_AT_A_LIMIT, str(problem))):
                    return len(jobs), str(problem)
                jobs = jobs[: len(jobs) // 2]
                self._limits[kind] = _Limit(limit[0], time.monotonic(), max(1, len(jobs)), not jobs)
        return 0, None

    def _submit(self, jobs: list[Entry], environment: dict[str, str]) -> None:
        batch, first, array = os.urandom(5).hex(), jobs[0], len(jobs) > 1
        self._home.make(folder := batch_folder(self._home, batch))
        write_json(f"{folder}/jobs", [job.record.id for job in jobs])
        handovers = [(job, self._handover(job, batch, n, warm=False)) for n, job in enumerate(jobs)]
        written = [
            handover.path(job.folder) for job, handover in handovers if handover.write(job.folder)
        ]
        if not written:  # Another login node's agent was first.
            return
        name = re.sub(r"[^\w-]+", "_", first.record.name, flags=re.ASCII)[:40]
        words = ["sbatch", "--parsable", f"--job-name={name}.{batch}", f"--chdir={folder}"]
        words.append(f"--output={folder.replace('%', '%%')}/{'%a' if array else 0}.log")
        if array:
            at_once = f"%{first.record.parallel}" if first.record.parallel else ""
            words.append(f"--array=0-{len(jobs) - 1}{at_once}")
        if first.progress.overrides and first.pool.memory < UNTRACKED:
            resources = first.need.resources
            words.append(f"--mem={megabytes(resources.memory_limit or resources.memory or 0)}")
        assert first.request is not None
        write_whole(f"{folder}/script", [first.request["script"].encode()])
        try:
            said = ask([*words, f"{folder}/script", batch], environment)
            for id in re.findall(r"(?m)^(\d+)(?:;.*)?$", said)[
                -1:
            ]:  # A site may print notices too.
                write_whole(f"{folder}/id", [(id + "_{element}" * array).encode()])
        except Unreachable:
            pass  # It may have arrived. The next listings will tell.
        except TargetError:
            for path in (*written, folder):
                remove_tree(path)
            raise
