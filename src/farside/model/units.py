"""Numbers, sizes and durations: read as people write them, and written for people to read.

The parsers raise `ValueError` with the cause and the cure; the caller adds the option's name.
"""

from __future__ import annotations

import math
import re

_KIB = 2**10
MIB = 2**20
GIB = 2**30
_TIB = 2**40
_SIZE_UNITS = {"k": _KIB, "m": MIB, "g": GIB, "t": _TIB}
_AMBIGUOUS_FROM = 256  # A bare size below this is in GiB. From here up, MiB may be meant.

_MINUTE = 60
_HOUR = 60 * _MINUTE
_DAY = 24 * _HOUR
_WEEK = 7 * _DAY
_TIME_UNITS: dict[str, float] = {
    "ms": 0.001,
    **dict.fromkeys(["s", "sec", "secs", "second", "seconds"], 1),
    **dict.fromkeys(["m", "min", "mins", "minute", "minutes"], _MINUTE),
    **dict.fromkeys(["h", "hr", "hrs", "hour", "hours"], _HOUR),
    **dict.fromkeys(["d", "day", "days"], _DAY),
    **dict.fromkeys(["w", "week", "weeks"], _WEEK),
}

_NUMBER = r"(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:e[-+]?[0-9]{1,2})?"
_CPUS = rf"(?P<number>{_NUMBER})\s*(?P<milli>m?)"
_SIZE = rf"(?P<number>{_NUMBER})\s*(?:(?P<prefix>[kmgt])i?)?(?P<bytes>b?)"
_DURATION_TERM = rf"({_NUMBER})\s*([a-z]+)\s*"  # A number and its unit, such as `30 min`.
# The two clock forms name each field by its key in `_TIME_UNITS`.
_CLOCK_WITH_DAYS = r"(?P<d>[0-9]+)-(?P<h>[0-9]+)(?::(?P<m>[0-5]?[0-9]))?(?::(?P<s>[0-5]?[0-9]))?"
_CLOCK = r"(?P<h>[0-9]+):(?P<m>[0-5]?[0-9]):(?P<s>[0-5]?[0-9])"

_LONGEST_TEXT = 100
_LARGEST_NUMBER = 2**53  # Every whole number below this is exact as a float.
_MOST_COST_DECIMALS = 6


def int_if_whole(number: float) -> float:
    """The number as an `int` if it is whole, so that it prints and counts as one."""
    return int(number) if number == int(number) else number


def _normalized(value: object) -> str:
    """A value as trimmed text in lower case.

    Through text, a NumPy number is as good as a built-in one, and True is not a number.
    """
    text = str(value).strip().lower()
    if len(text) > _LONGEST_TEXT:
        raise ValueError("is too long")
    return text


def _check_bounds(number: float) -> None:
    if number <= 0:
        raise ValueError("must be more than zero; leave it out to ask for nothing")
    if number >= _LARGEST_NUMBER:
        raise ValueError("is too large")


def parse_cpus(value: object) -> float:
    """A number of CPUs, in thousandths at the finest: `3`, `0.5`, `"500m"`."""
    match = re.fullmatch(_CPUS, _normalized(value))
    if not match:
        raise ValueError("is not a number of CPUs; write 2, 0.5, 500m or a range such as 1..4")
    number = float(match["number"])
    thousandths = number if match["milli"] else number * 1000
    _check_bounds(thousandths)
    # The first rounding keeps an error of floating point from counting as one more thousandth.
    whole_thousandths = max(1, math.ceil(round(thousandths, 6)))
    return int_if_whole(whole_thousandths / 1000)


def parse_size(value: object) -> int:
    """A size in bytes. Every unit is a power of 1024.

    A bare number is GiB below 256, bytes from 2**20 up, and refused in between.
    """
    match = re.fullmatch(_SIZE, _normalized(value))
    if not match:
        raise ValueError("is not a size; write it like 512MiB, 4G or 1.5GB")
    number = float(match["number"])
    if match["prefix"]:
        size = number * _SIZE_UNITS[match["prefix"]]
    elif match["bytes"] or number >= MIB:
        size = number
    elif number < _AMBIGUOUS_FROM:
        size = number * GIB
    else:
        raise ValueError(
            f"is ambiguous; write {int_if_whole(number)}MiB or {int_if_whole(number)}GiB"
        )
    _check_bounds(size)
    if size < MIB:
        raise ValueError("is less than 1 MiB, in which nothing can run; check the unit")
    return math.ceil(size)


def parse_duration(value: object, *, zero: bool = False) -> float:
    """A duration in seconds, from a number, a `timedelta`, `1h30m`, `1:30:00` or `1-12:00:00`.

    Zero is refused unless `zero` allows it.
    """
    if hasattr(value, "total_seconds"):
        value = value.total_seconds()
    seconds = _seconds_in(_normalized(value))
    if zero and not seconds:
        return 0
    _check_bounds(seconds)
    return int_if_whole(seconds)


def _seconds_in(text: str) -> float:
    if re.fullmatch(_NUMBER, text):
        return float(text)

    if two_fields := re.fullmatch(r"([0-9]+):([0-5][0-9])", text):
        first, second = map(int, two_fields.groups())
        raise ValueError(f"is ambiguous; write {first}h{second}m or {first}m{second}s")

    if clock := re.fullmatch(_CLOCK_WITH_DAYS, text) or re.fullmatch(_CLOCK, text):
        fields = clock.groupdict(default="0")
        return sum(int(count) * _TIME_UNITS[unit] for unit, count in fields.items())

    terms = re.findall(_DURATION_TERM, text)
    leftover = re.sub(_DURATION_TERM, "", text)
    if not terms or leftover or any(unit not in _TIME_UNITS for _, unit in terms):
        raise ValueError("is not a duration; write it like 90, 45m, 1h30m or 1-12:00:00")
    return sum(float(number) * _TIME_UNITS[unit] for number, unit in terms)


def format_size(size: float) -> str:
    """A size to three figures or so: `412 MiB`, `1.5 GiB`."""
    for name, unit in (("TiB", _TIB), ("GiB", GIB), ("MiB", MIB), ("KiB", _KIB)):
        if size >= unit:
            return f"{_to_three_figures(size / unit):g} {name}"
    return f"{size:.0f} B"


def _to_three_figures(amount: float) -> float:
    """Round an amount of at least 1. One of 1,000 or more keeps all its whole digits."""
    if amount >= 100:
        return round(amount, 0)
    if amount >= 10:
        return round(amount, 1)
    return round(amount, 2)


def format_duration(seconds: float) -> str:
    """A duration in its two largest units: `40ms`, `12.3s`, `4m10s`, `2d3h`."""
    # Each bound is where rounding would give a whole one of the next unit.
    if seconds < 0.9995:
        return f"{seconds * 1000:.0f}ms"
    if seconds < 59.95:
        return f"{round(seconds, 1):g}s"

    days, rest = divmod(round(seconds), _DAY)
    hours, rest = divmod(rest, _HOUR)
    minutes, rest = divmod(rest, _MINUTE)
    if days:
        return f"{days}d{hours}h" if hours else f"{days}d"
    if hours:
        return f"{hours}h{minutes}m" if minutes else f"{hours}h"
    return f"{minutes}m{rest}s" if rest else f"{minutes}m"


def format_cost(dollars: float) -> str:
    """A cost to the cent, or to three figures if it is under a dollar: `$12.50`, `$0.0765`."""
    if dollars >= 1 or not dollars:
        decimals = 2
    else:
        magnitude = math.floor(math.log10(dollars))
        decimals = min(_MOST_COST_DECIMALS, 2 - magnitude)
    whole, _, fraction = f"{dollars:.{decimals}f}".partition(".")
    cents = fraction.rstrip("0").ljust(2, "0")
    return f"${whole}.{cents}"


def format_progress(done: int, total: int | None) -> str:
    """The progress of a transfer: `120 MiB of 2 GiB`, or `120 MiB` if the total is unknown."""
    if total:
        return f"{format_size(done)} of {format_size(total)}"
    return format_size(done)


def count_of(number: float, noun: str) -> str:
    """A number with its noun, singular or plural: `1 CPU`, `2 CPUs`, `0.5 CPUs`."""
    suffix = "" if number == 1 else "s"
    return f"{number:g} {noun}{suffix}"
