"""`Group`: the jobs of one `map`."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Generator, Iterator
from typing import Any, Generic, TypeVar

from farside.client.console import Relay
from farside.client.handle import Handle, Tail, statuses
from farside.client.job import Job
from farside.client.payload import Payload
from farside.client.results import outcomes
from farside.client.submission import Submission, rerun
from farside.client.targets import current_home
from farside.client.waiting import cancel_all, updates
from farside.model.errors import SpecError
from farside.model.spec import parse_options
from farside.model.status import State, Status
from farside.state.groups import GroupRecord, has_group, read_group, remove_group, write_group
from farside.state.home import Home
from farside.state.job_index import JobStore, new_id

R = TypeVar("R", covariant=True)


@contextlib.contextmanager
def _progress_bar(title: str, total: int) -> Iterator[Callable[[int, int], None]]:
    """Yields a function that takes the numbers of calls done and of jobs that did not succeed."""
    if not (sys.stderr and sys.stderr.isatty()):
        yield lambda done, failed: None
        return
    from rich import progress
    from rich.console import Console

    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
        progress.TextColumn("[red]{task.fields[failed]}"),
    )
    console = Console(file=sys.stderr)
    with progress.Progress(*columns, console=console, redirect_stdout=sys.stdout.isatty()) as bar:
        row = bar.add_task(title, total=total, failed="")
        yield lambda done, n: bar.update(row, completed=done, failed=f"{n} failed" if n else "")


class Group(Generic[R]):
    """Iterate it for the results in order. Each job's output is shown as its results are given."""

    def __init__(self, home: Home, record: GroupRecord, handles: list[Handle]) -> None:
        self._home = home
        self._record = record
        self._handles = handles
        self._shown: set[str] = set()

    @property
    def id(self) -> str:
        """For `farside.group`, and for the commands `ls --group`, `wait`, `cancel` and `rerun`."""
        return self._record.id

    @property
    def jobs(self) -> list[Job[Any]]:
        return [Job(handle) for handle in self._handles]

    def __len__(self) -> int:
        return sum(self._record.calls)

    def __iter__(self) -> Iterator[R]:
        ended, due = set(), 0
        with contextlib.closing(self._ending(None)) as ending:
            for position in ending:
                ended.add(position)
                while due in ended:
                    yield from self._results(due)
                    due += 1

    def as_completed(self, timeout: float | None = None) -> Iterator[R]:
        """The results as their jobs end."""
        with contextlib.closing(self._ending(timeout)) as ending:
            for position in ending:
                yield from self._results(position)

    def wait(self, timeout: float | None = None) -> list[Status]:
        """Wait for every job to end, and return how each did."""
        for _ in self._ending(timeout):
            pass
        return statuses(self._handles)

    def cancel(self) -> None:
        """Cancel the jobs that have not ended, and wait for them to be gone."""
        cancel_all(self._handles)

    def rerun(self, **options: Any) -> Group[R]:
        """Put a new job, with these options over the old, in the place of each one that failed or
        was cancelled. Returns this group."""
        failed = [
            position
            for position, status in enumerate(statuses(self._handles))
            if status.state in (State.FAILED, State.CANCELLED)
        ]
        again = rerun([self._handles[position] for position in failed], parse_options(options))
        for position, handle in zip(failed, again):
            self._handles[position] = handle
        self._record = self._record._replace(jobs=[handle.id for handle in self._handles])
        write_group(self._home, self._record)
        return self

    def _ending(self, timeout: float | None) -> Generator[int, None, None]:
        """The position of each job as it ends."""
        positions = {handle.id: position for position, handle in enumerate(self._handles)}
        if not positions:
            return
        done = failed = 0
        with _progress_bar(f"{self._handles[0].record.name} {self.id}", len(self)) as show:
            for news in updates(self._handles, timeout):
                ended = sorted((positions[h.id], s.state) for h, s in news if s.state.final)
                done += sum(self._record.calls[position] for position, _ in ended)
                failed += sum(state != State.SUCCEEDED for _, state in ended)
                show(done, failed)
                yield from (position for position, _ in ended)

    def _results(self, position: int) -> Iterator[Any]:
        handle = self._handles[position]
        status = handle.status()
        if handle.id not in self._shown:
            self._shown.add(handle.id)
            Relay(tracebacks=False).write(Tail(handle).read(status))
        for outcome in outcomes(handle, status, self._record.calls[position]):
            keep = self._record.return_exceptions and outcome.error is not None
            yield outcome.error if keep else outcome.get()

    def __repr__(self) -> str:
        return f"<farside.Group {self.id} of {len(self)} calls>"


def start_group(
    submission: Submission,
    payload: Payload,
    calls: list[int],
    parallel: int | None,
    return_exceptions: bool,
) -> Group[Any]:
    home, id = submission.home, new_id()
    drafts = submission.drafts(payload, id, parallel) if calls else []
    record = GroupRecord(id, [job.id for job, _, _ in drafts], calls, return_exceptions)
    with submission.storing():
        write_group(home, record)
    try:
        return Group(home, record, submission.start(drafts))
    except BaseException:
        remove_group(home, id)
        raise


def group(id: str) -> Group[Any]:
    """The group with this id, from any process, less any jobs that have been removed."""
    home = current_home()
    if not has_group(home, id):
        raise SpecError(
            f"No group in {home.path} has the id {id!r}; `farside show JOB` names a job's."
        )
    record, store = read_group(home, id), JobStore(home)
    left = [(job, calls) for job, calls in zip(record.jobs, record.calls) if store.exists(job)]
    record = record._replace(jobs=[job for job, _ in left], calls=[calls for _, calls in left])
    return Group(home, record, [Handle(home, store.record(job)) for job in record.jobs])
