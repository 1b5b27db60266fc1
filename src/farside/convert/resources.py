"""A Kubernetes container's `resources`, in whose grammar `G` is 10**9 and `m` a thousandth."""

from __future__ import annotations

import math
from collections.abc import Callable
from fractions import Fraction

from farside.backends.kubernetes.node_selection import TPUS
from farside.backends.kubernetes.quantities import parse_quantity
from farside.convert.document import Part
from farside.convert.job_file import Draft, exact_size

_GPUS = {"nvidia.com/gpu": "", "amd.com/gpu": "amd:"}
_OLD_TPU, _GKE_TPU = "cloud-tpus.google.com/", "cloud.google.com/gke-tpu-"


def _amount(text: str) -> Fraction:
    if not 0 <= (amount := parse_quantity(text or 0)) < 2**53:
        raise ValueError("is negative" if amount < 0 else "is too large")
    return amount


def _cpus(amount: Fraction) -> str:
    return f"{math.ceil(amount * 1000) / 1000:.3f}".rstrip("0").rstrip(".")


def _count(amount: Fraction) -> str:
    if amount.denominator > 1:
        raise ValueError("must be a whole number")
    return str(amount)


def _spelt(part: Part, spell: Callable[[Fraction], str]) -> str:
    """Empty for none, which zero means too."""
    return part.parsed(lambda text: spell(amount) if (amount := _amount(text)) else "")


def _range(
    draft: Draft, option: str, request: Part, limit: Part, spell: Callable[[Fraction], str]
) -> None:
    """A request alone has no limit, and a limit alone is the request too."""
    low, high = _spelt(request, spell), _spelt(limit, spell)
    if high and request.parsed(_amount) > limit.parsed(_amount):
        raise request.wrong("is above its limit; lower it, or raise the limit")
    if high and not low:
        draft.leave(request, "a request cannot be zero, so the limit stands for it.")
    if low or high:
        draft.set(option, high if low in ("", high) else f"{low}..{high}", request or limit)


def _device(name: str, selector: Part) -> tuple[str, str] | None:
    """The option for an extended resource, and what precedes the count."""
    if name in _GPUS:
        return "gpus", _GPUS[name]
    if name.startswith(_OLD_TPU):
        return "tpus", f"{name.removeprefix(_OLD_TPU)}:"
    for kind, (label, _) in TPUS.items() if name == "google.com/tpu" else ():
        if selector[f"{_GKE_TPU}accelerator"].value == label:
            return "tpus", f"{kind}:"
    return None


def take_resources(draft: Draft, resources: Part, selector: Part) -> None:
    """`selector` is the pod's, which says what kind a TPU is."""
    requests, limits = resources["requests"], resources["limits"]
    _range(draft, "cpus", requests["cpu"], limits["cpu"], _cpus)
    _range(draft, "memory", requests["memory"], limits["memory"], exact_size)
    for name in {**limits.entries(), **requests.entries()}:
        way = ("disk", "") if name == "ephemeral-storage" else _device(name, selector)
        if way and way[0] not in draft.options:
            part, spell = limits[name] or requests[name], exact_size if way[0] == "disk" else _count
            if amount := _spelt(part, spell):
                draft.set(way[0], way[1] + amount, part)
            if _spelt(requests[name], spell) != amount:
                draft.leave(requests[name], f"left out; {way[0]} has one figure, the limit.")


def take_size(draft: Draft, option: str, part: Part) -> None:
    if size := _spelt(part, exact_size):
        draft.set(option, size, part)
