"""What a submit would create, and the descriptions that a plan and a job have in common."""

from __future__ import annotations

import os
import re
import shlex
from collections import Counter
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from farside.backends.api import Request
from farside.client.console import printable, printable_lines
from farside.model.attachments import is_value
from farside.model.command_flags import shown_command
from farside.model.record import Record
from farside.model.resources import Resources
from farside.model.units import count_of, format_cost, format_duration, format_size

if TYPE_CHECKING:
    from farside.client.cache.explaining import CacheOutcome
    from farside.pack.project_bundle import BundlePreview

_MOST_NAMED = 20  # Files and folders, in a plan's text.
_OPTIONS_SHOWN_ELSEWHERE = ("name", "on", "workdir", "cpus", "memory", "gpus")
_MOST_JOBS_SHOWN = 10
_DURATION_OPTIONS = ("timeout", "queue_timeout", "keep_warm")
_SIZE_OPTIONS = ("gpu_memory", "disk", "shm", "max_project_size", "max_log_size")


def what_runs(record: Record) -> dict[str, str]:
    """The row of a table that names a job's command or its function."""
    if command := shown_command(record):
        return {"command": shlex.join(command)}
    return {"function": record.call.title if record.call else ""}


def table(rows: dict[str, str]) -> str:
    """Names and their values in two columns, safe to print."""
    width = max(len(name) for name in rows)
    return "\n".join(printable(f"{name:{width}}  {value}") for name, value in rows.items())


def further_options(record: Record) -> dict[str, str]:
    """Rows for the options that the name, target, folder and resources do not already show."""
    options = dict(record.options)
    if any(map(is_value, record.spec.inputs)):  # Its parameters have those.
        inputs = options.pop("inputs")
        if others := {name: source for name, source in inputs.items() if not is_value(name)}:
            options["inputs"] = others
    return {
        name: _format_option(name, value)
        for name, value in options.items()
        if name not in _OPTIONS_SHOWN_ELSEWHERE
    }


def _format_option(name: str, value: Any) -> str:
    if name in _DURATION_OPTIONS:
        return format_duration(value)
    if name in _SIZE_OPTIONS:
        return format_size(value)
    if isinstance(value, dict):
        return ", ".join(f"{key}={text}" for key, text in value.items())
    if isinstance(value, (list, tuple)):
        if name == "after" and len(value) > _MOST_JOBS_SHOWN:  # As a group gives.
            return (
                f"{', '.join(value[:_MOST_JOBS_SHOWN])} and {len(value) - _MOST_JOBS_SHOWN:,} more"
            )
        return ", ".join(value)
    return str(value)


def common_json(record: Record, resources: Resources) -> dict[str, Any]:
    """The JSON fields that a plan and a job have in common."""
    return {
        "name": record.name,
        "target": record.target,
        "command": shown_command(record),
        "function": record.call.title if record.call else None,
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


def _describe_files(sizes: dict[str, int]) -> str:
    """Some files' number and size, and their names: where they are many, by folder."""
    names = list(sizes)
    if len(names) > _MOST_NAMED:
        names = _by_top_folder(names)
    if len(names) > _MOST_NAMED:
        names = [*names[:_MOST_NAMED], "… (--json lists all)"]
    total_size = format_size(sum(sizes.values()))
    return f"{count_of(len(sizes), 'file')}, {total_size}: {', '.join(names)}"


def _by_top_folder(paths: Iterable[str]) -> list[str]:
    """Paths with those below each top folder as one, such as `data/ (12)` or `../lib/ (3)`."""
    counts = Counter(re.sub(r"^((?:\.\./)*[^/]+/).*", r"\1", path) for path in paths)
    return [f"{top} ({count})" if top.endswith("/") else top for top, count in counts.items()]


class Plan:
    """What a submit would create. Print it to read it.

    `target` is the name of the chosen target, `resources` is a `Resources`, and `price` is in USD
    an hour.

    >>> plan = farside.command(["true"], cpus=1).plan()
    >>> plan.target, plan.resources.cpus, plan.price
    ('local', 1, 0.0)
    """

    def __init__(
        self, record: Record, request: Request[Any], preview: BundlePreview | None
    ) -> None:
        self._cache: CacheOutcome | None = None  # For a job with the option `cache`.
        self._record = record
        self._request = request
        self.target = record.target
        self.resources = record.spec.resources
        self.price = request.offer.price

        self._notes = [*request.offer.notes, *request.offer.detached_notes]
        self._files: dict[str, int] = {}  # Sizes, by the path from the job's directory.
        self._packages: list[str] = []
        self._optional: list[str] = []  # Packages that are installed if they can be.
        if preview:
            self._notes += preview.notes
            for path, size in preview.files.items():
                self._files[os.path.relpath(path, record.cwd)] = size
            if preview.environment:
                self._packages = list(preview.environment.required)
                self._optional = list(preview.environment.optional)

    def _json(self) -> dict[str, Any]:
        """What `farside plan --json` prints."""
        return {
            **common_json(self._record, self.resources),
            "place": self._request.offer.place,
            "price": self.price,
            "request": self._request.body,
            "notes": self._notes,
            "cache": self._cache.to_json() if self._cache else None,
            "packages": self._packages,
            "optional_packages": self._optional,
            "files": [{"path": path, "size": size} for path, size in self._files.items()],
        }

    def _rows(self) -> dict[str, str]:
        record = self._record
        rows = {
            "name": record.name,
            **what_runs(record),
            "directory": record.cwd,
            "target": f"{record.target} ({self._request.offer.place})",
            "resources": str(self.resources),
            **further_options(record),
        }
        if self._cache:
            rows["cache"] = str(self._cache)
        if self._packages:
            rows["packages"] = ", ".join(self._packages)
        if self._optional:
            rows["if possible"] = ", ".join(self._optional)
        if self._files:
            rows["files"] = _describe_files(self._files)
        rows["price"] = f"{format_cost(self.price)} an hour" if self.price else "free"
        return rows

    def __repr__(self) -> str:
        summary = table(self._rows())
        notes = [printable(note) for note in self._notes]
        if self._request.document:  # So that the platform's own tool can read all of it.
            from farside.config.documents import to_yaml

            comment = "\n".join([summary, *notes])
            return to_yaml(self._request.body, comment)
        parts = [summary, printable_lines(self._request.text), *notes]
        return "\n".join(part for part in parts if part)
