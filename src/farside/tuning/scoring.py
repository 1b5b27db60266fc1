"""How a trial's value gets to its driver: always as a metric, so that no result need be loaded."""

from __future__ import annotations

import math
import os
import types
from collections.abc import Callable, Mapping
from typing import Any

from farside.node.function.context import context, report
from farside.state.files import json_lines, read_bytes


def number(value: Any) -> float | None:
    """None for what is not one number, be it Python's, NumPy's or a tensor."""
    try:
        return float(value) if hasattr(value, "__float__") else None
    except (TypeError, ValueError, RuntimeError, OverflowError):
        return None


class Scored:
    """A trial's function, which also reports what it returns. Stored pickles name this class."""

    def __init__(self, function: Callable[..., Any], metric: str) -> None:
        self.__wrapped__, self._metric = function, metric

    def __call__(self, /, **params: Any) -> Any:
        result = self.__wrapped__(**params)
        if isinstance(result, types.CoroutineType):
            import asyncio

            result = asyncio.run(result)
        if context().rank:
            return result
        named = isinstance(result, Mapping)
        value = number(result.get(self._metric) if named else result)
        # A bare number may be something else than the metric that was reported by name.
        if value is not None and (named or not math.isfinite(value) or not self._was_reported()):
            report(**{self._metric: value})
        return result

    def _was_reported(self) -> bool:
        rows = json_lines(read_bytes(os.environ["FARSIDE_METRICS_FILE"]))
        ranks = context().coordinator_address  # Else a `rank` is the user's own figure.
        return any(self._metric in row and not (ranks and row.get("rank")) for row in rows)
