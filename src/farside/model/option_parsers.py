"""The parsers of a job's options, which `spec.py` gives to the fields of `JobSpec`.

Each takes a Python value or its text, and returns the plainest spelling of it: one that JSON can
hold and that the parser reads back unchanged. To refuse a value it raises `ValueError` with the end
of a sentence, before which `parse_named` puts the option and the value, or else `SpecError` with a
whole one.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping
from typing import Any

from farside.model import limits
from farside.model.errors import SpecError, suggest
from farside.model.resources import parse_gpus, parse_named, parse_range, spell_range
from farside.model.status import Reason
from farside.model.text import items, text
from farside.model.units import int_if_whole, parse_cpus, parse_duration, parse_size

VARIABLE = r"[A-Za-z_]\w*"  # The name of an environment variable.

_WHOLE_NUMBER = r"[0-9]{1,9}"
_DOLLARS = r"\$?([0-9]{1,9}(\.[0-9]*)?|\.[0-9]+)(e-[0-9]+)?"
_IMAGE_NAME_OR_SIF_PATH = r"\w[\w.:/@-]*|[~/].*\.sif"
_TRUTHS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


# Numbers and truth values


def parse_count(value: object) -> int:
    if not re.fullmatch(_WHOLE_NUMBER, str(value).strip()):
        raise ValueError("must be a whole number, zero or more")
    return int(str(value))


def parse_integer(value: object) -> int:
    if not re.fullmatch(f"[-+]?{_WHOLE_NUMBER}", str(value).strip()):
        raise ValueError("must be a whole number")
    return int(str(value))


def count_between(least: int, most: int, *, or_word: str = "") -> Callable[[object], int | str]:
    """A parser of a whole number in a range, which also takes `or_word` in place of one."""
    expected = f"a whole number from {least} to {most}"
    if or_word:
        expected += f", or {or_word}"

    def parse(value: object) -> int | str:
        given = str(value).strip().lower()
        if or_word and given == or_word:
            return or_word
        if not re.fullmatch(_WHOLE_NUMBER, given) or not least <= int(given) <= most:
            raise ValueError(f"must be {expected}")
        return int(given)

    return parse


def parse_dollars(value: object) -> float:
    number = re.fullmatch(_DOLLARS, str(value).strip())
    dollars = float(number[0].lstrip("$")) if number else 0
    if not dollars:
        raise ValueError("must be an amount of US dollars above zero, such as 5 or 1.50")
    return int_if_whole(dollars)


def parse_truth(value: object) -> bool:
    word = str(value).strip().lower()
    if word not in _TRUTHS:
        raise ValueError("must be true or false")
    return _TRUTHS[word]


# Resources


def parse_cpu_range(value: object) -> float | str:
    request, limit = parse_range(value, parse_cpus)
    return spell_range(request, limit)


def parse_memory_range(value: object) -> float | str:
    request, limit = parse_range(value, parse_size)
    return spell_range(request, limit)


def parse_gpu_alternatives(value: object) -> tuple[str, ...]:
    return tuple(str(request) for request in parse_gpus(value))


def parse_duration_or_zero(value: object) -> float:
    return parse_duration(value, zero=True)


# Names and paths


def parse_job_name(value: object) -> str:
    name = text(value)
    if len(name) > limits.NAME:
        raise ValueError(f"is longer than {limits.NAME} characters; shorten it")
    return name


def parse_job_reference(value: object) -> str:
    """A job's id or name, from that or from the `Job` itself."""
    return text(getattr(value, "id", value))


def parse_retry_reason(value: object) -> str:
    word = str(value).strip().lower().replace("-", "_")
    reasons = [reason.value for reason in Reason]
    if word not in reasons:
        raise SpecError(f"retry_on: {value!r} is not a reason. {suggest(word, reasons)}")
    return word


def parse_output_pattern(value: object) -> str:
    pattern = text(value)
    if os.path.isabs(pattern) or ".." in pattern.split("/"):
        raise ValueError("must stay inside the job's working directory; write it like runs/*.pt")
    return pattern


def parse_image(value: object) -> str:
    image = text(value)
    if not names_dockerfile(image) and not re.fullmatch(_IMAGE_NAME_OR_SIF_PATH, image):
        raise ValueError("is neither an image, such as python:3.12, nor the path of a Dockerfile")
    return image


def names_dockerfile(image: str) -> bool:
    """Whether the value of `image` is the path of a Dockerfile, and not the name of an image.

    The two cannot be confused, since an image's name has no capitals before its tag.
    """
    name = os.path.basename(image)
    if name.startswith(("Dockerfile", "Containerfile")):
        return True
    has_tag = ":" in name
    return not has_tag and name.lower().endswith(".dockerfile")


# Lists


def list_of(parse_item: Callable[[Any], str]) -> Callable[[object], tuple[str, ...]]:
    """A parser of one item or several, which drops any that are repeated."""

    def parse(value: object) -> tuple[str, ...]:
        parsed = [parse_item(item) for item in items(value)]
        return tuple(dict.fromkeys(parsed))

    return parse


def comma_list_of(parse_item: Callable[[Any], str]) -> Callable[[object], tuple[str, ...]]:
    """Like `list_of`, for items that cannot hold a comma, and so may be written `a,b`."""
    parse_list = list_of(parse_item)

    def parse(value: object) -> tuple[str, ...]:
        return parse_list(_split_at_commas(value))

    return parse


def _split_at_commas(value: object) -> list[str]:
    return [word.strip() for item in items(value) for word in str(item).split(",")]


def parse_secret_names(value: object) -> tuple[str, ...]:
    names = _split_at_commas(value)
    if not all(re.fullmatch(VARIABLE, name) for name in names):
        # What was given may be the secret itself, so it is not repeated.
        raise SpecError(
            "secrets: give only the names of environment variables, such as HF_TOKEN. "
            "Their values are read from the environment at submit."
        )
    return tuple(dict.fromkeys(names))


def parse_preload(value: object) -> bool | tuple[str, ...]:
    """A truth value, or the names of modules."""
    names = tuple(_split_at_commas(value))
    if len(names) == 1 and names[0].lower() in _TRUTHS:
        return parse_truth(names[0])
    if not all(_is_module_name(name) for name in names):
        raise ValueError("must be true, false or a list of module names")
    return names


def _is_module_name(name: str) -> bool:
    return all(part.isidentifier() for part in name.split("."))


# Mappings


def parse_pairs(option: str, value: object) -> dict[str, str]:
    """Names and their values as text, from a mapping or from `NAME=VALUE` items."""
    pairs = value if isinstance(value, Mapping) else _split_assignments(option, value)
    for name, given in pairs.items():
        if "=" in parse_named(option, text, name):
            raise SpecError(
                f"{option}: a name cannot hold '=', as after {name.partition('=')[0]!r}."
            )
        is_text = isinstance(given, (str, os.PathLike))
        is_number = hasattr(given, "__float__")
        if not (is_text or is_number) or "\0" in str(given):
            raise SpecError(f"{option}: {name} must be a number, or text without NUL.")
    return {name: str(given) for name, given in pairs.items()}


def _split_assignments(option: str, value: object) -> dict[str, str]:
    assignments = items(value)
    for number, item in enumerate(assignments, start=1):
        if not isinstance(item, str) or "=" not in item:
            # What was given may hold a credential, so it is not repeated.
            problem = f"{option}: item {number} has no '='; write NAME=VALUE, or give a mapping."
            if option == "env":
                problem += (
                    " To pass on a variable of yours use `secrets`; for a file, use `env_file`."
                )
            raise SpecError(problem)
    return dict(item.split("=", 1) for item in assignments)


def parse_variables(value: object) -> dict[str, str]:
    variables = parse_pairs("env", value)
    limits.check_arguments(variables)
    return variables


def parse_cloud_settings(option: str, value: object) -> dict[str, Any]:
    """Pairs, of which a value may also be a list, as in a target's own settings."""
    if not isinstance(value, Mapping):
        return parse_pairs(option, value)
    lists = {name: given for name, given in value.items() if isinstance(given, (list, tuple))}
    # Empty text stands in for each list, so that its name is checked and keeps its place.
    settings: dict[str, Any] = parse_pairs(option, {**value, **dict.fromkeys(lists, "")})
    for name, given in lists.items():
        settings[name] = [parse_pairs(option, {name: item})[name] for item in given]
    return settings


def parse_kubernetes_settings(value: object) -> dict[str, Any]:
    """Pairs, or a mapping that may nest. A function in it is used at submit, and not stored."""
    if isinstance(value, Mapping):
        return dict(value)
    return parse_pairs("kubernetes", value)


def parse_plug_in_settings(value: object) -> dict[str, str]:
    """Pairs whose names are `KIND.SETTING`."""
    settings = parse_pairs("settings", value)
    for name in settings:
        kind, _, setting = name.partition(".")
        if not kind or not setting:
            raise SpecError(f"settings: write {name!r} as KIND.SETTING, with its kind of target.")
    return settings
