"""Gives a function's job the levels and formats that its script set up with `logging`."""

from __future__ import annotations

import logging
import sys
from collections.abc import Mapping
from typing import Any

_STYLES = {logging.StrFormatStyle: "{", logging.StringTemplateStyle: "$"}
_BASIC_ARGUMENTS = [logging.BASIC_FORMAT, "", "%"]
_DEFAULT_HANDLER = {"stream": "stderr", "level": 0, "format": _BASIC_ARGUMENTS}


def describe() -> dict[str, Any] | None:
    """This process's logging set-up, as plain data. None if the root logger is as it began."""
    root = logging.getLogger()
    handlers = [_describe_handler(each) for each in root.handlers if _stream_of(each)]
    if not handlers and root.handlers and root.level < logging.WARNING:
        # A file or a widget of the submitter's is not the job's, so these go to its log.
        handlers = [_DEFAULT_HANDLER]
    # A first `logging.warning()` sets this up, and must not undo a `basicConfig` in the function.
    is_implicit = handlers == [_DEFAULT_HANDLER] and root.level == logging.WARNING
    if not handlers or is_implicit:
        return None
    levels = {
        name: logger.level
        for name, logger in root.manager.loggerDict.items()
        if isinstance(logger, logging.Logger) and logger.level
    }
    return {"levels": {**levels, "": root.level}, "handlers": handlers}


def _stream_of(handler: logging.Handler) -> str | None:
    """The name of the job's stream for a plain `StreamHandler`. None for any other handler."""
    if type(handler) is not logging.StreamHandler:
        return None
    return "stdout" if handler.stream is sys.stdout else "stderr"


def _describe_handler(handler: logging.Handler) -> dict[str, Any]:
    arguments = _format_arguments(handler.formatter or logging.Formatter())
    return {"stream": _stream_of(handler), "level": handler.level, "format": arguments}


def _format_arguments(formatter: logging.Formatter) -> list[Any]:
    """Return the arguments that rebuild a formatter, or the basic ones if a job could not use it.

    That is so for a subclass, and for a format with fields from filters, factories or defaults.
    """
    if type(formatter) is not logging.Formatter:
        return _BASIC_ARGUMENTS
    style = _STYLES.get(type(formatter._style), "%")
    arguments: list[Any] = [formatter._style._fmt, formatter.datefmt or "", style]
    bare_record = logging.LogRecord("", logging.INFO, "", 0, "", None, None)
    try:
        logging.Formatter(*arguments).format(bare_record)
    except ValueError:
        return _BASIC_ARGUMENTS
    return arguments


def configure(described: Mapping[str, Any]) -> None:
    """Set up this process's logging as `describe` found it in another."""
    for name, level in described["levels"].items():
        logging.getLogger(name).setLevel(level)
    for each in described["handlers"]:
        handler = logging.StreamHandler(getattr(sys, each["stream"]))
        handler.setLevel(each["level"])
        handler.setFormatter(logging.Formatter(*each["format"]))
        logging.getLogger().addHandler(handler)
