"""A job's metrics and usage as plots, whose size does not grow with the job's length."""

from __future__ import annotations

import math
import threading
import time
from typing import Any

from farside.client.handle import Handle
from farside.model.status import Status
from farside.state.files import json_lines
from farside.state.job_folder import METRICS, RUNNER_EVENTS, in_attempt

Plot = dict[str, Any]
Point = tuple[int, float, float]  # Its place in the line, x and y.

_AXES = ("step", "epoch", "iteration")
_BUCKETS = 400
_MOST_PLOTS = 48
_MOST_LINES = 16
_CHUNK = 2**20
_TURN = 0.5


def number(value: object) -> float | None:
    """The value, if it can be drawn."""
    drawable = isinstance(value, (int, float)) and abs(value) < 1e300  # Not NaN, either.
    return float(value) if drawable else None  # type: ignore[arg-type]


def _extremes(points: list[Point]) -> list[Point]:
    return [pick(points, key=lambda point: point[2]) for pick in (min, max)]


class Line:
    """Keeps the lowest and highest point of each stretch, so that no spike is lost."""

    def __init__(self) -> None:
        self.count = 0
        self._width = 1
        self._buckets: list[list[Point]] = []
        self._ends: list[Point] = []

    def add(self, x: float, y: float) -> None:
        point = self.count, x, y
        if self.count % self._width:
            self._buckets[-1] = _extremes([*self._buckets[-1], point])
        else:
            if len(old := self._buckets) == _BUCKETS:
                self._buckets = [_extremes(a + b) for a, b in zip(old[::2], old[1::2])]
                self._width *= 2
            self._buckets.append([point])
        self._ends = [*self._ends[:1], point]
        self.count += 1

    def points(self) -> list[tuple[float, ...]]:
        return [point[1:] for point in sorted(set(self._ends).union(*self._buckets))]


class Plots:
    """Reads each report once, however often it is asked."""

    def __init__(self, handle: Handle) -> None:
        self._handle = handle
        self._lock = threading.Lock()
        self._attempt, self._offset, self._rest = 1, 0, b""
        self._lines: dict[tuple[str, str], dict[str, Line]] = {}  # By metric and axis, and label.
        self._latest: dict[str, str] = {}
        # By attempt and time. Another machine tells only of its last samples, so they add up here.
        self._samples: dict[int, dict[float, tuple[float, int | None]]] = {}

    def draw(self, status: Status) -> dict[str, Any]:
        with self._lock:
            behind = self._read(status)
            metrics = [
                {
                    "title": name,
                    "x": axis,
                    "latest": self._latest[name],
                    "lines": [{"label": n, "points": line.points()} for n, line in lines.items()],
                }
                for (name, axis), lines in self._lines.items()
            ]
            usage, over = self._usage(status), status.state.final and not behind
            return {"metrics": metrics, "usage": usage, "behind": behind, "over": over}

    def _read(self, status: Status) -> bool:
        """True if more is left than one turn could take in."""
        deadline = time.monotonic() + _TURN
        while time.monotonic() < deadline:
            data = self._handle.read(in_attempt(self._attempt, METRICS), self._offset, _CHUNK)
            self._offset += len(data)
            whole, _, self._rest = (self._rest + data).rpartition(b"\n")
            for report in json_lines(whole):
                self._add(report)
            if len(data) < _CHUNK:
                if self._attempt >= status.attempt:
                    return False
                self._attempt, self._offset, self._rest = self._attempt + 1, 0, b""
        return True

    def _add(self, report: dict[str, Any]) -> None:
        axis = next((name for name in _AXES if number(report.get(name)) is not None), None)
        x = report.pop(axis) if axis else None
        labels = [f"rank {report.pop('rank')}"] if "rank" in report else []
        label = ", ".join(labels + [f"attempt {self._attempt}"] * (self._attempt > 1))
        for name, value in report.items():
            key = name, axis or "report"
            room = key in self._lines or len(self._lines) < _MOST_PLOTS
            if room and isinstance(value, (int, float)):
                lines, y = self._lines.setdefault(key, {}), number(value)
                self._latest[name] = f"{value:.5g}" if isinstance(value, float) else str(value)
                if y is not None and (label in lines or len(lines) < _MOST_LINES):
                    line = lines.setdefault(label, Line())
                    line.add(line.count + 1 if x is None else x, y)

    def _usage(self, status: Status) -> list[Plot]:
        samples, total = self._samples.setdefault(status.attempt, {}), status.usage
        for event in json_lines(self._handle.read(in_attempt(status.attempt, RUNNER_EVENTS))):
            if usage := event.get("usage"):
                samples[usage["wall_seconds"]] = usage["cpu_seconds"], event.get("memory")
        if not total.peak_memory:  # It has not run, or was never seen.
            return []
        memory, cpus, before = Line(), Line(), (0.0, 0.0)
        ending = {total.wall_seconds: (total.cpu_seconds, None)}
        for at, (spent, held) in sorted({**ending, **samples}.items()):
            if held is not None:
                memory.add(at, held)
            # The clock of CPU time ticks coarsely, so a brief stretch would show a false spike.
            if at - before[0] > (0.5 if cpus.count else 0):
                cpus.add(at, max(0, spent - before[1]) / (at - before[0]))
                before = at, spent
        asked = self._handle.resources
        peak = [{"label": "peak", "value": total.peak_memory}]
        return [
            _against("memory", "bytes", memory, asked.memory, asked.memory_limit, peak),
            _against("CPUs", "", cpus, asked.cpus, asked.cpu_limit, []),
        ]


def _against(
    title: str, unit: str, line: Line, asked: float | None, limit: float | None, marks: list[Any]
) -> Plot:
    bounds = {"asked for": asked, "limit": None if limit in (asked, math.inf) else limit}
    marks = marks + [{"label": n, "value": v, "bound": True} for n, v in bounds.items() if v]
    lines = [{"label": "", "points": line.points()}]
    return {"title": title, "x": "seconds", "unit": unit, "lines": lines, "marks": marks}
