"""Reads the CSV files of a `catalog` folder. A fault is a `SpecError` with its file and line."""

from __future__ import annotations

import csv
import math
from collections.abc import Callable, Sequence
from typing import TypeVar

from farside.catalog.machines import MachineType, Prices
from farside.model.errors import SpecError

T = TypeVar("T")
Row = dict[str, str]


def read_table(path: str, regions: Sequence[str], parse: Callable[[Row], T]) -> list[T]:
    """What `parse` makes of each row that is for one of the regions."""
    try:
        with open(path, encoding="utf-8-sig", errors="replace", newline="") as file:
            lines = csv.reader(file)
            header = next(lines, [])
            columns = {name: index for index, name in enumerate(header)}
            region_column = columns["region"]
            parsed = []
            for cells in lines:
                if not cells:
                    continue
                if len(cells) != len(header):
                    raise ValueError(f"there are {len(cells)} values for {len(header)} columns")
                if cells[region_column] in regions:
                    parsed.append(parse(dict(zip(header, cells))))
            return parsed
    except OSError as error:
        raise SpecError(f"catalog: {path} cannot be read ({error.strerror}).") from None
    except KeyError as column:
        raise SpecError(f"catalog: {path}, line 1: the column {column} is missing.") from None
    except (ValueError, csv.Error) as problem:
        raise SpecError(f"catalog: {path}, line {lines.line_num}: {problem}.") from None


def read_machine_types(
    path: str, regions: Sequence[str], parse: Callable[[Row], MachineType]
) -> list[MachineType]:
    """A table of machine types, which must have some in each of the regions."""
    machines = read_table(path, regions, parse)
    absent = set(regions) - {machine.region for machine in machines}
    if absent:
        raise SpecError(f"catalog: {path} has no row for the region {min(absent)!r}.")
    return machines


def number(row: Row, column: str) -> float:
    """A cell's number, as an `int` if it is whole."""
    try:
        value = float(row[column])
    except ValueError:
        value = math.nan
    if not 0 <= value < math.inf:
        raise ValueError(f"{column} must be a number, zero or more, and not {row[column]!r}")
    return int(value) if value.is_integer() else value


def number_or_zero(row: Row, column: str) -> float:
    """A cell's number, or 0 if the cell is empty."""
    return number(row, column) if row[column] else 0


def prices(row: Row, on_demand_column: str, spot_column: str) -> Prices:
    """Two cells' prices. One that is empty or zero is unknown."""
    on_demand = number_or_zero(row, on_demand_column)
    spot = number_or_zero(row, spot_column)
    return (on_demand or None, spot or None)
