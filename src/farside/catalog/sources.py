"""Where a catalog comes from: a folder of tables, or the provider. Both are cached."""

from __future__ import annotations

import contextlib
import marshal
import os
import time
from collections.abc import Callable, Sequence
from typing import Any

from farside.catalog import ec2, gce, tables
from farside.catalog.machines import Catalog, Machine, in_bulk
from farside.model.errors import TargetError
from farside.model.units import format_duration
from farside.state.build_once import key_of
from farside.state.files import read_bytes, stamp, write_whole

_CURE = "Check the credentials and what they may read, or set the target's `catalog`."
_FORMAT = 1, marshal.version  # Rows are cached as tuples, so the first changes with their fields.


def load(
    provider: str,
    regions: Sequence[str],
    cache: str,
    *,
    folder: str | None = None,
    connect: Callable[..., Any],
    project: str | None = None,
) -> Catalog:
    """The catalog of "ec2" or "gce". Prices are kept for a day, and EC2's for spot for an hour.

    If the provider then fails, the old ones serve with a note; with none, it is a `TargetError`.
    """
    regions, notes, quotes = tuple(sorted(set(regions))), list[str](), dict[str, Any]()

    def cached(subject: str, hours: int, fetch: Callable[[], Any]) -> tuple[float, Any]:
        path, now = f"{cache}/{key_of(_FORMAT, subject, project, regions)}", time.time()
        then, value = _recall(path)
        if 0 <= now - then < hours * 3600:
            return then, value
        try:
            return now, _keep(path, now, fetch())
        except Exception as error:  # The libraries' errors have no other parent in common.
            failed = f"{subject} could not be fetched ({' '.join(str(error).split())})."
            if value is None and isinstance(error, TargetError):  # It names its own cure.
                raise
            if value is None:
                raise TargetError(f"{failed} {_CURE}") from error
            notes.append(f"{failed} Those in use are {format_duration(abs(now - then))} old.")
            return then, value

    if folder is not None:
        then, rows = _folder(provider, regions, cache, os.path.expanduser(folder))
    elif provider == "gce":
        then, rows = cached("GCE prices", 24, lambda: gce.fetch(connect, regions, project))
    else:
        then, rows = cached("EC2 prices", 24, lambda: ec2.fetch(connect, regions))
        try:
            _, quotes = cached("EC2 spot prices", 1, lambda: ec2.quotes(connect, regions))
        except TargetError as error:  # Machines on demand can still be had.
            notes.append(str(error))
    with in_bulk():
        machines, cards = (list(map(Machine._make, rows[index])) for index in (0, 2))
    day = time.strftime("%Y-%m-%d", time.gmtime(then))
    return Catalog(provider, regions, day, machines, rows[1], cards, quotes, tuple(notes))


def _folder(provider: str, regions: Sequence[str], cache: str, folder: str) -> tuple[float, Any]:
    files = tables.paths(provider, folder)
    path = f"{cache}/{key_of(_FORMAT, regions, files, *map(stamp, files))}"
    rows = _recall(path)[1] or _keep(path, 0, tables.read(provider, regions, folder))
    return os.path.getmtime(files[0]), rows


def _recall(path: str) -> tuple[float, Any]:
    with contextlib.suppress(OSError, EOFError, ValueError, TypeError), in_bulk():
        then, value = marshal.loads(read_bytes(path))
        return float(then), value
    return 0, None


def _keep(path: str, now: float, value: Any) -> Any:
    """Marshalled, with equal values stored once, a catalog loads four times as fast as JSON."""
    seen: dict[object, object] = {}

    def shared(item: Any) -> Any:
        if isinstance(item, dict):
            return {shared(key): shared(each) for key, each in item.items()}
        item = tuple(map(shared, item)) if isinstance(item, (list, tuple)) else item
        return seen.setdefault((type(item), item), item)

    with contextlib.suppress(OSError):  # Without a cache it is only slower.
        os.makedirs(os.path.dirname(path), exist_ok=True)
        write_whole(path, [marshal.dumps((now, shared(value)))])
    return value
