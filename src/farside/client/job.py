"""`Job`, and finding jobs again."""

from __future__ import annotations

import contextlib
import itertools
import math
import os
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from farside.client import waiting
from farside.client.console import Relay
from farside.client.gpu_warnings import GpuWarnings
from farside.client.handle import Handle
from farside.client.log_end import LONGEST_LINE, log_reader
from farside.client.lookup import find_handle, find_id, stored_jobs
from farside.client.results import other_ranks, outcomes, value_of
from farside.client.survey import Survey, unfinished_far_jobs
from farside.client.targets import current_home
from farside.client.waiting import TICK
from farside.model.errors import Error, SpecError, WaitTimeout, suggest
from farside.model.record import Record
from farside.model.spec import parse_options
from farside.model.status import State, Status
from farside.state.groups import has_group, read_group
from farside.state.home import Home
from farside.state.job_index import JobStore
from farside.state.log_frames import NOTES

if TYPE_CHECKING:
    from datetime import datetime
    from pathlib import Path

R = TypeVar("R", covariant=True)

_ASYNC_TURN = 0.25  # Seconds that an `await` blocks a thread for at a time.
_STATUS_BATCH = 64  # Jobs that a listing asks about at once.


def _lines_in(pieces: Iterable[tuple[int, bytes]]) -> Iterator[bytes]:
    """Join the pieces of each stream of a log into lines. farside's own notes are left out."""
    unfinished: dict[int, bytes] = {}  # By stream, the start of a line.
    for stream, data in pieces:
        if stream in NOTES:
            continue
        *lines, rest = (unfinished.pop(stream, b"") + data).split(b"\n")
        if len(rest) > LONGEST_LINE:
            lines.append(rest)
        else:
            unfinished[stream] = rest
        yield from lines
    for rest in unfinished.values():
        if rest:
            yield rest


class Job(Generic[R]):
    """A submitted job. It lives on its target; this is only a way to reach it.

    `await job` gives its result. A notebook shows it as a card.

    >>> job = farside.command("echo 0.93 > score.txt", outputs="score.txt").submit()
    >>> job.wait().state
    'succeeded'
    >>> job.files()
    {'score.txt': 5}
    >>> [copy.name for copy in job.download("results")]
    ['score.txt']
    """

    def __init__(self, handle: Handle) -> None:
        self._handle = handle
        self._gpu_warnings = GpuWarnings()

    @property
    def id(self) -> str:
        """Its id, for `farside.job` and for the commands."""
        return self._handle.id

    @property
    def name(self) -> str:
        """The option `name`, or else the name of its function, script or program."""
        return self._handle.record.name

    @property
    def params(self) -> dict[str, Any]:
        """The function's arguments by name, defaults included, or the command's flags.

        A config is a nested dict. What is not plain data, or is large, is described in a few words.
        """
        import copy

        return copy.deepcopy(dict(self._handle.record.params))

    @property
    def git(self) -> dict[str, Any] | None:
        """The code's `commit` and `branch`, and whether it was `dirty`. None outside git."""
        git = self._handle.record.git
        return dict(git) if git else None

    @property
    def labels(self) -> dict[str, str]:
        """The option `labels`."""
        return dict(self._handle.record.spec.labels)

    @property
    def submitted(self) -> datetime:
        """When it was submitted, in this machine's time zone."""
        from datetime import datetime

        return datetime.fromtimestamp(self._handle.record.submitted).astimezone()

    @property
    def target(self) -> str:
        """The name of the target that it was given to."""
        return self._handle.record.target

    def status(self) -> Status:
        """How it stands. If a listing found its target silent, this may be the last known."""
        if self._handle.is_stale:
            (status,) = Survey().statuses([self._handle])
            return status
        return self._handle.status()

    def done(self) -> bool:
        """Whether the job has ended, however it did. It does not wait."""
        return self.status().state.final

    def wait(self, timeout: float | None = None) -> Status:
        """Wait for the job to end, however it does, and return its last status.

        Raises `WaitTimeout` after `timeout` seconds. Neither that nor Ctrl-C ends the job.
        """
        ending = waiting.wait(self._handle, timeout)
        self._gpu_warnings.give(self._handle, ending)
        return ending

    def result(self, timeout: float | None = None) -> R:
        """Wait, then return the function's value or a command's 0.

        Raises what the function raised, with the job's traceback as its `__cause__`; or else
        `JobFailed`, `JobCancelled` or `WaitTimeout`.
        """
        ending = self.wait(timeout)
        value: R = value_of(outcomes(self._handle, ending))
        return value

    def exception(self, timeout: float | None = None) -> BaseException | None:
        """Wait, then return the error that `result` raises for a failed job, or else None.

        Raises `JobCancelled` if the job was cancelled, or `WaitTimeout`.
        """
        ending = self.wait(timeout)
        if ending.state == State.SUCCEEDED:
            return None
        errors = [outcome.error for outcome in outcomes(self._handle, ending)]
        error = next(error for error in errors if error is not None)
        if ending.state == State.CANCELLED:
            raise error
        return error

    def rerun(self, *, resume: bool = False, **options: Any) -> Job[R]:
        """Submit a new job with this one's code and arguments, and these options over its own.

        With `resume` the new job starts with the files that this one left.
        """
        from farside.client.rerun import rerun

        if resume:
            options["resume_from"] = self.id
        (handle,) = rerun([self._handle], parse_options(options))
        return Job(handle)

    def rank_results(self, timeout: float | None = None) -> list[R]:
        """Like `result`, which is rank 0's, but with the value of every worker, by rank."""
        return [self.result(timeout), *other_ranks(self._handle, self.status())]

    def logs(
        self, follow: bool = False, *, rank: int | None = None, tail: int | None = None
    ) -> Iterator[str]:
        """The lines of stdout and stderr, without their newlines; with `follow`, to the job's end.

        Bytes that are not UTF-8 become U+FFFD, and a line of over 1 MiB comes in pieces. Those of
        several ranks begin with `[RANK] `; `rank` gives one's alone, unmarked. With `tail` it
        begins so many lines before the present end.
        """
        reader = log_reader(self._handle, rank=rank, last=tail)
        moments = waiting.follow(self._handle, tick=TICK) if follow else [self.status()]
        pieces = (piece for status in moments for piece in reader.read(status))
        for line in _lines_in(pieces):
            yield line.decode(errors="replace")

    def cancel(self) -> None:
        """End the job unless it has ended, and return once all of its processes are gone."""
        # With a handle of its own, since that is meant even for a job that the cache has found.
        handle = Handle(self._handle.home, self._handle.record)
        handle.learn_from(self._handle)
        waiting.cancel_all([handle])
        self._handle.learn_from(handle)

    def files(self) -> dict[str, int]:
        """The size of each file that the job has written so far, by its path.

        The files of `output_dir` are below `outputs/`, and those of `checkpoint_dir` below
        `checkpoints/`.
        """
        from farside.client.download import view_of

        self.status()  # So that its backend has caught up with it.
        view = view_of(self._handle)
        return {path: view.manifest[name].size for path, name in view.everything().items()}

    def download(
        self,
        dest: str | os.PathLike[str] = ".",
        paths: str | os.PathLike[str] | Iterable[str | os.PathLike[str]] | None = None,
        *,
        checkpoint: bool = False,
    ) -> list[Path]:
        """Copy the job's outputs into the folder `dest`, and return the paths of the copies.

        With `paths` it copies the files that those glob patterns match instead; "." matches all.
        With `checkpoint` it copies those of `checkpoint_dir`. It works while the job runs too.
        """
        from pathlib import Path

        from farside.client.download import download

        if isinstance(paths, (str, os.PathLike)):
            paths = [paths]
        patterns = None if paths is None else [os.fspath(pattern) for pattern in paths]
        folder = os.fspath(dest) or "."
        copies = download(self._handle, folder, patterns, checkpoint, Relay())
        return [Path(copy) for copy in copies]

    def metrics(self) -> list[dict[str, Any]]:
        """What each call of `report` recorded, in order, with its `attempt` and any `rank`.

        If the job reports a value of its own under one of those names, farside's is
        `farside.attempt` or `farside.rank`.
        """
        from farside.client.metrics import as_rows, reports_of

        return as_rows(reports_of(self._handle))

    def __await__(self) -> Generator[Any, None, R]:
        return self._result_later().__await__()

    async def _result_later(self) -> R:
        import asyncio

        while not self._handle.final:  # In short turns, so that the wait can be cancelled.
            with contextlib.suppress(WaitTimeout):
                await asyncio.to_thread(self.wait, _ASYNC_TURN)
        return await asyncio.to_thread(self.result)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Job) and other.id == self.id

    def __hash__(self) -> int:
        return hash(self.id)

    def __reduce__(self) -> tuple[object, ...]:
        return job, (self.id,)

    def __repr__(self) -> str:
        return f"<farside.Job {self.id} {self.name!r}>"

    def _repr_html_(self) -> str:
        from farside.client.html import card

        return card(self._handle)


def expand_groups(home: Home, references: Iterable[str]) -> list[str]:
    """The ids of the jobs meant, where a group's id means all of its jobs that are left."""
    store = JobStore(home)
    ids: list[str] = []
    for reference in references:
        if has_group(home, reference):
            ids += filter(store.exists, read_group(home, reference).jobs)
        else:
            ids.append(find_id(home, reference))
    return list(dict.fromkeys(ids))


def job(id_or_name: str) -> Job[Any]:
    """The job with this id, or the newest with this name, from any process.

    Among jobs of one name, those of the current project come first. Raises `SpecError` if there is
    no such job.

    >>> submitted = farside.task(pow, name="cube").submit(2, 3)
    >>> farside.job("cube").result()
    8
    """
    if not isinstance(id_or_name, str):
        raise SpecError(f"job needs an id or a name as text, not {id_or_name!r}.")
    return Job(find_handle(current_home(), id_or_name))


def matcher(
    name: str | None, labels: Mapping[str, str] | None, group: str | None
) -> Callable[[Record], bool]:
    """A test of whether a job has the name, all of the labels and the group that are given."""
    wanted_labels = {key: str(value) for key, value in (labels or {}).items()}
    members: set[str] = set()  # With those that the cache has found, which name another group.
    if group and has_group(current_home(), group):
        with contextlib.suppress(Error):
            members.update(read_group(current_home(), group).jobs)

    def matches(record: Record) -> bool:
        return (
            name in (None, record.name)
            and (group in (None, record.group) or record.id in members)
            and wanted_labels.items() <= record.spec.labels.items()
        )

    return matches


def select(
    state: str | None,
    name: str | None,
    labels: Mapping[str, str] | None,
    group: str | None,
    params: Mapping[str, Any] | None = None,
    *,
    on: str | None = None,
    most: int | None = None,
    fresh_only: bool = False,
) -> Iterator[tuple[Handle, Status]]:
    """The jobs that match, newest first, found only as they are asked for.

    `most` is how many will be. With `on`, they are those of one target, which is searched first.
    A job whose target does not answer soon has its last known status; with `fresh_only` the target
    is waited for, and if it fails its jobs are left out.
    """
    states = [member.value for member in State]
    if state is not None and state not in states:
        raise SpecError(f"state: {state!r} is not a state. {suggest(state, states)}")
    tests = [matcher(name, labels, group)]
    timeout = math.inf if fresh_only else None
    if params is not None:
        from farside.client.params_filter import params_matcher

        tests.append(params_matcher(params))

    if on is not None:
        from farside.client.discovery import find_jobs_on

        on_target = find_jobs_on(current_home(), on)
        tests.append(on_target.includes)
        timeout = timeout or on_target.timeout

    live = state is not None and not State(state).final
    found = stored_jobs(current_home(), name, live)
    if live:
        found = iter(sorted(found, key=lambda handle: -handle.record.submitted))

    def matches(handle: Handle) -> bool:
        return all(test(handle.record) for test in tests)

    survey = Survey(timeout)
    batch_size = _STATUS_BATCH
    if most is not None and state is None:
        batch_size = most + 1  # One more tells whether others follow.
    else:  # Any target may be needed, and none is to wait its turn behind a silent one.
        survey.ask_ahead(filter(matches, unfinished_far_jobs(current_home())))
    matching = filter(matches, found)
    while batch := list(itertools.islice(matching, batch_size)):
        known = survey.statuses(batch)
        survey.report(batch, left_out=fresh_only)
        for handle, status in zip(batch, known):
            if state in (None, status.state) and not (fresh_only and handle.is_stale):
                yield handle, status


def jobs(
    state: str | None = None,
    *,
    name: str | None = None,
    labels: Mapping[str, str] | None = None,
    limit: int | None = None,
    params: Mapping[str, Any] | None = None,
    on: str | None = None,
) -> list[Job[Any]]:
    """The jobs that match all that is given, newest first.

    `params` may name a value inside a config with dots, as in `{"cfg.lr": 0.1}`. With `on` they are
    your jobs on that target, whichever computer submitted them.

    Raises `SpecError` for an unknown `state` or target.

    >>> first = farside.task(round, labels={"team": "vision"}).submit(1.2)
    >>> second = farside.task(round, labels={"team": "speech"}).submit(3.4)
    >>> farside.jobs(labels={"team": "vision"}) == [first]
    True
    """
    if not isinstance(on, (str, type(None))):
        raise SpecError(f"on: give the name or URL of one target, not {on!r}.")
    matching = select(state, name, labels, group=None, params=params, on=on, most=limit)
    return [Job(handle) for handle, _ in itertools.islice(matching, limit)]
