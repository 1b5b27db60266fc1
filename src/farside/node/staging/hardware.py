"""What is known of a job's GPUs when its environment is built, and which builds run on them."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Sequence
from typing import NamedTuple

from farside.model.errors import TargetError
from farside.node.boot.gpu_check import (
    BLACKWELL,
    OLDEST_DRIVERS,
    TURING,
    ask_nvidia_smi,
    nvidia_driver,
    oldest_driver_for,
)
from farside.node.gpus.discovery import find_gpus

_VOLTA = 7.0
_CAPABILITIES = {  # Compute capabilities, by the words in the names of models.
    r"p100|p40|p4|(gtx)?10[678]0(ti)?": 6.0,
    r"v100s?": _VOLTA,
    r"t4|(rtx)?20[678]0(ti)?": TURING,
    r"a(2|10g?|16|30|40|100|800|[456]000)|l4|l40s?|(rtx)?[34]0[6-9]0(ti)?": 8.0,
    r"g?h200|h100|h800|h20": 9.0,
    r"g?b200|b100|(rtx)?50[6-9]0(ti)?": BLACKWELL,
}
_NEEDS_CUDA_13 = r"g?b300|gb10"  # So a machine that has one has a driver for that.
_AMD_MODEL = r"amd|instinct|radeon|mi\d+[ax]?"


class TorchBuild(NamedTuple):
    """One of PyTorch's builds of one version."""

    version: str  # Without its label.
    label: str  # Such as "cu126", "rocm6.4" or "cpu". Empty if it is not known.

    def __str__(self) -> str:
        return f"torch {self.version}+{self.label}".rstrip("+")

    @property
    def cuda(self) -> tuple[int, int] | None:
        """The major and minor version of its CUDA, if it has one."""
        digits = re.fullmatch(r"cu(\d+)(\d)", self.label)
        return (int(digits[1]), int(digits[2])) if digits else None

    def has_kernels_for(self, capability: float) -> bool:
        """Whether a CUDA build runs on a card, by the table in PyTorch's RELEASE.md."""
        assert self.cuda is not None
        if self.cuda < (12, 8):
            return capability < BLACKWELL
        has_volta = self.cuda < (13, 0) and re.match(r"2\.(8|9|10)\.", self.version)
        return capability >= (_VOLTA if has_volta else TURING)


class Hardware(NamedTuple):
    """The cards and the driver that a job will have. What is not known is empty or 0."""

    vendor: str = ""  # "nvidia" or "amd".
    driver: int = 0  # NVIDIA's series, such as 550.
    capabilities: Sequence[float] = ()

    def may_run(self, build: TorchBuild) -> bool:
        """Whether nothing that is known keeps a build from using the cards."""
        if build.label == "cpu":
            return False
        if not build.label or not self.vendor:
            return True
        if self.vendor == "amd":
            return build.label.startswith("rocm")
        if not build.cuda:
            return False
        major, _ = build.cuda
        if self.driver and self.driver < oldest_driver_for(major):
            return False
        return all(build.has_kernels_for(capability) for capability in self.capabilities)

    def key(self) -> list[object]:
        """All of it that bears on the choice of a build, which most updates of a driver do not."""
        cuda = [major for major, oldest in OLDEST_DRIVERS.items() if self.driver >= oldest]
        return [self.vendor, cuda, sorted(set(self.capabilities))]


def named_by(models: Sequence[str]) -> Hardware:
    """What the models that a job asks for tell. It may get any one of them."""
    each = [_named_by_one(model) for model in models]
    vendors = {hardware.vendor for hardware in each}
    if len(vendors) != 1:
        return Hardware()
    capabilities = [capability for hardware in each for capability in hardware.capabilities]
    return Hardware(
        vendor=vendors.pop(),
        driver=min(hardware.driver for hardware in each),
        capabilities=capabilities if len(capabilities) == len(each) else (),
    )


def _named_by_one(model: str) -> Hardware:
    words = re.findall(r"[a-z0-9]+", model.lower())

    def has(pattern: str) -> bool:
        return any(re.fullmatch(pattern, word) for word in words)

    if has(_AMD_MODEL):
        return Hardware("amd")
    if has(_NEEDS_CUDA_13):
        return Hardware("nvidia", OLDEST_DRIVERS[13], [BLACKWELL])
    for pattern, capability in _CAPABILITIES.items():
        if has(pattern):
            return Hardware("nvidia", capabilities=[capability])
    return Hardware("nvidia" if has("nvidia") else "")


def of_this_machine(models: Sequence[str]) -> Hardware:
    """The hardware of a job that will run here, and asks for one of some models."""
    named = named_by(models)
    if named.vendor == "amd":
        return named
    if driver := nvidia_driver():
        answers = [text for text in ask_nvidia_smi("compute_cap") if re.fullmatch(r"\d+\.\d", text)]
        capabilities = sorted({float(text) for text in answers})
        if len(capabilities) != 1 and named.capabilities:  # The job gets only some of the cards.
            capabilities = list(named.capabilities)
        return Hardware("nvidia", driver, capabilities)
    return Hardware("amd") if not named.vendor and _has_amd_card() else named


def _has_amd_card() -> bool:
    with contextlib.suppress(TargetError):
        if any(card.vendor == "amd" for card in find_gpus(os.environ)):
            return True
    return os.path.exists("/dev/kfd")  # A pod has the device, and seldom AMD's tools.
