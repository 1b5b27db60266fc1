"""A matplotlib backend that keeps each figure for the notebook that submitted the job."""

from __future__ import annotations

import contextlib
import io
import sys
from importlib import import_module

FigureCanvas = import_module("matplotlib.backends.backend_agg").FigureCanvasAgg
_shown: list[bytes] = []


def show(*, block: bool | None = None) -> None:
    """Keep each open figure as a PNG, and close it, as a notebook does."""
    pyplot = sys.modules["matplotlib.pyplot"]
    for number in pyplot.get_fignums():
        picture = io.BytesIO()
        pyplot.figure(number).savefig(picture, format="png", bbox_inches="tight")
        _shown.append(picture.getvalue())
    pyplot.close("all")


def take() -> list[bytes]:
    """The pictures that were shown since the last call, and those of the figures still open."""
    with contextlib.suppress(Exception):  # One that cannot be drawn must not cost the result.
        show()
    pictures = list(_shown)
    _shown.clear()
    return pictures
