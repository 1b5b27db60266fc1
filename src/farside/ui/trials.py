"""A sweep's trials, compared in a table and in plots."""

from __future__ import annotations

from typing import Any

from farside.model.units import format_cost, format_duration, format_size
from farside.tuning.sweep import Trial
from farside.ui.plots import Plot, drawable

_LOGARITHMIC_RATIO = 100  # A parameter whose values span this factor gets a logarithmic axis.
_ORDER_AXIS = "trial"


def _as_cell(value: object) -> object:
    """A parameter's value for the page: text, unless it is a number, by which the page can sort."""
    if isinstance(value, bool) or drawable(value) is None:
        return str(value)
    return value


def table_row(trial: Trial) -> dict[str, Any]:
    """A trial for the page's table. Each figure of usage is a number to sort by, and its text."""
    usage = trial.status.usage
    return {
        "number": trial.number,
        "job": trial.job.id if trial.job else None,
        "params": {name: _as_cell(value) for name, value in trial.params.items()},
        "value": trial.value,
        "state": trial.status.state,
        "reason": trial.status.reason,
        "message": trial.status.message,
        "time": [usage.wall_seconds, format_duration(usage.wall_seconds)],
        "memory": [usage.peak_memory, format_size(usage.peak_memory)],
        "cost": [usage.cost, format_cost(usage.cost)],
    }


def scatter_plots(metric: str, trials: list[Trial]) -> list[Plot]:
    """Plots of the value against each parameter that varies, and against the trials' order."""
    with_value = [trial for trial in trials if trial.value is not None]
    if not with_value:
        return []
    plots = []
    names = dict.fromkeys(name for trial in with_value for name in trial.params)  # In order.
    for name in names:
        with_parameter = [trial for trial in with_value if name in trial.params]
        xs = [trial.params[name] for trial in with_parameter]
        varies = len({repr(x) for x in xs}) > 1
        if varies:
            plots.append(_scatter(metric, name, xs, with_parameter))
    numbers = [trial.number for trial in with_value]
    plots.append(_scatter(metric, _ORDER_AXIS, numbers, with_value))
    return plots


def _scatter(metric: str, axis: str, xs: list[Any], trials: list[Trial]) -> Plot:
    """A plot of each trial's value against its x. The xs are categories unless all are numbers."""
    plot: Plot = {"title": f"{metric} by {axis}", "x": axis, "dots": True}
    cells = [_as_cell(x) for x in xs]
    positions = [number for number in map(drawable, cells) if number is not None]
    if len(positions) == len(cells):
        is_wide = 0 < min(positions) * _LOGARITHMIC_RATIO <= max(positions)
        plot["logX"] = is_wide and axis != _ORDER_AXIS
    else:
        categories = sorted({str(cell) for cell in cells})
        plot["categories"] = categories
        positions = [categories.index(str(cell)) for cell in cells]
    points = [(x, trial.value, f"trial {trial.number}") for x, trial in zip(positions, trials)]
    plot["lines"] = [{"label": "", "points": points}]
    return plot
