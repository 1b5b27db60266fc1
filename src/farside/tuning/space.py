"""The values that a sweep's parameters can take, as given in Python or with `--param`."""

from __future__ import annotations

import ast
import contextlib
import json
import math
import numbers
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Union

from farside.model.errors import SpecError

_MOST_LISTED = 10_000  # A longer range is sampled as whole numbers.
_PARAMETER_NAME = r"[^\W\d][\w.-]*"

# Ways to write a number that no name has, though Python would write that number otherwise.
_SURELY_A_NUMBER = r"""(?ix)
    e[-+]                # 1e-3
    | ^-?\.              # .25
    | ^-?0\.0000         # 0.00001
    | ^-?\d(\.\d+)?e     # 1e3
"""


class Span(NamedTuple):
    """The numbers from `low` to `high`, both included."""

    kind: str  # The name of the function that made it.
    low: float
    high: float

    def __repr__(self) -> str:
        return f"{self.kind}({self.low}, {self.high})"


Space = Mapping[str, Union[Span, Sequence[Any]]]


def uniform(low: float, high: float) -> Span:
    """For a sweep: any number between these.

    Raises `SpecError` unless both are finite, and the lower comes first.

    >>> space = {"dropout": farside.uniform(0, 0.5)}
    """
    _check_bounds("uniform", low, high, whole=False)
    return Span("uniform", float(low), float(high))


def loguniform(low: float, high: float) -> Span:
    """For a sweep: any number between these, with each order of magnitude as likely.

    Raises `SpecError` unless both are finite and above zero, and the lower comes first.

    >>> space = {"lr": farside.loguniform(1e-5, 0.1)}
    """
    _check_bounds("loguniform", low, high, whole=False)
    span = Span("loguniform", float(low), float(high))
    if span.low <= 0:
        raise SpecError(f"{span}: both must be above zero; or use uniform.")
    return span


def integers(low: int, high: int) -> Span:
    """For a sweep: any whole number from `low` to `high`, both included.

    Raises `SpecError` unless both are whole, and the lower comes first.

    >>> space = {"layers": farside.integers(1, 9)}
    """
    _check_bounds("integers", low, high, whole=True)
    return Span("integers", int(low), int(high))


def _check_bounds(kind: str, low: Any, high: Any, *, whole: bool) -> None:
    number_type = numbers.Integral if whole else numbers.Real
    are_numbers = all(isinstance(end, number_type) and math.isfinite(end) for end in (low, high))
    if not are_numbers or low > high:
        wanted = "whole" if whole else "finite"
        raise SpecError(f"{kind}({low!r}, {high!r}): give two {wanted} numbers, the lower first.")


def checked_space(given: object) -> Space:
    """The space that a user gave, with a span or a list of plain choices for each parameter."""
    if not isinstance(given, Mapping) or not given:
        raise SpecError('A sweep needs parameters, such as {"lr": [0.1, 0.01]}.')
    space = {}
    for name, values in given.items():
        if not isinstance(name, str) or not re.fullmatch(_PARAMETER_NAME, name):
            raise SpecError(f"{name!r} cannot name a parameter; use a word, such as lr.")
        space[name] = _checked_values(name, values)
    return space


def _checked_values(name: str, values: Any) -> Span | Sequence[Any]:
    """One parameter's span or choices. A value that is neither of those is the only choice."""
    values = _without_arrays(values)
    if isinstance(values, Span):
        return values
    if isinstance(values, range) and values[_MOST_LISTED:]:  # `len` overflows on a huge one.
        return _span_of_range(name, values)
    choices = values if isinstance(values, (list, tuple, range)) else [values]
    if not choices:
        raise SpecError(f"{name}: there is nothing to choose from; list some values.")
    return [_as_plain_data(name, choice) for choice in choices]


def _without_arrays(value: Any) -> Any:
    """An array, a tensor or a NumPy scalar as Python's own values; anything else as it is."""
    return value.tolist() if hasattr(value, "tolist") else value


def _span_of_range(name: str, values: range) -> Span:
    if abs(values.step) != 1:
        raise SpecError(
            f"{name}: {values} has more than {_MOST_LISTED:,} values. Give range(N), and multiply "
            "that in the trial."
        )
    low, high = sorted((values[0], values[-1]))
    return integers(low, high)


def _as_plain_data(name: str, value: Any) -> Any:
    """A copy of a choice in built-in types. Raises `SpecError` if there is no equal one.

    Parameters are stored as text, and read where the user's code may not be.
    """
    value = _without_arrays(value)
    with contextlib.suppress(ValueError, TypeError, SyntaxError):
        json.dumps(value)  # Refuses sets and bytes, which are literals too.
        read_back = ast.literal_eval(repr(value))
        if read_back == value:
            return read_back
    raise SpecError(
        f"{name}: {value!r} is not plain data. Give finite numbers, text, or lists of them, "
        "such as a name by which the trial looks the object up."
    )


def parse_parameters(texts: Sequence[str]) -> Space:
    """The space that the `--param` flags describe."""
    if not texts:
        raise SpecError("A sweep needs parameters, such as -p depth=2,4.")
    space = {}
    for text in texts:
        name, values = _parse_parameter(text)
        if name in space:
            raise SpecError(f"--param: {name} is given twice; list its values once, as {name}=2,4.")
        space[name] = values
    return space


def _parse_parameter(text: str) -> tuple[str, Span | list[Any]]:
    """The name and the values in `lr=loguniform(1e-5,0.1)` or `depth=2,4`."""
    name, _, values = text.partition("=")
    name = name.strip()
    values = values.strip()
    if not values:
        raise SpecError(f"--param: write {text!r} like depth=2,4 or 'lr=loguniform(1e-5,0.1)'.")
    if call := re.fullmatch(r"(\w+)\((.*)\)", values):
        return name, _parse_span(kind=call[1], arguments=call[2])
    return name, _parse_choices(name, values)


def _parse_span(kind: str, arguments: str) -> Span:
    constructors: dict[str, Callable[[Any, Any], Span]] = {
        "uniform": uniform,
        "loguniform": loguniform,
        "integers": integers,
    }
    bounds = [_number_or_text(word.strip()) for word in arguments.split(",")]
    if kind not in constructors or len(bounds) != 2:
        known = ", ".join(f"{each}(LOW,HIGH)" for each in constructors)
        raise SpecError(f"--param: {kind}({arguments}) is none of {known}.")
    low, high = bounds
    return constructors[kind](low, high)


def _parse_choices(name: str, text: str) -> list[Any]:
    """The choices in `2,4`, or in JSON as in `[64,64],[128]`.

    One list alone is refused, since it may as well be meant as the choices.
    """
    if "[" in text or "{" in text:
        with contextlib.suppress(ValueError, RecursionError):
            choices = list(json.loads(f"[{text}]"))
            if len(choices) > 1:
                return choices
    has_comma_in_brackets = re.search(r"[\[{(][^\]})]*,", text)
    if has_comma_in_brackets:
        raise SpecError(
            f"--param: list the choices with no brackets around them, as in {name}=2,4; "
            f"or give several in JSON, as in '{name}=[64,64],[128]'."
        )
    return [_parse_choice(word.strip()) for word in text.split(",")]


def _parse_choice(word: str) -> float | str:
    """One choice, which is a number only if it reads back the same or is surely meant as one.

    007, 3.10 and 12e45 may be names; 1e3, .25 and 0.00001 are numbers.
    """
    value = _number_or_text(word)
    if str(value) == word or re.search(_SURELY_A_NUMBER, word):
        return value
    return word


def _number_or_text(word: str) -> float | str:
    """The word as an int, else as a finite float, else as it is."""
    for number_type in (int, float):
        try:
            number = number_type(word)
        except ValueError:
            continue
        if math.isfinite(number):
            return number
    return word
