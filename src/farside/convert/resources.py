"""Converts a Kubernetes container's `resources`, in which `G` is 10**9 and `m` a thousandth."""

from __future__ import annotations

import math
from collections.abc import Callable
from fractions import Fraction
from typing import NamedTuple

from farside.backends.kubernetes.node_selection import TPUS
from farside.backends.kubernetes.quantities import parse_quantity
from farside.convert.document import Field
from farside.convert.job_file import Draft, exact_size

# Writes an amount as an option takes it. It raises `ValueError` for one that makes no sense.
Speller = Callable[[Fraction], str]

_GPU_PREFIXES = {"nvidia.com/gpu": "", "amd.com/gpu": "amd:"}
_LEGACY_TPU_PREFIX = "cloud-tpus.google.com/"  # The generation follows it.
_TPU_RESOURCE = "google.com/tpu"  # The generation is in the node selector, under the label below.
_TPU_LABEL = "cloud.google.com/gke-tpu-accelerator"
_LARGEST_AMOUNT = 2**53  # Every whole number below this is exact as a float.


class _FixedResource(NamedTuple):
    """How to convert a resource whose option takes one figure, and no range."""

    option: str
    spell: Speller
    prefix: str = ""  # What precedes the figure, such as `amd:`.


def take_resources(draft: Draft, resources: Field, selector: Field) -> None:
    """Convert requests and limits. `selector` is the pod's, which says what kind a TPU is."""
    requests = resources["requests"]
    limits = resources["limits"]
    _take_range(draft, "cpus", requests["cpu"], limits["cpu"], _spell_cpus)
    _take_range(draft, "memory", requests["memory"], limits["memory"], exact_size)

    names = limits.entries() | requests.entries()
    for name in names:
        resource = _fixed_resource(name, selector)
        if resource and resource.option not in draft.options:
            _take_fixed(draft, resource, requests[name], limits[name])


def take_size(draft: Draft, option: str, quantity: Field) -> None:
    """Set an option from a size in Kubernetes' grammar, unless that is absent or zero."""
    if size := _spelled(quantity, exact_size):
        draft.set(option, size, quantity)


def _take_range(draft: Draft, option: str, request: Field, limit: Field, spell: Speller) -> None:
    """Convert a request and a limit into one option.

    A request alone has no limit, and a limit alone is the request too.
    """
    low = _spelled(request, spell)
    high = _spelled(limit, spell)
    if not low and not high:
        return
    if high and request.parsed(_parse_amount) > limit.parsed(_parse_amount):
        raise request.error("is above its limit; lower it, or raise the limit")
    if not low:
        draft.note_on(request, "a request cannot be zero, so the limit stands for it.")
        low = high
    value = high if low == high else f"{low}..{high}"
    draft.set(option, value, request or limit)


def _take_fixed(draft: Draft, resource: _FixedResource, request: Field, limit: Field) -> None:
    """Convert the limit of a resource, or its request if it has no limit."""
    source = limit or request
    amount = _spelled(source, resource.spell)
    if amount:
        draft.set(resource.option, resource.prefix + amount, source)
    if _spelled(request, resource.spell) != amount:
        draft.note_on(request, f"left out; {resource.option} has one figure, the limit.")


def _fixed_resource(name: str, selector: Field) -> _FixedResource | None:
    """How to convert the disk or a device. None for any other resource."""
    if name == "ephemeral-storage":
        return _FixedResource(option="disk", spell=exact_size)
    if name in _GPU_PREFIXES:
        return _FixedResource(option="gpus", spell=_spell_count, prefix=_GPU_PREFIXES[name])
    generation = _tpu_generation(name, selector)
    if generation is not None:
        return _FixedResource(option="tpus", spell=_spell_count, prefix=f"{generation}:")
    return None


def _tpu_generation(name: str, selector: Field) -> str | None:
    """The generation of TPU that a resource asks for, such as `v5e`, if it is a known TPU."""
    if name.startswith(_LEGACY_TPU_PREFIX):
        return name.removeprefix(_LEGACY_TPU_PREFIX)
    if name == _TPU_RESOURCE:
        for generation, (accelerator, _topologies) in TPUS.items():
            if selector[_TPU_LABEL].value == accelerator:
                return generation
    return None


def _spelled(quantity: Field, spell: Speller) -> str:
    """Read a quantity, and write it as an option takes it. It is empty if absent or zero."""

    def respell(text: str) -> str:
        amount = _parse_amount(text)
        return spell(amount) if amount else ""

    return quantity.parsed(respell)


def _parse_amount(text: str) -> Fraction:
    amount = parse_quantity(text or 0)
    if amount < 0:
        raise ValueError("is negative")
    if amount >= _LARGEST_AMOUNT:
        raise ValueError("is too large")
    return amount


def _spell_cpus(amount: Fraction) -> str:
    """Write a number of CPUs, rounded up to a thousandth and with no trailing zeros."""
    thousandths = math.ceil(amount * 1000)
    return f"{thousandths / 1000:.3f}".rstrip("0").rstrip(".")


def _spell_count(amount: Fraction) -> str:
    if amount.denominator > 1:
        raise ValueError("must be a whole number")
    return str(amount)
