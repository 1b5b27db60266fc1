"""What a submit would create."""

from __future__ import annotations

import os
import re
import shlex
from collections import Counter
from typing import TYPE_CHECKING, Any

from farside.backends.api import Request
from farside.client.console import printable, printable_lines
from farside.model.record import Record
from farside.model.resources import Resources
from farside.model.units import count_of, format_cost, format_duration, format_size

if TYPE_CHECKING:
    from farside.pack.project_bundle import BundlePreview

_MOST_NAMED = 20  # Files and folders, in a plan's text.


def what_runs(record: Record) -> dict[str, str]:
    if record.command:
        return {"command": shlex.join(record.command)}
    return {"function": record.call.title if record.call else ""}


def table(rows: dict[str, str]) -> str:
    width = max(map(len, rows))
    return "\n".join(printable(f"{name:{width}}  {value}") for name, value in rows.items())


def spelt(value: object) -> str:
    """An option's value, for reading."""
    if isinstance(value, dict):
        return ", ".join(f"{name}={text}" for name, text in value.items())
    return ", ".join(value) if isinstance(value, (list, tuple)) else str(value)


def further_options(record: Record) -> dict[str, str]:
    """The options that the name, target, folder and resources do not already show."""
    shown = ("name", "on", "workdir", "cpus", "memory", "gpus")
    options = {name: value for name, value in record.options.items() if name not in shown}
    figures: dict[str, str] = {
        n: format_duration(options[n])
        for n in ("timeout", "queue_timeout", "keep_warm")
        if n in options
    }
    figures |= {
        n: format_size(options[n])
        for n in ("gpu_memory", "disk", "shm", "max_project_size", "max_log_size")
        if n in options
    }
    return {name: figures.get(name) or spelt(value) for name, value in options.items()}


def _summary(files: dict[str, int]) -> str:
    """Their number and size, and their names: where they are many, by folder."""
    names = list(files)
    if len(names) > _MOST_NAMED:
        tops = Counter(re.sub(r"^((?:\.\./)*[^/]+/).*", r"\1", name) for name in names)
        names = [f"{top} ({count})" if top.endswith("/") else top for top, count in tops.items()]
    if len(names) > _MOST_NAMED:
        names = [*names[:_MOST_NAMED], "… (--json lists all)"]
    return f"{count_of(len(files), 'file')}, {format_size(sum(files.values()))}: {', '.join(names)}"


class Plan:
    """Print it to read it. `price` is in USD an hour."""

    def __init__(
        self, record: Record, request: Request[Any], preview: BundlePreview | None
    ) -> None:
        environment, files, notes = preview or (None, {}, [])
        self._packages = list(environment.required) if environment else []
        self._optional = list(environment.optional) if environment else []
        self._files = {os.path.relpath(path, record.cwd): size for path, size in files.items()}
        self._notes = [*request.offer.notes, *request.offer.detached_notes, *notes]
        self._record = record
        self._request = request
        self.target = record.target
        self.resources = record.spec.resources
        self.price = request.offer.price

    def _json(self) -> dict[str, Any]:
        return {
            **described(self._record, self.resources),
            "place": self._request.offer.place,
            "price": self.price,
            "request": self._request.body,
            "notes": self._notes,
            "packages": self._packages,
            "optional_packages": self._optional,
            "files": [{"path": path, "size": size} for path, size in self._files.items()],
        }

    def _what_travels(self) -> dict[str, str]:
        rows = {
            "packages": ", ".join(self._packages),
            "if possible": ", ".join(self._optional),
            "files": self._files and _summary(self._files),
        }
        return {name: text for name, text in rows.items() if text}

    def __repr__(self) -> str:
        record, offer = self._record, self._request.offer
        rows = {
            "name": record.name,
            **what_runs(record),
            "directory": record.cwd,
            "target": f"{record.target} ({offer.place})",
            "resources": str(self.resources),
            **further_options(record),
            **self._what_travels(),
            "price": f"{format_cost(self.price)} an hour" if self.price else "free",
        }
        notes = map(printable, self._notes)
        if self._request.document:  # So that the platform's own tool can read all of it.
            from farside.config.documents import to_yaml

            return to_yaml(self._request.body, "\n".join([table(rows), *notes]))
        return "\n".join(filter(None, [table(rows), printable_lines(self._request.text), *notes]))


def described(record: Record, resources: Resources) -> dict[str, Any]:
    """The JSON fields that a plan and a job have in common."""
    return {
        "name": record.name,
        "target": record.target,
        "command": record.command,
        "function": record.call and record.call.title,
        "workdir": record.cwd,
        "resources": {
            "cpus": resources.cpus,
            "cpu_limit": resources.cpu_limit,
            "memory": resources.memory,
            "memory_limit": resources.memory_limit,
            "gpus": [str(request) for request in resources.gpus],
        },
        "options": record.options,
    }
