"""Keeps a cloud's prices on disk, since fetching them takes seconds."""

from __future__ import annotations

import contextlib
import marshal
import os
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from farside.catalog.machines import Catalog, CustomRate, MachineType, SpotQuotes, in_bulk
from farside.model.debug_log import debug
from farside.model.errors import TargetError
from farside.model.units import format_duration
from farside.state.build_once import key_of
from farside.state.files import read_bytes, stamp, write_whole

_FORMAT = (1, marshal.version)  # Rows are cached as tuples, so the first changes with their fields.
_PRICES_LAST = 24 * 3600  # Seconds.
_QUOTES_LAST = 3600
_CHECK_LOGIN = "Check the credentials and what they may read"


class Tables(NamedTuple):
    """The rows of a catalog."""

    machines: Sequence[MachineType]
    rates: Sequence[CustomRate] = ()
    cards: Sequence[MachineType] = ()


class _Entry(NamedTuple):
    fetched: float
    value: Any  # None if there is none. In one that was read from disk, rows are plain tuples.


def cached_catalog(
    cache: str, title: str, regions: Sequence[str], fetch: Callable[[], Iterable[MachineType]]
) -> Catalog:
    """The catalog of the types that `fetch` gives, which is called at most once a day.

    If it then fails, the old prices serve with a note. With none, it is a `TargetError`.
    """
    prices = PriceCache(cache, title, regions, cure=f"{_CHECK_LOGIN}.")
    return prices.fetched(lambda: Tables(list(fetch())))


class PriceCache:
    """The prices of one cloud in some regions, as a folder keeps them.

    If fetching new ones fails, the old ones serve with a note. With none, it is a `TargetError`.
    """

    def __init__(
        self,
        folder: str,
        title: str,
        regions: Sequence[str],
        *,
        account: str | None = None,
        cure: str = f"{_CHECK_LOGIN}, or set the target's `catalog`.",
    ) -> None:
        self.regions = tuple(sorted(set(regions)))
        self._folder = folder
        self._title = title
        self._account = account
        self._cure = cure
        self._notes: list[str] = []

    def fetched(self, fetch: Callable[[], Tables]) -> Catalog:
        """The catalog from the cloud's API, fetched at most once a day."""
        return self._catalog(self._get(f"{self._title} prices", _PRICES_LAST, fetch))

    def with_quotes(self, catalog: Catalog, fetch: Callable[[], SpotQuotes]) -> Catalog:
        """Add the spot prices of each zone, fetched at most once an hour."""
        try:
            quotes = self._get(f"{self._title} spot prices", _QUOTES_LAST, fetch).value
        except TargetError as error:  # Machines on demand can still be had.
            quotes = {}
            self._notes.append(str(error))
        return catalog._replace(quotes=quotes, notes=tuple(self._notes))

    def from_files(self, paths: Sequence[str], read: Callable[[], Tables]) -> Catalog:
        """The catalog in some files, read again once they change. Its date is the first one's."""
        stamps = [stamp(path) for path in paths]
        cache_path = f"{self._folder}/{key_of(_FORMAT, self.regions, paths, *stamps)}"
        tables = _read(cache_path).value
        if not tables:
            tables = read()
            _write(cache_path, _Entry(0, tables))
        return self._catalog(_Entry(os.path.getmtime(paths[0]), tables))

    def _catalog(self, entry: _Entry) -> Catalog:
        machines, rates, cards = entry.value
        with in_bulk():
            return Catalog(
                title=self._title,
                regions=self.regions,
                as_of=time.strftime("%Y-%m-%d", time.gmtime(entry.fetched)),
                machines=list(map(MachineType._make, machines)),
                notes=tuple(self._notes),
                cards=list(map(MachineType._make, cards)),
                rates=list(map(CustomRate._make, rates)),
            )

    def _get(self, subject: str, lifetime: float, fetch: Callable[[], object]) -> _Entry:
        path = f"{self._folder}/{key_of(_FORMAT, subject, self._account, self.regions)}"
        now = time.time()
        old = _read(path)
        age = now - old.fetched
        if 0 <= age < lifetime:
            return old
        debug(f"fetching {subject} for {', '.join(self.regions)}")
        try:
            new = _Entry(now, fetch())
            _write(path, new)
            return new
        except Exception as error:  # The libraries' errors have no other parent in common.
            cause = " ".join(str(error).split())
            failure = f"{subject} could not be fetched ({cause})."
            if old.value is not None:
                self._notes.append(f"{failure} Those in use are {format_duration(abs(age))} old.")
                return old
            if isinstance(error, TargetError):  # It names its own cure.
                raise
            raise TargetError(f"{failure} {self._cure}") from error


def _read(path: str) -> _Entry:
    with contextlib.suppress(OSError, EOFError, ValueError, TypeError), in_bulk():
        fetched, value = marshal.loads(read_bytes(path))
        return _Entry(float(fetched), value)
    return _Entry(0, None)


def _write(path: str, entry: _Entry) -> None:
    """Marshal an entry, with equal values stored once. That loads four times as fast as JSON."""
    seen: dict[object, object] = {}

    def shared(item: Any) -> Any:
        if isinstance(item, dict):
            return {shared(key): shared(value) for key, value in item.items()}
        if isinstance(item, (list, tuple)):
            item = tuple(map(shared, item))
        return seen.setdefault((type(item), item), item)

    with contextlib.suppress(OSError):  # Without a cache it is only slower.
        os.makedirs(os.path.dirname(path), exist_ok=True)
        write_whole(path, [marshal.dumps((entry.fetched, shared(entry.value)))])
