"""Kubernetes' own grammar for amounts, in which `G` is 10**9 and `m` a thousandth."""

from __future__ import annotations

import math
import re
from fractions import Fraction

from farside.model.units import MIB

_POWERS_OF_10 = {
    "n": -9,
    "u": -6,
    "m": -3,
    "": 0,
    "k": 3,
    "M": 6,
    "G": 9,
    "T": 12,
    "P": 15,
    "E": 18,
}
_POWERS_OF_1024 = {"K": 1, "M": 2, "G": 3, "T": 4, "P": 5, "E": 6}
_QUANTITY = (
    r"(?P<sign>[-+]?)(?P<digits>[0-9]*\.?[0-9]*)"
    r"(?:(?P<binary>[KMGTPE])i|[eE](?P<exponent>[-+]?[0-9]{1,4})|(?P<decimal>[numkMGTPE]?))"
)
_LARGEST_BINARY = Fraction(2**63 - 1)
_BILLION = 10**9


def parse_quantity(value: object) -> Fraction:
    """Read a quantity. It is rounded away from zero to a billionth, as the server does."""
    match = re.fullmatch(_QUANTITY, str(value))
    if not match or value == "":
        raise ValueError("is not a Kubernetes quantity, such as 500m or 4Gi")
    number = Fraction(f"0{match['digits']}".rstrip("."))
    if match["binary"]:
        number = min(number * 1024 ** _POWERS_OF_1024[match["binary"]], _LARGEST_BINARY)
    elif match["exponent"]:
        number *= Fraction(10) ** int(match["exponent"])
    else:
        number *= Fraction(10) ** _POWERS_OF_10[match["decimal"]]
    rounded = Fraction(math.ceil(number * _BILLION), _BILLION)
    return -rounded if match["sign"] == "-" else rounded


def spell_size(size: float) -> str:
    """Write some bytes as a quantity, rounded up to a mebibyte."""
    mebibytes = math.ceil(size / MIB)
    if mebibytes % 1024 == 0:
        return f"{mebibytes // 1024}Gi"
    return f"{mebibytes}Mi"


def spell_cpus(cpus: float) -> str:
    """Write some CPUs as a quantity, rounded up to a thousandth."""
    millis = math.ceil(round(cpus * 1000, 6))  # The error of a float is not rounded up.
    if millis % 1000 == 0:
        return str(millis // 1000)
    return f"{millis}m"
