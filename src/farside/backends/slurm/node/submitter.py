"""Gives ready jobs to allocations that are kept warm, and the rest to sbatch as arrays."""

from __future__ import annotations

import contextlib
import os
import re
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor, Future
from typing import NamedTuple

from farside.backends.slurm.node.assignment import Assignment, batch_folder, listed
from farside.backends.slurm.node.sbatch_script import megabytes
from farside.backends.slurm.node.site import UNTRACKED, ask
from farside.model.errors import TargetError, Unreachable
from farside.node.agent.queue_entry import QueueEntry
from farside.node.agent.queued_job import QueuedJob
from farside.state.files import discard, remove_tree, write_json, write_whole
from farside.state.home import Home

_AT_A_LIMIT = r"\w*(Max|Grp)Submit\w*|temporarily un\w+|queue full"
_PAUSE = 2.0  # The least seconds between tries at a limit.
_PATIENCE = 180.0  # While the controller's queue is full, sbatch itself tries for 120 seconds.


class _Limit(NamedTuple):
    name: str
    after: float  # When to try again.
    room: int  # How many to try at once.
    full: bool


class Submit(NamedTuple):
    """One run of sbatch."""

    batch: str
    kind: str
    jobs: list[QueuedJob]
    written: list[str]  # The assignments that are this batch's.
    answer: Future[None]


def kind_of(job: QueuedJob) -> str:
    """Equal for jobs that could have each other's allocation."""
    assert job.request is not None
    return f"{job.request['kind']}-{job.progress.resources(job.record.spec).memory}"


class BatchSubmitter:
    """sbatch can take minutes, so `asker` runs it, for one batch at a time."""

    def __init__(self, home: Home, asker: Executor) -> None:
        self._home, self._asker = home, asker
        self.submit: Submit | None = None  # Until `conclude`.
        self._limits: dict[str, _Limit] = {}  # By kind.

    def try_again(self) -> None:
        """Something has changed, so there may be room."""
        self._limits = {kind: limit._replace(full=False) for kind, limit in self._limits.items()}

    def why_held(self, job: QueuedJob) -> str:
        if limit := self._limits.get(kind_of(job)):
            return (
                f"Waiting for room: the cluster limits how many jobs may be queued ({limit.name})."
            )
        if job.record.parallel and not self.submit:
            return f"Waiting for its turn in a group that runs {job.record.parallel} at a time."
        return "Being handed to Slurm."

    def feed(
        self,
        jobs: Sequence[QueuedJob],
        running: list[str | None],
        isolated: Callable[[str], contextlib.AbstractContextManager[None]],
    ) -> Iterator[QueuedJob]:
        """Yields each job that is handed over, up to the first submit. `running` are groups."""
        lots: dict[tuple[str, str | None], list[QueuedJob]] = {}
        for job in jobs:
            lots.setdefault((kind_of(job), job.record.group), []).append(job)
        for (kind, group), lot in lots.items():
            first, busy = lot[0], running.count(group)
            assert first.request is not None
            room = first.request.get("largest_array", 1000)
            # An array holds its own elements to `parallel`, but knows nothing of another's.
            if first.record.parallel and busy:
                room = min(room, first.record.parallel - busy)
            if limit := self._limits.get(kind):
                soon = limit.full or time.monotonic() < limit.after
                room = 0 if soon else min(room, limit.room)
            handed: list[QueuedJob] = []
            with isolated(first.record.id):
                if room > 0 and (len(lot) > 1 or not self._give_to_idle(first, kind)):
                    self.submit = self._submit(lot[:room], kind)
                handed = lot[: max(0, room)]
            running += [group] * len(handed)
            yield from handed
            if self.submit:
                return

    def conclude(self, unsent: Iterable[QueuedJob]) -> tuple[list[QueuedJob], str | None]:
        """Once sbatch is done: the jobs that Slurm did not take, and why if it never will."""
        assert self.submit is not None
        (batch, kind, jobs, written, answer), self.submit = self.submit, None
        try:
            answer.result()
        except Unreachable:
            pass  # It may have arrived. The next listings will tell.
        except (TargetError, OSError) as problem:
            for path in (*written, batch_folder(self._home, batch)):
                remove_tree(path)
            if not (limit := re.search(_AT_A_LIMIT, str(problem))):
                return jobs, str(problem)
            half = len(jobs) // 2
            after = 0 if half else time.monotonic() + _PAUSE
            self._limits[kind] = _Limit(limit[0], after, max(1, half), not half)
            return jobs, None
        if kind in self._limits and kind not in map(kind_of, unsent):
            del self._limits[kind]
        return [], None

    def _assignment(self, job: QueuedJob, batch: str, element: int, *, warm: bool) -> Assignment:
        assert job.staged is not None
        return Assignment(job.progress.attempt, batch, element, warm, job.staged._asdict())

    def _give_to_idle(self, job: QueuedJob, kind: str) -> bool:
        folder, needs = f"{self._home.cluster}/idle", job.record.spec.timeout
        for name in (name for name in listed(folder) if name.startswith(f"{kind}_")):
            _, batch, element, ends, half_way = name.split("_")
            if time.time() > (float(ends) - needs - 30 if needs else float(half_way)):
                continue
            assignment = self._assignment(job, batch, int(element), warm=True)
            if not assignment.write(job.folder):
                return True
            with contextlib.suppress(FileNotFoundError):
                os.rename(f"{folder}/{name}", f"{folder}/{batch}_{element}_{job.record.id}")
                return True
            discard(assignment.path(job.folder))
        return False

    def _submit(self, jobs: list[QueuedJob], kind: str) -> Submit | None:
        environment = QueueEntry.read(
            self._home.queue_entry(jobs[0].record.id)
        ).public_environment()
        batch, first, array = os.urandom(5).hex(), jobs[0], len(jobs) > 1
        self._home.make(folder := batch_folder(self._home, batch))
        write_json(f"{folder}/jobs", [job.record.id for job in jobs])
        assignments = [
            (job, self._assignment(job, batch, n, warm=False)) for n, job in enumerate(jobs)
        ]
        written = [
            assignment.path(job.folder)
            for job, assignment in assignments
            if assignment.write(job.folder)
        ]
        if not written:  # Another login node's agent was first.
            return None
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

        def sbatch() -> None:
            said = ask([*words, f"{folder}/script", batch], environment, _PATIENCE)
            # A site may print notices too, and a federation adds the cluster's name.
            if ids := re.findall(r"(?m)^(\d+)(?:;.*)?$", said):
                with contextlib.suppress(OSError):  # The batch is found by its name too.
                    write_whole(f"{folder}/id", [(ids[-1] + "_{element}" * array).encode()])

        return Submit(batch, kind, jobs, written, self._asker.submit(sbatch))
