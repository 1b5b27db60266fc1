"""The values that a sweep's parameters can take."""

from __future__ import annotations

import ast
import contextlib
import json
import math
import numbers
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Union

from farside.model.errors import SpecError

_MOST_LISTED = 10_000  # A longer range is sampled as whole numbers.


class Span(NamedTuple):
    """The numbers from `low` to `high`, both included."""

    kind: str
    low: float
    high: float

    def __repr__(self) -> str:
        return f"{self.kind}({self.low}, {self.high})"


Space = Mapping[str, Union[Span, Sequence[Any]]]


def _span(kind: str, low: Any, high: Any) -> Span:
    whole = kind == "integers"
    wanted = numbers.Integral if whole else numbers.Real
    if not all(isinstance(end, wanted) and math.isfinite(end) for end in (low, high)) or low > high:
        raise SpecError(
            f"{kind}({low!r}, {high!r}): give two {'whole' if whole else 'finite'} numbers, "
            "the lower first."
        )
    return Span(kind, *(int(end) if whole else float(end) for end in (low, high)))


def uniform(low: float, high: float) -> Span:
    """For a sweep: any number between these."""
    return _span("uniform", low, high)


def loguniform(low: float, high: float) -> Span:
    """For a sweep: any number between these, with each order of magnitude as likely."""
    if (span := _span("loguniform", low, high)).low <= 0:
        raise SpecError(f"{span}: both must be above zero; or use uniform.")
    return span


def integers(low: int, high: int) -> Span:
    """For a sweep: any whole number from `low` to `high`, both included."""
    return _span("integers", low, high)


def _plain(name: str, value: Any) -> Any:
    """Parameters are stored as text, and read where the user's code may not be."""
    value = value.tolist() if hasattr(value, "tolist") else value
    try:
        json.dumps(value)
        if (same := ast.literal_eval(repr(value))) == value:
            return same
    except (ValueError, TypeError, SyntaxError):
        pass
    raise SpecError(
        f"{name}: {value!r} is not plain data. Give finite numbers, text, or lists of them, "
        "such as a name by which the trial looks the object up."
    )


def _as_span(name: str, values: range) -> Span:
    if abs(values.step) != 1:
        raise SpecError(
            f"{name}: {values} has more than {_MOST_LISTED:,} values. Give range(N), and multiply "
            "that in the trial."
        )
    return integers(*sorted((values[0], values[-1])))


def checked_space(given: object) -> Space:
    """A value that is neither a span nor a list is the only choice."""
    if not isinstance(given, Mapping) or not given:
        raise SpecError('A sweep needs parameters, such as {"lr": [0.1, 0.01]}.')
    space: dict[str, Span | Sequence[Any]] = {}
    for name, values in given.items():
        if not isinstance(name, str) or not re.fullmatch(r"[^\W\d][\w.-]*", name):
            raise SpecError(f"{name!r} cannot name a parameter; use a word, such as lr.")
        values = values.tolist() if hasattr(values, "tolist") else values
        if isinstance(values, range) and values[_MOST_LISTED:]:
            values = _as_span(name, values)
        if isinstance(values, Span):
            space[name] = values
            continue
        choices = values if isinstance(values, (list, tuple, range)) else [values]
        if not choices:
            raise SpecError(f"{name}: there is nothing to choose from; list some values.")
        space[name] = [_plain(name, choice) for choice in choices]
    return space


def parse_parameters(texts: Sequence[str]) -> Space:
    if not texts:
        raise SpecError("A sweep needs parameters, such as -p depth=2,4.")
    space = {}
    for name, values in map(_parameter, texts):
        if name in space:
            raise SpecError(f"--param: {name} is given twice; list its values once, as {name}=2,4.")
        space[name] = values
    return space


def _parameter(text: str) -> tuple[str, Span | list[Any]]:
    """`lr=loguniform(1e-5,0.1)` or `depth=2,4`. A choice is a number only if it reads back so."""
    name, equals, values = map(str.strip, text.partition("="))
    if not equals or not values:
        raise SpecError(f"--param: write {text!r} like depth=2,4 or 'lr=loguniform(1e-5,0.1)'.")
    if not (call := re.fullmatch(r"(\w+)\((.*)\)", values)):
        return name, _choices(name, values)
    kinds: dict[str, Any] = {"uniform": uniform, "loguniform": loguniform, "integers": integers}
    ends = [_number(word.strip(), exact=False) for word in call[2].split(",")]
    if call[1] not in kinds or len(ends) != 2:
        raise SpecError(
            f"--param: {values} is none of {', '.join(f'{k}(LOW,HIGH)' for k in kinds)}."
        )
    return name, kinds[call[1]](*ends)


def _choices(name: str, text: str) -> list[Any]:
    """One list alone is refused, since it may as well be meant as the choices."""
    with contextlib.suppress(ValueError, RecursionError):
        if re.search(r"[\[{]", text) and len(choices := list(json.loads(f"[{text}]"))) > 1:
            return choices
    if re.search(r"[\[{(][^\]})]*,", text):
        raise SpecError(
            f"--param: list the choices with no brackets around them, as in {name}=2,4; "
            f"or give several in JSON, as in '{name}=[64,64],[128]'."
        )
    return [_number(word.strip(), exact=True) for word in text.split(",")]


def _number(word: str, *, exact: bool) -> float | str:
    for kind in (int, float):
        try:
            number = kind(word)
        except ValueError:
            continue
        # 007, 3.10 and 12e45 may be names; 1e3, .25 and 0.00001 are numbers.
        plain = str(number) == word or re.search(r"(?i)e[-+]|^-?(\.|0\.0000|\d(\.\d+)?e)", word)
        if math.isfinite(number) and (plain or not exact):
            return number
    return word
