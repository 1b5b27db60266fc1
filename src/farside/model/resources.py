"""What a job asks of a machine."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from farside.model.errors import SpecError
from farside.model.units import count_of, format_size, parse_cpus, parse_size

GPU_VARIABLES = ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES")


@dataclass(frozen=True)
class GpuRequest:
    """Some GPUs of one kind. A `count` of None is all there are; an empty `model` is any."""

    count: int | None
    model: str = ""

    @classmethod
    def parse(cls, value: object) -> GpuRequest:
        text = re.sub(r"(?i)^(none|false)$", "0", str(value).strip())
        if match := re.fullmatch(r"(?:([\w .-]+?)\s*:\s*)?([0-9]{1,6}|all)", text, re.IGNORECASE):
            return cls(None if match[2].lower() == "all" else int(match[2]), match[1] or "")
        if isinstance(value, str) and re.fullmatch(r"(?=.*[A-Za-z])\w[\w .-]*", text):
            return cls(1, text)
        cure = "; for alternatives, give a list or repeat the flag" * ("," in text)
        raise ValueError(f"is not a GPU request; write it like 2, A100, A100:2, amd:1 or all{cure}")

    def matches(self, vendor: str, model: str) -> bool:
        """Whether a card will do. Whole words must agree, so `A10` is not an `A100`."""
        words = re.findall(r"[a-z0-9]+", f"{vendor} {model}".lower())
        known = {*words, *map("".join, zip(words, words[1:]))}
        return known.issuperset(re.findall(r"[a-z0-9]+", self.model.lower()))

    def describe(self) -> str:
        noun = f"{self.model} GPU".lstrip()
        return f"all {noun}s" if self.count is None else count_of(self.count, noun)

    def __str__(self) -> str:
        count = "all" if self.count is None else str(self.count)
        return f"{self.model}:{count}" if self.model else count


def parse_gpus(value: object) -> tuple[GpuRequest, ...]:
    """The alternatives in a `gpus` option, best first. None are left of a count of zero."""
    given = value if isinstance(value, (list, tuple)) else [value]
    requests = tuple(map(GpuRequest.parse, given))
    if len(requests) > 1 and any(request.count == 0 for request in requests):
        raise ValueError("has no GPU as an alternative; every alternative needs at least one")
    return tuple(request for request in requests if request.count != 0)


def parse_tpus(value: object) -> str:
    """A generation, and after the colon a count or a topology."""
    word = re.sub(r"\s", "", str(value)).lower()
    if not re.fullmatch(r"(preemptible-)?v[0-9][a-z]?:[1-9][0-9]{0,3}(x[1-9][0-9]?){0,2}", word):
        raise ValueError("is not a TPU request; write it like v5e:4, v4:2x2x1 or v2:8")
    return word


def parse_range(value: object, parse: Callable[[object], Any]) -> tuple[Any, Any]:
    """A request and its ceiling: None for a single figure, infinite for `"1.."`."""
    low, dots, high = str(value).partition("..")
    request = parse(low)
    ceiling = None if not dots else parse(high) if high.strip() else math.inf
    if ceiling is not None and ceiling < request:
        raise ValueError("has a limit below its request; a range is request..limit")
    return request, ceiling


def spell_range(request: float, ceiling: float | None) -> float | str:
    """The plainest spelling that `parse_range` reads back."""
    if ceiling in (None, request):
        return request
    return f"{request}..{'' if ceiling == math.inf else ceiling}"


def checked(name: str, parse: Callable[[Any], Any], value: object) -> Any:
    """`parse(value)`, with a complaint turned into a `SpecError` that names the option."""
    try:
        return parse(value)
    except SpecError:
        raise
    except ValueError as problem:
        raise SpecError(f"{name}: {repr(value)[:80]} {problem}.") from None


@dataclass(frozen=True, init=False)
class Resources:
    """A parsed request: `cpus`, `memory` in bytes, and the alternatives for `gpus`.

    `cpus` and `memory` are what the queue sets aside, or None if not asked for. The `max_` fields
    hold the upper end of a range.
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
            cpus, ceiling = checked("cpus", lambda v: parse_range(v, parse_cpus), cpus)
            max_cpus = ceiling or max_cpus
        if memory is not None:
            memory, ceiling = checked("memory", lambda v: parse_range(v, parse_size), memory)
            max_memory = ceiling or max_memory
        cards = () if gpus is None else checked("gpus", parse_gpus, gpus)
        vars(self).update(
            cpus=cpus, memory=memory, gpus=cards, max_cpus=max_cpus, max_memory=max_memory
        )

    @property
    def cpu_limit(self) -> float | None:
        """The most CPUs that the job may use, or None if it is not confined."""
        return None if self.max_cpus == math.inf else self.max_cpus or self.cpus

    @property
    def memory_limit(self) -> int | None:
        """The bytes past which the job is ended, or None if there is no limit."""
        if self.max_memory == math.inf:
            return None
        return int(self.max_memory) if self.max_memory else self.memory

    def times(self, count: int) -> Resources:
        if count == 1:
            return self
        gpus = [GpuRequest(ask.count and ask.count * count, ask.model) for ask in self.gpus]
        return Resources(
            self.cpus and self.cpus * count,
            self.memory and self.memory * count,
            list(map(str, gpus)),
            max_cpus=self.max_cpus and self.max_cpus * count,
            max_memory=self.max_memory and self.max_memory * count,
        )

    def __str__(self) -> str:
        cpus = count_of(self.cpus or 1, "CPU")
        if self.cpu_limit != (self.cpus or 1):
            cpus += f" (up to {self.cpu_limit:g})" if self.cpu_limit else " (not confined)"
        memory = f"{format_size(self.memory)} of memory" if self.memory else "no memory limit"
        if self.memory_limit != self.memory:
            limit = self.memory_limit
            memory += f" (up to {format_size(limit)})" if limit else " (no limit)"
        gpus = " or ".join(request.describe() for request in self.gpus)
        return ", ".join(filter(None, [cpus, memory, gpus]))
