"""`Group`: the jobs of one `map`."""

from __future__ import annotations

import bisect
import contextlib
import itertools
import operator
import os
import sys
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Generic, SupportsIndex, TypeVar, overload

from farside.client.console import Relay
from farside.client.gpu_warnings import GpuWarnings
from farside.client.group_items import (
    GivenItems,
    Member,
    item_of,
    item_text,
    naming_item,
    recorded_params,
    stored_items,
)
from farside.client.handle import Handle, Tail, statuses
from farside.client.job import Job
from farside.client.rerun import rerun
from farside.client.results import Outcome, outcomes
from farside.client.targets import current_home
from farside.client.waiting import cancel_all, updates, wait
from farside.model.errors import Error, SpecError
from farside.model.spec import parse_options
from farside.model.status import State, Status
from farside.state.discovered import is_discovered
from farside.state.groups import GroupRecord, has_group, read_group, write_group
from farside.state.home import Home
from farside.state.job_index import JobStore

if TYPE_CHECKING:
    from pathlib import Path


R = TypeVar("R", covariant=True)

_MOST_COMPARED = 100  # Jobs, to learn which parameters tell the items apart.


def _show_nothing(calls_done: int, jobs_failed: int) -> None:
    """Stands for a progress bar where there is no terminal."""


@contextlib.contextmanager
def _progress_bar(title: str, total: int) -> Iterator[Callable[[int, int], None]]:
    """Show a bar if stderr is a terminal, and yield the function that updates it.

    That takes the numbers of calls done and of jobs that did not succeed.
    """
    if not (sys.stderr and sys.stderr.isatty()):
        yield _show_nothing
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
    # While the bar shows, all that is printed passes through this console, and must stay as it is.
    console = Console(file=sys.stderr, markup=False, emoji=False, highlight=False, soft_wrap=True)
    with progress.Progress(*columns, console=console, redirect_stdout=sys.stdout.isatty()) as bar:
        row = bar.add_task(title, total=total, failed="")

        def show(calls_done: int, jobs_failed: int) -> None:
            failed = f"{jobs_failed} failed" if jobs_failed else ""
            bar.update(row, completed=calls_done, failed=failed)

        yield show


class Group(Generic[R]):
    """The jobs of one `map`. Iterate it for the results in order, or index it for one.

    `group[i]` and `group[i:j]` wait only for those items, and `len(group)` counts the calls. Each
    job's output is shown as its results are given.

    A failed call raises what `Job.result` raises, unless `return_exceptions` is set. A method with
    a `timeout` raises `WaitTimeout` after so many seconds.

    >>> group = farside.task(abs).map([-1, -2, -3])
    >>> group[-1]
    3
    >>> group.results()
    [1, 2, 3]
    >>> sorted(group.items())
    [(-3, 3), (-2, 2), (-1, 1)]
    """

    def __init__(
        self,
        home: Home,
        record: GroupRecord,
        handles: Sequence[Handle],
        given: GivenItems | None = None,
    ) -> None:
        """`handles` are those of the record's jobs that have not been removed."""
        self._home = home
        self._record = record
        self._given = given
        self._set_members(handles)
        self._shown: set[str] = set()  # The jobs whose output has been shown.
        self._gpu_warnings = GpuWarnings()
        # Kept so that indexing a chunk's items one after another loads it once.
        self._last_chunk: tuple[Member, list[Outcome]] | None = None

    def _set_members(self, handles: Sequence[Handle]) -> None:
        """Give each of the record's jobs its indexes. One that was removed leaves a gap."""
        by_id = {handle.id: handle for handle in handles}
        self._members: list[Member] = []
        end = 0
        for job, calls in zip(self._record.jobs, self._record.calls):
            end += calls
            if job in by_id:
                self._members.append(Member(by_id[job], range(end - calls, end)))
        self._handles = [member.handle for member in self._members]
        self._starts = [member.indexes.start for member in self._members]
        self._indexes = range(end)
        self._favoured: set[str] | None = None

    @property
    def id(self) -> str:
        """Its id, for `farside.group`, and for the commands that take a group."""
        return self._record.id

    @property
    def jobs(self) -> list[Job[Any]]:
        """Its jobs in the order of their items, less any that have been removed."""
        return [Job(handle) for handle in self._handles]

    def __len__(self) -> int:
        return sum(len(member.indexes) for member in self._members)

    # The results.

    def __iter__(self) -> Iterator[R]:
        return self._results_in_order(timeout=None, return_exceptions=None)

    @overload
    def __getitem__(self, index: SupportsIndex) -> R: ...
    @overload
    def __getitem__(self, index: slice) -> list[R]: ...
    def __getitem__(self, index: SupportsIndex | slice) -> Any:
        """The result of an item, or a list of a slice's. It waits only for those."""
        if self._is_discovered():
            raise Error(
                f"Group {self.id} was submitted from another computer, which alone knows the "
                "indexes of its items. Here, iterate over it, or use its `jobs`."
            )
        if isinstance(index, slice):
            return [self._result_at(each) for each in self._indexes[index]]
        number = operator.index(index)
        count = len(self._indexes)
        if not -count <= number < count:
            raise IndexError(f"Group {self.id} has no item {number}; it has {count}.")
        return self._result_at(self._indexes[number])

    def results(
        self, timeout: float | None = None, *, return_exceptions: bool | None = None
    ) -> list[R]:
        """All results, in order. `return_exceptions` is that of the `map` unless it is given."""
        return list(self._results_in_order(timeout, return_exceptions))

    def as_completed(
        self, timeout: float | None = None, *, return_exceptions: bool | None = None
    ) -> Iterator[R]:
        """The results as their jobs end."""
        with contextlib.closing(self._positions_as_ended(timeout)) as positions:
            for position in positions:
                yield from self._results(self._members[position], return_exceptions)

    def items(
        self, timeout: float | None = None, *, return_exceptions: bool | None = None
    ) -> Iterator[tuple[Any, R]]:
        """Each item with its result, as their jobs end. An item of several iterables is a tuple."""
        with contextlib.closing(self._positions_as_ended(timeout)) as positions:
            for position in positions:
                member = self._members[position]
                yield from zip(self._items_of(member), self._results(member, return_exceptions))

    # The files.

    def files(self) -> dict[str, int]:
        """The size of each file that the jobs have written so far, by its path after `INDEX/`."""
        from farside.client.group_files import group_files

        return group_files(self._members)

    def download(
        self,
        dest: str | os.PathLike[str] | None = None,
        paths: str | os.PathLike[str] | Iterable[str | os.PathLike[str]] | None = None,
        *,
        checkpoint: bool = False,
    ) -> list[Path]:
        """Copy each job's outputs into `dest/INDEX`, and return the paths of the copies.

        A chunk's folder has a name such as `4-7`. `dest` is by default a folder named after the
        group's id. The rest is as in `Job.download`, and it does not wait either.
        """
        from pathlib import Path

        from farside.client.group_files import download_group

        if isinstance(paths, (str, os.PathLike)):
            paths = [paths]
        patterns = None if paths is None else [os.fspath(pattern) for pattern in paths]
        folder = self.id if dest is None else os.fspath(dest) or "."
        copies = download_group(self._members, folder, patterns, checkpoint=checkpoint)
        return [Path(copy) for copy in copies]

    # The jobs.

    def wait(self, timeout: float | None = None) -> list[Status]:
        """Wait for every job to end, and return how each did."""
        for _ in self._positions_as_ended(timeout):
            pass
        return statuses(self._handles)

    def cancel(self) -> None:
        """Cancel the unended jobs that this `map` has started, and wait for them to be gone."""
        cancel_all(self._distinct_handles())

    def rerun(self, **options: Any) -> Group[R]:
        """Put a new job in the place of each one that failed or was cancelled.

        The new ones have these options over the old. Returns this group.
        """
        handles = self._distinct_handles()
        old_jobs = [
            handle
            for handle, status in zip(handles, statuses(handles))
            if status.state in (State.FAILED, State.CANCELLED)
        ]
        new_jobs = rerun(old_jobs, parse_options(options))
        new_ids = {old.id: new.id for old, new in zip(old_jobs, new_jobs)}
        jobs = [new_ids.get(job, job) for job in self._record.jobs]
        self._record = self._record._replace(jobs=jobs)
        self._set_members([*handles, *new_jobs])
        write_group(self._home, self._record)
        return self

    def _distinct_handles(self) -> list[Handle]:
        """Each job once, however many places it has."""
        return list(dict.fromkeys(self._handles))

    def _is_discovered(self) -> bool:
        """Whether the group is another computer's. Then its jobs' order is all that is known."""
        if self._given or not self._members:
            return False
        first = self._members[0].handle
        return first.record.group == self.id and is_discovered(self._home.job(first.id))

    def _positions_as_ended(self, timeout: float | None) -> Generator[int, None, None]:
        """The position of each member as its job ends, with a progress bar meanwhile."""
        positions: dict[str, list[int]] = {}
        for position, member in enumerate(self._members):
            positions.setdefault(member.handle.id, []).append(position)
        if not positions:
            return
        handles = self._distinct_handles()
        calls_done = 0
        jobs_failed = 0
        with _progress_bar(f"{handles[0].record.name} {self.id}", len(self)) as show:
            for news in updates(handles, timeout):
                ended = []
                for handle, status in news:
                    if not status.state.final:
                        continue
                    self._gpu_warnings.give(handle, status)
                    ended += positions[handle.id]
                    if status.state != State.SUCCEEDED:
                        jobs_failed += 1
                calls_done += sum(len(self._members[position].indexes) for position in ended)
                show(calls_done, jobs_failed)
                yield from sorted(ended)

    # Reading the results.

    def _results_in_order(
        self, timeout: float | None, return_exceptions: bool | None
    ) -> Iterator[Any]:
        ended = set()
        next_position = 0
        with contextlib.closing(self._positions_as_ended(timeout)) as positions:
            for position in positions:
                ended.add(position)
                while next_position in ended:
                    yield from self._results(self._members[next_position], return_exceptions)
                    next_position += 1

    def _results(self, member: Member, return_exceptions: bool | None) -> Iterator[Any]:
        """The results of the calls of a job that has ended."""
        for outcome in self._outcomes(member):
            yield self._result_of(outcome, return_exceptions)

    def _result_at(self, index: int) -> Any:
        """Wait for one item's job, and return the item's result."""
        position = bisect.bisect_right(self._starts, index) - 1
        if position < 0 or index not in self._members[position].indexes:
            raise Error(f"Item {index} of group {self.id} has no result: its job was removed.")
        member = self._members[position]
        if self._last_chunk and self._last_chunk[0] == member:
            _, found = self._last_chunk
        else:
            self._gpu_warnings.give(member.handle, wait(member.handle))
            found = self._outcomes(member)
            self._last_chunk = (member, found) if len(found) > 1 else None
        return self._result_of(found[index - member.indexes.start], return_exceptions=None)

    def _result_of(self, outcome: Outcome, return_exceptions: bool | None) -> Any:
        if return_exceptions is None:
            return_exceptions = self._record.return_exceptions
        if return_exceptions and outcome.error is not None:
            return outcome.error
        return outcome.get()

    def _outcomes(self, member: Member) -> list[Outcome]:
        """The outcomes of a job's calls. The first time, its output is shown before them."""
        handle = member.handle
        status = handle.status()
        if handle.id not in self._shown:
            self._shown.add(handle.id)
            Relay(tracebacks=False).write(Tail(handle).read(status))
        found = outcomes(handle, status, len(member.indexes))
        return [
            outcome if outcome.error is None else self._naming_item(outcome.error, member, index)
            for index, outcome in zip(itertools.count(member.indexes.start), found)
        ]

    def _naming_item(self, error: BaseException, member: Member, index: int) -> Outcome:
        """The outcome of a failed call, with an error that names its item."""
        if self._is_discovered():
            call = item_text(member, member.handle.record.params)
            return naming_item(error, f"An item of group {self.id}", call, member)
        if self._given and len(member.indexes) > 1:
            params = self._given.params_of(self._given.calls[index])
        else:
            params = recorded_params(member, index)
        call = item_text(member, params, self._telling_params())
        return naming_item(error, f"Item {index} of group {self.id}", call, member)

    def _telling_params(self) -> set[str]:
        """The names of the parameters that tell the items apart."""
        from farside.client.run_facts import differing_params

        if self._favoured is None:
            records = [member.handle.record for member in self._members[:_MOST_COMPARED]]
            self._favoured = set().union(*differing_params(records))
        return self._favoured

    def _items_of(self, member: Member) -> list[Any]:
        if self._given:
            return [item_of(self._given.calls[index]) for index in member.indexes]
        return stored_items(member.handle, self._record.own_words)

    def __reduce__(self) -> tuple[object, ...]:
        return group, (self.id,)

    def __repr__(self) -> str:
        return f"<farside.Group {self.id} of {len(self)} calls>"


def group(id: str) -> Group[Any]:
    """The group with this id, from any process, less any jobs that have been removed.

    Raises `SpecError` if there is no such group.

    >>> id = farside.task(abs).map([-1, -2]).id
    >>> farside.group(id).results()
    [1, 2]
    """
    home = current_home()
    if not has_group(home, id):
        raise SpecError(
            f"No group in {home.path} has the id {id!r}; `farside show JOB` names a job's."
        )
    record = read_group(home, id)
    store = JobStore(home)
    left = filter(store.exists, dict.fromkeys(record.jobs))
    handles = [Handle(home, store.record(job)) for job in left]
    for handle in handles:
        handle.hit_at = record.found.get(handle.id, 0.0)
    return Group(home, record, handles)
