"""What the page asks, answered with plain values. Nothing here knows of HTTP."""

from __future__ import annotations

import contextlib
import itertools
import time
from collections.abc import Iterator
from functools import lru_cache, partial
from typing import Any

from farside.client.handle import Handle, Tail
from farside.client.html import facts
from farside.client.job import Job
from farside.client.plan import further_options, what_runs
from farside.client.waiting import stop_all
from farside.model.errors import Error, SpecError, TargetError, suggest
from farside.model.record import Record
from farside.model.status import State, Status
from farside.model.units import format_cost, format_duration, format_size
from farside.state.home import Home
from farside.state.job_index import JobStore
from farside.tuning.ledger import DRIVER_LABELS, SWEEP_LABEL
from farside.tuning.sweep import Trial, best_first, sweep_of
from farside.ui import downloads
from farside.ui.logs import LogBuffer
from farside.ui.plots import Plot, Plots
from farside.ui.status_cache import JobRow, StatusCache
from farside.ui.trials import scatter_plots, table_row

Answer = dict[str, Any]

PAGE = 50
_MOST_OUTPUTS = 500
_LEADERS = 5  # Trials whose curves are drawn together.
_OPEN = 32  # Logs, and sets of plots, that are kept ready.
_STATES = {
    "": [],
    "sweeps": [],  # Their drivers, which lie behind all of their trials.
    "active": [state for state in State if not state.final],
    **{state.value: [state] for state in State},
}


def _matches(words: list[str], record: Record) -> bool:
    labels = (f"{key}={value}" for key, value in record.spec.labels.items())
    text = " ".join([record.id, record.name, record.target, record.group or "", *labels]).lower()
    return all(word in text for word in words)


def _brief(row: JobRow) -> Answer:
    brief: Answer = {"id": row.id, "problem": row.problem}
    if row.handle:
        record = row.handle.record
        age = format_duration(max(1, round(time.time() - record.submitted)))
        brief |= {"name": record.name, "target": record.target, "age": age}
    if status := row.status:
        brief |= {"state": status.state, "reason": status.reason, "message": status.message}
        if (usage := status.usage).wall_seconds:
            brief["time"] = format_duration(usage.wall_seconds)
        if usage.peak_memory:
            brief["memory"] = format_size(usage.peak_memory)
        if usage.cost:
            brief["cost"] = format_cost(usage.cost)
    return brief


class Answers:
    """A job or a file that is not there is a `FileNotFoundError`."""

    def __init__(self, home: Home) -> None:
        self._store, self._survey = JobStore(home), StatusCache(home)
        self._log, self._plots = lru_cache(_OPEN)(LogBuffer), lru_cache(_OPEN)(Plots)

    def _row(self, id: str) -> JobRow:
        if not self._store.exists(id):
            raise FileNotFoundError(f"There is no job {id}; it may have been removed.")
        return self._survey.row(id)

    def _seen(self, id: str) -> tuple[Handle, Status]:
        row = self._row(id)
        if not row.handle or row.problem:
            raise TargetError(row.problem)
        return row.handle, row.status or row.handle.status()

    def jobs(self, state: str, search: str, page: int) -> Answer:
        if state not in _STATES:
            raise SpecError(f"{state!r} is not a state. {suggest(state, filter(None, _STATES))}")
        words = search.lower().split()
        if state == "sweeps":
            words += map("=".join, DRIVER_LABELS.items())
        rows = self._survey.rows(_STATES[state], partial(_matches, words) if words else None)
        found = list(itertools.islice(rows, page * PAGE, (page + 1) * PAGE + 1))
        return {"jobs": [_brief(row) for row in found[:PAGE]], "more": len(found) > PAGE}

    def job(self, id: str) -> Answer:
        row = self._row(id)
        if not (handle := row.handle):
            return _brief(row)
        record, spec = handle.record, handle.record.spec
        details = {
            **what_runs(record),
            "directory": record.cwd,
            "submitted": time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(record.submitted)),
            **({"group": record.group} if record.group else {}),
            **further_options(record),
        }
        # Where the number of GPUs is left open, so is that of the ranks.
        gpus = max((ask.count or 8 for ask in spec.resources.gpus), default=0)
        return {
            **_brief(row),
            "facts": list(facts(handle, row.status).items()) if row.status else [],
            "details": list(details.items()),
            "ranks": spec.servers + spec.node_count * spec.workers(gpus),
            "is_sweep": sweep_of(Job(handle)) is not None,
            "of_sweep": sweep
            if self._store.exists(sweep := spec.labels.get(SWEEP_LABEL, ""))
            else None,
            "far": not handle.backend.capabilities.is_this_machine,
        }

    def log(self, id: str, offset: int, rank: int | None) -> Answer:
        handle, status = self._seen(id)
        return self._log(handle, rank).since(offset, status)

    def whole_log(self, id: str) -> Iterator[bytes]:
        handle, status = self._seen(id)
        return (data for _, data in Tail(handle).read(status))

    def plots(self, id: str) -> Answer:
        handle, status = self._seen(id)
        return self._plots(handle).draw(status)

    def trials(self, id: str) -> Answer:
        handle, status = self._seen(id)
        if not (sweep := sweep_of(Job(handle))):
            raise SpecError(f"Job {id} is not a sweep.")
        trials = sweep.trials
        valued = (trial for trial in trials if trial.value is not None)
        leaders = best_first(valued, sweep.minimize)[:_LEADERS]
        return {
            "metric": sweep.metric,
            "minimize": sweep.minimize,
            "best": leaders[0].number if leaders else None,
            "trials": [table_row(trial) for trial in trials],
            "plots": [*self._curves(sweep.metric, leaders), *scatter_plots(sweep.metric, trials)],
            "over": status.state.final and all(trial.status.state.final for trial in trials),
        }

    def _curves(self, metric: str, trials: list[Trial]) -> list[Plot]:
        """One plot of the trials that reported the metric more than once, if any did."""
        lines, axis = [], ""
        for trial in trials:
            with contextlib.suppress(Error, OSError):  # Its value is known all the same.
                plots = self.plots(trial.job.id)["metrics"] if trial.job else []
                own = next((plot for plot in plots if plot["title"] == metric), None)
                if own and own["lines"] and len(points := own["lines"][0]["points"]) > 1:
                    lines.append({"label": f"trial {trial.number}", "points": points})
                    axis = own["x"]
        return [{"title": f"{metric} of the best", "x": axis, "lines": lines}] if lines else []

    def outputs(self, id: str) -> Answer:
        handle, status = self._seen(id)
        sizes = list(downloads.outputs(handle).items())
        files = [{"name": n, "size": format_size(size)} for n, size in sizes[:_MOST_OUTPUTS]]
        return {"files": files, "count": len(sizes), "over": status.state.final}

    def output(self, id: str, name: str) -> Iterator[bytes]:
        return downloads.output(self._seen(id)[0], name)

    def cancel(self, id: str) -> Answer:
        """The job may take its grace period after this. A sweep's trials go with its driver."""
        self._row(id)
        stop_all([handle := self._survey.handle(id)])
        if sweep := sweep_of(Job(handle)):
            sweep.cancel()
        return {}
