"""What a job asks of a machine."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from farside.model.errors import SpecError
from farside.model.units import count_of, format_size, parse_cpus, parse_size

Number = TypeVar("Number", int, float)

GPU_VARIABLES = ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES")

_GPUS_WITH_COUNT = r"(?:(?P<model>[\w .-]+?)\s*:\s*)?(?P<count>[0-9]{1,6}|all)"
_GPU_MODEL = r"(?=.*[A-Za-z])\w[\w .-]*"
_TPUS = r"(preemptible-)?v[0-9][a-z]?:[1-9][0-9]{0,3}(x[1-9][0-9]?){0,2}"


@dataclass(frozen=True)
class GpuRequest:
    """Some GPUs of one kind. A `count` of None is all there are; an empty `model` is any."""

    count: int | None
    model: str = ""

    @classmethod
    def parse(cls, value: object) -> GpuRequest:
        """Read a request such as `2`, `A100`, `A100:2`, `all` or `none`."""
        text = re.sub(r"(?i)^(none|false)$", "0", str(value).strip())
        if match := re.fullmatch(_GPUS_WITH_COUNT, text, re.IGNORECASE):
            count = None if match["count"].lower() == "all" else int(match["count"])
            return cls(count=count, model=match["model"] or "")
        if isinstance(value, str) and re.fullmatch(_GPU_MODEL, text):
            return cls(count=1, model=text)

        complaint = "is not a GPU request; write it like 2, A100, A100:2, amd:1 or all"
        if "," in text:
            complaint += "; for alternatives, give a list or repeat the flag"
        raise ValueError(complaint)

    def matches(self, vendor: str, model: str) -> bool:
        """Whether a card will do. Whole words must agree, so `A10` is not an `A100`."""
        words = _words(f"{vendor} {model}")
        # So that `RTX4090` matches `RTX 4090`.
        joined_pairs = [first + second for first, second in zip(words, words[1:])]
        return {*words, *joined_pairs}.issuperset(_words(self.model))

    def describe(self) -> str:
        """The request in words, such as `2 A100 GPUs`."""
        noun = f"{self.model} GPU".lstrip()
        return f"all {noun}s" if self.count is None else count_of(self.count, noun)

    def __str__(self) -> str:
        count = "all" if self.count is None else str(self.count)
        return f"{self.model}:{count}" if self.model else count


def _words(name: str) -> list[str]:
    return re.findall(r"[a-z0-9]+", name.lower())


def parse_gpus(value: object) -> tuple[GpuRequest, ...]:
    """The alternatives in a `gpus` option, best first. A count of zero gives none."""
    alternatives = value if isinstance(value, (list, tuple)) else [value]
    requests = tuple(map(GpuRequest.parse, alternatives))
    if len(requests) > 1 and any(request.count == 0 for request in requests):
        raise ValueError("has no GPU as an alternative; every alternative needs at least one")
    return tuple(request for request in requests if request.count != 0)


def parse_tpus(value: object) -> str:
    """The `tpus` option: a generation, and after the colon a count or a topology."""
    request = re.sub(r"\s", "", str(value)).lower()
    if not re.fullmatch(_TPUS, request):
        raise ValueError("is not a TPU request; write it like v5e:4, v4:2x2x1 or v2:8")
    return request


def parse_range(value: object, parse: Callable[[object], Any]) -> tuple[Any, Any]:
    """A request and its ceiling, which is None for a single figure and infinite for `"1.."`."""
    low, dots, high = str(value).partition("..")
    request = parse(low)
    if not dots:
        return request, None
    ceiling = parse(high) if high.strip() else math.inf
    if ceiling is not None and ceiling < request:
        raise ValueError("has a limit below its request; a range is request..limit")
    return request, ceiling


def spell_range(request: float, ceiling: float | None) -> float | str:
    """The plainest spelling that `parse_range` reads back."""
    if ceiling is None or ceiling == request:
        return request
    if ceiling == math.inf:
        return f"{request}.."
    return f"{request}..{ceiling}"


def parse_named(name: str, parse: Callable[[Any], Any], value: object) -> Any:
    """Return `parse(value)`, turning a `ValueError` into a `SpecError` that names the option."""
    try:
        return parse(value)
    except SpecError:
        raise
    except ValueError as problem:
        raise SpecError(f"{name}: {repr(value)[:80]} {problem}.") from None


def _parse_cpu_range(value: object) -> tuple[float, float | None]:
    return parse_range(value, parse_cpus)


def _parse_memory_range(value: object) -> tuple[int, float | None]:
    return parse_range(value, parse_size)


def _multiplied(amount: Number | None, factor: int) -> Number | None:
    return None if amount is None else amount * factor


@dataclass(frozen=True, init=False)
class Resources:
    """A parsed request: `cpus`, `memory` in bytes, and the alternatives for `gpus`.

    `cpus` and `memory` are what the queue sets aside, or None if not asked for. The `max_` fields
    hold the upper end of a range.

    Raises `SpecError` for a value that cannot be parsed.

    >>> request = farside.Resources(cpus="1..4", memory="2G")
    >>> request.cpus, request.cpu_limit, request.memory
    (1, 4, 2147483648)
    """

    cpus: float | None
    memory: int | None
    gpus: tuple[GpuRequest, ...]
    max_cpus: float | None
    max_memory: float | None

    def __init__(
        self,
        cpus: float | str | None = None,
        memory: float | str | None = None,
        gpus: object = None,
        *,
        max_cpus: float | None = None,
        max_memory: float | None = None,
    ) -> None:
        if cpus is not None:
            cpus, ceiling = parse_named("cpus", _parse_cpu_range, cpus)
            max_cpus = ceiling or max_cpus
        if memory is not None:
            memory, ceiling = parse_named("memory", _parse_memory_range, memory)
            max_memory = ceiling or max_memory
        gpu_requests = () if gpus is None else parse_named("gpus", parse_gpus, gpus)
        # A frozen dataclass refuses plain assignment.
        vars(self).update(
            cpus=cpus, memory=memory, gpus=gpu_requests, max_cpus=max_cpus, max_memory=max_memory
        )

    @property
    def cpu_limit(self) -> float | None:
        """The most CPUs that the job may use, or None if it is not confined."""
        if self.max_cpus == math.inf:
            return None
        return self.max_cpus or self.cpus

    @property
    def memory_limit(self) -> int | None:
        """The bytes past which the job is ended, or None if there is no limit."""
        if self.max_memory == math.inf:
            return None
        return int(self.max_memory) if self.max_memory else self.memory

    def times(self, count: int) -> Resources:
        """What `count` such requests come to."""
        if count == 1:
            return self
        gpus = [
            GpuRequest(count=_multiplied(request.count, count), model=request.model)
            for request in self.gpus
        ]
        return Resources(
            cpus=_multiplied(self.cpus, count),
            memory=_multiplied(self.memory, count),
            gpus=[str(request) for request in gpus],
            max_cpus=_multiplied(self.max_cpus, count),
            max_memory=_multiplied(self.max_memory, count),
        )

    def __str__(self) -> str:
        parts = [self._describe_cpus(), self._describe_memory()]
        if self.gpus:
            parts.append(" or ".join(request.describe() for request in self.gpus))
        return ", ".join(parts)

    def _describe_cpus(self) -> str:
        cpus = self.cpus or 1
        request = count_of(cpus, "CPU")
        if self.cpu_limit == cpus:
            return request
        if self.cpu_limit:
            return f"{request} (up to {self.cpu_limit:g})"
        return f"{request} (not confined)"

    def _describe_memory(self) -> str:
        request = f"{format_size(self.memory)} of memory" if self.memory else "no memory limit"
        if self.memory_limit == self.memory:
            return request
        if self.memory_limit:
            return f"{request} (up to {format_size(self.memory_limit)})"
        return f"{request} (no limit)"
