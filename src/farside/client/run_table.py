"""`table`: what some jobs were given and what came of them, as a flat dict for each."""

from __future__ import annotations

import ast
import contextlib
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol

from farside.client.handle import Handle, statuses
from farside.client.job import Job, job
from farside.client.run_facts import RunFacts, flat_params
from farside.client.run_reader import Run, RunReader
from farside.client.survey import Survey
from farside.model.errors import SpecError
from farside.model.status import Status

# Where a value comes from. Of several that have one name, the earliest keeps it.
JOB = "job"
PARAMS = "params"
RESULT = "result"
METRICS = "metrics"

Sections = dict[str, dict[str, Any]]  # One job's values, by where they come from and by name.


class HasJobs(Protocol):
    """A `Group` or a `Sweep`."""

    @property
    def jobs(self) -> list[Job[Any]]: ...


def table(
    jobs: Job[Any] | HasJobs | str | Iterable[Job[Any] | HasJobs | str],
) -> list[dict[str, Any]]:
    """A flat dict for each job, ready for `pandas.DataFrame`. It neither waits nor loads a result.

    Each has the `id`, the `state`, the parameters, the entries of a returned dict and the last
    value of each metric. A name that would stand for two values gets a prefix, as in `metrics.lr`.

    Raises `SpecError` for anything but jobs, their ids, groups and sweeps.

    >>> def train(lr):
    ...     return {"loss": lr / 2}
    >>> job = farside.task(train).submit(lr=0.5)
    >>> job.wait().state
    'succeeded'
    >>> farside.table(job)
    [{'id': '...', 'state': 'succeeded', 'lr': 0.5, 'loss': 0.25}]
    """
    handles = [each._handle for each in _jobs_in(jobs)]
    reader = RunReader()
    runs = []
    for handle, status in zip(handles, _statuses_of(handles)):
        runs.append(sections_of(handle, status, reader.read(handle, status)))
    return flat_rows(runs)


def _statuses_of(handles: Sequence[Handle]) -> list[Status]:
    """Each job's status. One that a listing found silent may have its last known."""
    stale = [handle for handle in handles if handle.is_stale]
    others = [handle for handle in handles if not handle.is_stale]
    found = dict(zip(others, statuses(others)))
    if stale:
        found.update(zip(stale, Survey().statuses(stale)))
    return [found[handle] for handle in handles]


def _jobs_in(given: object) -> Iterator[Job[Any]]:
    if isinstance(given, Job):
        yield given
    elif isinstance(given, str):
        yield job(given)
    elif hasattr(type(given), "jobs"):  # To iterate over a group would wait for its results.
        yield from given.jobs  # type: ignore[attr-defined]
    elif isinstance(given, Iterable):
        for each in given:
            yield from _jobs_in(each)
    else:
        kind = type(given).__name__
        raise SpecError(f"table takes jobs, their ids, a group or a sweep, not {kind}.")


def sections_of(handle: Handle, status: Status, run: Run) -> Sections:
    """A job's id and state, parameters, result and last metrics, with nested names flattened."""
    return {
        JOB: {"id": handle.id, "state": status.state.value},
        PARAMS: flat_params(Job(handle).params),
        RESULT: _result_of(run.facts),
        METRICS: flat_params(run.metrics),
    }


def _result_of(facts: RunFacts) -> dict[str, Any]:
    """The entries of a returned dict. Any other value is named `result`."""
    if facts.entries:
        return flat_params(facts.entries)
    if facts.value in (None, "None"):
        return {}
    return {RESULT: _scalar_in(str(facts.value))}


def _scalar_in(text: str) -> Any:
    """The number, truth value or string that a value's short form spells, or else that form."""
    if text in ("nan", "inf", "-inf"):
        return float(text)
    with contextlib.suppress(ValueError, SyntaxError, TypeError):
        value = ast.literal_eval(text)
        if isinstance(value, (int, float, str)):
            return value
    return text


def is_same(first: Any, second: Any) -> bool:
    """Whether two recorded values are equal. Here NaN equals NaN, and True does not equal 1."""
    if isinstance(first, bool) != isinstance(second, bool):
        return False
    return bool(first == second) or json.dumps(first) == json.dumps(second)


def flat_rows(runs: Sequence[Sections]) -> list[dict[str, Any]]:
    """Each job's sections as one dict. A section's name has the same column in every row."""
    renamed = _renamed_columns(runs)
    rows = []
    for sections in runs:
        row: dict[str, Any] = {}
        for section, values in sections.items():
            for name, value in values.items():
                row.setdefault(renamed.get((section, name), name), value)
        rows.append(row)
    return rows


def _renamed_columns(runs: Sequence[Sections]) -> Mapping[tuple[str, str], str]:
    """A new column for each section's name under which some job already has another value."""
    names: set[str] = set()
    clashes: set[tuple[str, str]] = set()
    for sections in runs:
        earlier: dict[str, list[Any]] = {}
        for section, values in sections.items():
            for name, value in values.items():
                others = earlier.setdefault(name, [])
                if not all(is_same(value, other) for other in others):
                    clashes.add((section, name))
                others.append(value)
        names.update(earlier)

    renamed = {}
    for section, name in sorted(clashes):
        column = name
        while column in names:
            column = f"{section}.{column}"
        names.add(column)
        renamed[section, name] = column
    return renamed
