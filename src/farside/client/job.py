"""`Job`, and finding jobs again."""

from __future__ import annotations

import contextlib
import itertools
import os
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from farside.client import waiting
from farside.client.console import Relay, say
from farside.client.handle import Handle, Tail, backend_at, statuses
from farside.client.results import other_ranks, outcomes, value_of
from farside.client.targets import current_home, named_targets
from farside.client.waiting import TICK
from farside.model.errors import Error, SpecError, TargetError, WaitTimeout, suggest
from farside.model.record import Record
from farside.model.status import State, Status
from farside.state.files import json_lines
from farside.state.groups import has_group, read_group
from farside.state.home import Home
from farside.state.job_folder import FETCHED, METRICS, in_attempt
from farside.state.job_index import JobStore
from farside.state.log_frames import NOTE

if TYPE_CHECKING:
    from pathlib import Path

R = TypeVar("R", covariant=True)

_LONGEST_LINE = 2**20


class Job(Generic[R]):
    """A submitted job. It lives on its target; this is only a way to reach it."""

    def __init__(self, handle: Handle) -> None:
        self._handle = handle

    @property
    def id(self) -> str:
        return self._handle.id

    @property
    def name(self) -> str:
        return self._handle.record.name

    def status(self) -> Status:
        return self._handle.status()

    def wait(self, timeout: float | None = None) -> Status:
        """Wait for the job to end, however it does. Raises `WaitTimeout`; the job then goes on."""
        return waiting.wait(self._handle, timeout)

    def result(self, timeout: float | None = None) -> R:
        """Wait, then return the function's value or a command's 0.

        Raises what the function raised, `JobFailed`, `JobCancelled` or `WaitTimeout`.
        """
        return value_of(outcomes(self._handle, self.wait(timeout)))  # type: ignore[no-any-return]

    def rank_results(self, timeout: float | None = None) -> list[R]:
        """Like `result`, which is rank 0's, but with the value of every worker, by rank."""
        return [self.result(timeout), *other_ranks(self._handle, self.status())]

    def logs(self, follow: bool = False, *, rank: int | None = None) -> Iterator[str]:
        """The lines of stdout and stderr, without their newlines; with `follow`, to the job's end.

        Bytes that are not UTF-8 become U+FFFD, and a line of over 1 MiB comes in pieces. Those of
        several ranks begin with `[RANK] `; `rank` gives one's alone, unmarked.
        """
        tail, unfinished = Tail(self._handle, rank), dict[int, bytes]()
        for status in waiting.follow(self._handle, tick=TICK) if follow else [self.status()]:
            for stream, data in tail.read(status):
                if stream != NOTE:
                    *lines, rest = (unfinished.pop(stream, b"") + data).split(b"\n")
                    if len(rest) > _LONGEST_LINE:
                        lines.append(rest)
                    else:
                        unfinished[stream] = rest
                    yield from (line.decode(errors="replace") for line in lines)
        yield from (rest.decode(errors="replace") for rest in unfinished.values() if rest)

    def cancel(self) -> None:
        """End the job unless it has ended, and return once all of its processes are gone."""
        waiting.cancel_all([self._handle])

    def files(self) -> dict[str, int]:
        """The size of each file that the job has written so far, by its path.

        The files of `output_dir` are below `outputs/`, and those of `checkpoint_dir` below
        `checkpoints/`.
        """
        from farside.client.download import view_of

        self.status()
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
        return list(map(Path, download(self._handle, folder, patterns, checkpoint, Relay())))

    def metrics(self) -> list[dict[str, Any]]:
        """What each call of `report` recorded, in order, over all attempts."""
        attempts = range(1, self.status().attempt + 1)
        return [
            row for n in attempts for row in json_lines(self._handle.read(in_attempt(n, METRICS)))
        ]

    def __await__(self) -> Generator[Any, None, R]:
        return self._result_later().__await__()

    async def _result_later(self) -> R:
        import asyncio

        while not self._handle.final:  # In short turns, so that the wait can be cancelled.
            with contextlib.suppress(WaitTimeout):
                await asyncio.to_thread(self.wait, 0.25)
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


def _project_here() -> str | None:
    from farside.pack.project import find_project

    if "FARSIDE_CODE_ROOT" in os.environ:  # A job's own directory stands for its project.
        return find_project(os.environ["FARSIDE_CODE_ROOT"])
    return find_project(os.getcwd())


def _newest_named(store: JobStore, name: str) -> str | None:
    """This project's newest job of a name, else the newest of any."""
    ids = store.newest(name)
    newest = next(ids, None)
    if newest and (project := _project_here()):
        for id in itertools.chain([newest], ids):
            with contextlib.suppress(Error):
                if store.record(id).code.root == project:
                    return id
    return newest


def find_source(home: Home, reference: str) -> Handle:
    """Find a job for another to wait for or read from. A name never means another project's."""
    from farside.pack.project import find_project

    handle = find_handle(home, reference)
    if reference == handle.id:
        return handle
    ours, root = _project_here(), handle.record.code.root
    if ours and root != ours and find_project(root) == root:
        raise SpecError(
            f"This project has no job named {reference!r}. The project at {root} has one; "
            f"to use that, give its id, {handle.id}."
        )
    Relay().say(f"{reference} is job {handle.id}")
    return handle


def find_id(home: Home, reference: str) -> str:
    store = JobStore(home)
    if store.exists(reference):
        return reference
    if found := _newest_named(store, reference):
        return found
    if has_group(home, reference):
        raise SpecError(f"{reference} is a group: use farside.group(), or `farside ls --group`.")
    import difflib

    recent = {
        text
        for handle in itertools.islice(stored(home), 200)
        for text in (handle.id, handle.record.name)
    }
    near = difflib.get_close_matches(reference, recent, n=1)
    cure = f"Did you mean {near[0]!r}?" if near else "`farside ls` lists them."
    raise SpecError(f"No job in {home.path} has the id or name {reference!r}. {cure}")


def expand(home: Home, references: Iterable[str]) -> list[str]:
    """The ids of the jobs meant, where a group's id means all of its jobs that are left."""
    ids, store = list[str](), JobStore(home)
    for reference in references:
        if has_group(home, reference):
            ids += filter(store.exists, read_group(home, reference).jobs)
        else:
            ids.append(find_id(home, reference))
    return list(dict.fromkeys(ids))


def find_handle(home: Home, reference: str) -> Handle:
    return Handle(home, JobStore(home).record(find_id(home, reference)))


def job(id_or_name: str) -> Job[Any]:
    """The job with this id, or the newest with this name, from any process.

    Among jobs of one name, those of the current project come first.
    """
    if not isinstance(id_or_name, str):
        raise SpecError(f"job needs an id or a name as text, not {id_or_name!r}.")
    return Job(find_handle(current_home(), id_or_name))


def stored(home: Home, name: str | None = None, live: bool = False) -> Iterator[Handle]:
    """Every job, newest first; or those that have not ended, in any order."""
    store = JobStore(home)
    ids = store.newest(name)
    if live:  # Asked of the backends, so that the cost does not grow with the past.
        urls = {target.url for target in named_targets().values()}
        ids = filter(store.exists, {id for url in urls for id in backend_at(home, url).owned()})
    for id in ids:
        try:
            yield Handle(home, store.record(id))
        except Error as problem:  # One damaged job hides no other.
            say(str(problem))


def matcher(
    name: str | None, labels: Mapping[str, str] | None, group: str | None
) -> Callable[[Record], bool]:
    wanted = {key: str(value) for key, value in (labels or {}).items()}
    return lambda record: (
        name in (None, record.name)
        and group in (None, record.group)
        and wanted.items() <= record.spec.labels.items()
    )


def select(
    state: str | None, name: str | None, labels: Mapping[str, str] | None, group: str | None
) -> Iterator[tuple[Handle, Status]]:
    """The jobs that match, newest first, found only as they are asked for."""
    states = [member.value for member in State]
    if state is not None and state not in states:
        raise SpecError(f"state: {state!r} is not a state. {suggest(state, states)}")
    live = state is not None and not State(state).final
    found = stored(current_home(), name, live)
    if live:
        found = iter(sorted(found, key=lambda handle: -handle.record.submitted))
    matches = matcher(name, labels, group)
    matching = (handle for handle in found if matches(handle.record))
    silent: set[object] = set()
    while batch := list(itertools.islice(matching, 64)):
        seen: dict[Handle, Status] = {}
        # Those that are known here to have ended go apart, since they need no target.
        fetched = [
            handle for handle in batch if os.path.exists(handle.home.job(handle.id) / FETCHED)
        ]
        seen.update(zip(fetched, statuses(fetched)))
        for backend in {handle.backend for handle in batch} - silent:
            theirs = [handle for handle in batch if handle.backend is backend and not handle.final]
            try:
                seen.update(zip(theirs, statuses(theirs)))
            except TargetError as problem:  # One dead server hides no other target's jobs.
                silent.add(backend)
                ids = " ".join(handle.id for handle in theirs[:5]) + " …" * (len(theirs) > 5)
                say(f"{problem} So these jobs are left out: {ids}")
        yield from ((h, seen[h]) for h in batch if h in seen and state in (None, seen[h].state))


def jobs(
    state: str | None = None,
    *,
    name: str | None = None,
    labels: Mapping[str, str] | None = None,
    limit: int | None = None,
) -> list[Job[Any]]:
    """The jobs that match all that is given, newest first."""
    return [Job(handle) for handle, _ in itertools.islice(select(state, name, labels, None), limit)]
