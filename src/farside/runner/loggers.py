"""Gives a function's job the levels and formats that its script set up with `logging`."""

from __future__ import annotations

import logging
import sys
from collections.abc import Mapping
from typing import Any

_STYLES = {logging.StrFormatStyle: "{", logging.StringTemplateStyle: "$"}
_BASIC = [logging.BASIC_FORMAT, "", "%"]
_IMPLIED = {"stream": "stderr", "level": 0, "format": _BASIC}


def describe() -> dict[str, Any] | None:
    """This process's set-up as plain data. None if the root logger is as it began."""
    root = logging.getLogger()
    handlers = [_describe_handler(each) for each in root.handlers if _stream_of(each)]
    if not handlers and root.handlers and root.level < logging.WARNING:
        # A file or a widget of the submitter's is not the job's, so these go to its log.
        handlers = [_IMPLIED]
    # A first `logging.warning()` sets this up, and must not undo a `basicConfig` in the function.
    if not handlers or (handlers == [_IMPLIED] and root.level == logging.WARNING):
        return None
    named = root.manager.loggerDict.items()
    levels = {name: each.level for name, each in named if isinstance(each, logging.Logger)}
    levels = {name: level for name, level in levels.items() if level}
    return {"levels": {**levels, "": root.level}, "handlers": handlers}


def _stream_of(handler: logging.Handler) -> str | None:
    if type(handler) is not logging.StreamHandler:
        return None
    return "stdout" if handler.stream is sys.stdout else "stderr"


def _describe_handler(handler: logging.Handler) -> dict[str, Any]:
    formatter = handler.formatter or logging.Formatter()
    arguments = _BASIC
    if type(formatter) is logging.Formatter and _has_usual_fields(formatter):
        style = _STYLES.get(type(formatter._style), "%")
        arguments = [formatter._style._fmt, formatter.datefmt or "", style]
    return {"stream": _stream_of(handler), "level": handler.level, "format": arguments}


def _has_usual_fields(formatter: logging.Formatter) -> bool:
    """Others come from filters, factories or defaults, which do not travel."""
    record = logging.LogRecord("", logging.INFO, "", 0, "", None, None)
    style = _STYLES.get(type(formatter._style), "%")
    try:
        logging.Formatter(formatter._style._fmt, style=style).format(record)  # type: ignore[arg-type]
    except ValueError:
        return False
    return True


def configure(described: Mapping[str, Any]) -> None:
    for name, level in described["levels"].items():
        logging.getLogger(name).setLevel(level)
    for each in described["handlers"]:
        handler = logging.StreamHandler(getattr(sys, each["stream"]))
        handler.setLevel(each["level"])
        handler.setFormatter(logging.Formatter(*each["format"]))
        logging.getLogger().addHandler(handler)
