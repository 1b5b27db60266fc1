"""The dashboard's API: what its page asks, answered with plain values, and nothing of HTTP."""

from __future__ import annotations

import contextlib
import itertools
import time
from collections.abc import Iterator
from functools import lru_cache, partial
from typing import Any

from farside.client.handle import Handle, Tail
from farside.client.html import summary_rows
from farside.client.job import Job
from farside.client.plan import further_options, what_runs
from farside.client.waiting import stop_all
from farside.model.errors import Error, SpecError, TargetError, suggest
from farside.model.record import Record
from farside.model.spec import JobSpec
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

JsonObject = dict[str, Any]  # A JSON object.

_JOBS_PER_PAGE = 50
_MOST_OUTPUTS = 500
_MOST_CURVES = 5  # The best so many trials have their curves drawn together.
_CACHE_SIZE = 32  # Logs, and sets of plots, that are kept ready.
_GPUS_IF_ALL = 8  # Assumed for each node of a job that asks for all that it has.

# The states that each choice of the page's filter lets through. With none, it lets all through.
_STATE_FILTERS = {
    "": [],
    "sweeps": [],  # Their drivers, which the whole list has behind all of their trials.
    "active": [state for state in State if not state.final],
    **{state.value: [state] for state in State},
}


class DashboardApi:
    """The answer to each request of the page, for the jobs of one home.

    A job or a file that is not there is a `FileNotFoundError`.
    """

    def __init__(self, home: Home) -> None:
        self._store = JobStore(home)
        self._statuses = StatusCache(home)
        self._log_of = lru_cache(_CACHE_SIZE)(LogBuffer)
        self._plots_of = lru_cache(_CACHE_SIZE)(Plots)

    def jobs(self, state: str, search: str, page: int) -> JsonObject:
        """One page of the jobs in a state that have every word of the search, newest first."""
        if state not in _STATE_FILTERS:
            choices = [name for name in _STATE_FILTERS if name]
            raise SpecError(f"{state!r} is not a state. {suggest(state, choices)}")
        words = search.lower().split()
        if state == "sweeps":
            words += [f"{key}={value}" for key, value in DRIVER_LABELS.items()]
        is_wanted = partial(_has_all_words, words) if words else None
        rows = self._statuses.rows(_STATE_FILTERS[state], is_wanted)

        start = page * _JOBS_PER_PAGE
        # One row beyond the page tells whether another page follows.
        found = list(itertools.islice(rows, start, start + _JOBS_PER_PAGE + 1))
        return {
            "jobs": [_summary(row) for row in found[:_JOBS_PER_PAGE]],
            "more": len(found) > _JOBS_PER_PAGE,
        }

    def job(self, id: str) -> JsonObject:
        """All that a job's own page shows at its top. A damaged job has only its summary."""
        row = self._row(id)
        handle = row.handle
        if not handle:
            return _summary(row)
        spec = handle.record.spec
        sweep_id = spec.labels.get(SWEEP_LABEL, "")
        return {
            **_summary(row),
            "facts": list(summary_rows(handle, row.status).items()) if row.status else [],
            "details": list(_details(handle.record).items()),
            "ranks": _rank_count(spec),
            "is_sweep": sweep_of(Job(handle)) is not None,
            "of_sweep": sweep_id if self._store.exists(sweep_id) else None,
            "far": not handle.backend.capabilities.is_this_machine,
        }

    def log(self, id: str, offset: int, rank: int | None) -> JsonObject:
        """What a job, or one of its ranks, has printed from an offset on."""
        handle, status = self._handle_and_status(id)
        return self._log_of(handle, rank).since(offset, status)

    def whole_log(self, id: str) -> Iterator[bytes]:
        handle, status = self._handle_and_status(id)
        return (data for _, data in Tail(handle).read(status))

    def plots(self, id: str) -> JsonObject:
        handle, status = self._handle_and_status(id)
        return self._plots_of(handle).draw(status)

    def trials(self, id: str) -> JsonObject:
        """A sweep's table of trials, and the plots that compare them."""
        handle, status = self._handle_and_status(id)
        sweep = sweep_of(Job(handle))
        if not sweep:
            raise SpecError(f"Job {id} is not a sweep.")
        trials = sweep.trials
        with_value = [trial for trial in trials if trial.value is not None]
        best = best_first(with_value, sweep.minimize)[:_MOST_CURVES]
        return {
            "metric": sweep.metric,
            "minimize": sweep.minimize,
            "best": best[0].number if best else None,
            "trials": [table_row(trial) for trial in trials],
            "plots": [*self._curves(sweep.metric, best), *scatter_plots(sweep.metric, trials)],
            "over": status.state.final and all(trial.status.state.final for trial in trials),
        }

    def outputs(self, id: str) -> JsonObject:
        """The first so many of a job's outputs, and how many it has in all."""
        handle, status = self._handle_and_status(id)
        sizes = downloads.outputs(handle)
        listed = itertools.islice(sizes.items(), _MOST_OUTPUTS)
        files = [{"name": name, "size": format_size(size)} for name, size in listed]
        return {"files": files, "count": len(sizes), "over": status.state.final}

    def output(self, id: str, name: str) -> Iterator[bytes]:
        """The contents of one of a job's outputs."""
        handle, _ = self._handle_and_status(id)
        return downloads.output(handle, name)

    def cancel(self, id: str) -> JsonObject:
        """Tell a job to stop, after which it may take its grace period.

        A sweep's trials go with its driver.
        """
        self._row(id)  # It raises if there is no such job.
        handle = self._statuses.handle(id)
        stop_all([handle])
        if sweep := sweep_of(Job(handle)):
            sweep.cancel()
        return {}

    def _row(self, id: str) -> JobRow:
        if not self._store.exists(id):
            raise FileNotFoundError(f"There is no job {id}; it may have been removed.")
        return self._statuses.row(id)

    def _handle_and_status(self, id: str) -> tuple[Handle, Status]:
        """A job that can be read. Raises `TargetError` if it is damaged or out of reach."""
        row = self._row(id)
        if not row.handle or row.problem:
            raise TargetError(row.problem)
        return row.handle, row.status or row.handle.status()

    def _curves(self, metric: str, trials: list[Trial]) -> list[Plot]:
        """One plot of the trials that reported the metric more than once, if any did."""
        lines = []
        x_axis = ""
        for trial in trials:
            plot = self._plot_of_metric(trial, metric)
            if not plot or not plot["lines"]:
                continue
            points = plot["lines"][0]["points"]
            if len(points) > 1:
                lines.append({"label": f"trial {trial.number}", "points": points})
                x_axis = plot["x"]
        if not lines:
            return []
        return [{"title": f"{metric} of the best", "x": x_axis, "lines": lines}]

    def _plot_of_metric(self, trial: Trial, metric: str) -> Plot | None:
        """A trial's own plot of a metric, if it has one that can be read."""
        if not trial.job:
            return None
        with contextlib.suppress(Error, OSError):  # Its value is known all the same.
            plots: list[Plot] = self.plots(trial.job.id)["metrics"]
            for plot in plots:
                if plot["title"] == metric:
                    return plot
        return None


def _has_all_words(words: list[str], record: Record) -> bool:
    """Whether each of these lower-case words is in a job's id, name, target, group or labels."""
    labels = [f"{key}={value}" for key, value in record.spec.labels.items()]
    text = " ".join([record.id, record.name, record.target, record.group or "", *labels]).lower()
    return all(word in text for word in words)


def _summary(row: JobRow) -> JsonObject:
    """A job's line in the list, with only those fields that are known."""
    summary: JsonObject = {"id": row.id, "problem": row.problem}
    if row.handle:
        record = row.handle.record
        age = format_duration(max(1, round(time.time() - record.submitted)))
        summary |= {"name": record.name, "target": record.target, "age": age}
    if status := row.status:
        summary |= {"state": status.state, "reason": status.reason, "message": status.message}
        usage = status.usage
        if usage.wall_seconds:
            summary["time"] = format_duration(usage.wall_seconds)
        if usage.peak_memory:
            summary["memory"] = format_size(usage.peak_memory)
        if usage.cost:
            summary["cost"] = format_cost(usage.cost)
    return summary


def _details(record: Record) -> dict[str, str]:
    """What was submitted, as the rows of a table."""
    details = {
        **what_runs(record),
        "directory": record.cwd,
        "submitted": time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(record.submitted)),
    }
    if record.group:
        details["group"] = record.group
    return {**details, **further_options(record)}


def _rank_count(spec: JobSpec) -> int:
    """How many ranks a job has. Where the number of GPUs is left open, this is a guess."""
    gpu_counts = [request.count or _GPUS_IF_ALL for request in spec.resources.gpus]
    gpus_per_node = max(gpu_counts, default=0)
    return spec.servers + spec.node_count * spec.workers(gpus_per_node)
