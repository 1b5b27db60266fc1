"""Finds a machine's GPUs and their figures, and shows a job only its own."""

from __future__ import annotations

import contextlib
import json
import os
import re
import subprocess
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from farside.model.debug_log import debug
from farside.model.errors import TargetError
from farside.model.units import MIB

Variables = Mapping[str, str]

_PATIENCE = 60.0  # Seconds. A driver that is not kept loaded is slow to answer.
_BUSY_MEBIBYTES = 1024  # A card counts as in use if more than this is, and more than a twentieth.
_BUSY_SHARE = 1 / 20


class Gpu(NamedTuple):
    id: str  # NVIDIA's UUID, which no setting of CUDA_DEVICE_ORDER can confuse; AMD's index.
    vendor: str
    model: str
    memory: int = 0  # Found only for jobs that ask; 0 if unknown.


def _run_tool(command: list[str], environment: Variables, patience: float = _PATIENCE) -> str:
    """What a maker's tool prints. Nothing if it is not installed, or finds no card."""
    debug(f"running {' '.join(command[:2])}")
    try:
        reply = subprocess.run(
            command, env=environment, capture_output=True, errors="replace", timeout=patience
        )
    except FileNotFoundError:
        return ""
    except (OSError, subprocess.TimeoutExpired) as problem:
        raise TargetError(f"{command[0]} did not answer ({problem}); check the driver.") from None
    if not reply.returncode:
        return reply.stdout
    output = (reply.stdout + reply.stderr).strip()
    if "No devices were found" in output:
        return ""
    first_line = output.partition("\n")[0]
    raise TargetError(f"{command[0]} failed, so the GPUs are unknown: {first_line}")


def _named_by(entry: str, cards: list[Gpu]) -> list[Gpu]:
    """The cards that one entry of a list such as CUDA_VISIBLE_DEVICES could stand for."""
    if entry.startswith("MIG-") and cards and cards[0].vendor == "nvidia":
        return [Gpu(entry, "nvidia", "MIG slice")]  # A scheduler handed it to this process.
    if entry.isdecimal():
        return cards[int(entry) : int(entry) + 1]
    return [card for card in cards if entry and card.id.startswith(entry)]


def _visible(cards: list[Gpu], listed: str | None) -> list[Gpu]:
    """Apply an inherited list as CUDA does: an entry that names no card ends the list."""
    if listed is None:
        return cards
    chosen = []
    for entry in listed.split(","):
        found = _named_by(entry.strip(), cards)
        if len(found) != 1:
            break
        chosen += found
    return list(dict.fromkeys(chosen))


def _nvidia_gpus(environment: Variables) -> list[Gpu]:
    output = _run_tool(
        ["nvidia-smi", "--query-gpu=uuid,name", "--format=csv,noheader"], environment
    )
    rows = re.findall(r"(GPU-\S+),(.*)", output)
    cards = [Gpu(uuid, "nvidia", name.strip()) for uuid, name in rows]
    return _visible(cards, environment.get("CUDA_VISIBLE_DEVICES"))


def _amd_models(environment: Variables) -> dict[int, str]:
    """The model of each card, by its index."""
    if output := _run_tool(["amd-smi", "static", "--asic", "--json"], environment):
        data = json.loads(output)
        rows = data["gpu_data"] if isinstance(data, dict) else data  # Newer, and older.
        return {int(row["gpu"]): row["asic"]["market_name"] for row in rows}
    output = _run_tool(["rocm-smi", "--showproductname", "--json"], environment)
    return {
        int(card.removeprefix("card")): facts.get("Card Series") or facts["Card series"]
        for card, facts in json.loads(output or "{}").items()
        if card.startswith("card")
    }


def _amd_gpus(environment: Variables) -> list[Gpu]:
    try:
        models = _amd_models(environment)
    except (ValueError, KeyError, TypeError) as problem:
        raise TargetError(
            f"AMD's tool gave an answer that farside cannot read: {problem!r}"
        ) from None
    cards = [Gpu(str(index), "amd", models[index]) for index in sorted(models)]
    cards = _visible(cards, environment.get("ROCR_VISIBLE_DEVICES"))
    listed = environment.get("HIP_VISIBLE_DEVICES", environment.get("CUDA_VISIBLE_DEVICES"))
    return _visible(cards, listed)


def find_gpus(environment: Variables) -> list[Gpu]:
    """The GPUs that a process with this environment may use.

    One maker's broken tool is an error only if the other's finds nothing.
    """
    cards = []
    problems = []
    for find in (_nvidia_gpus, _amd_gpus):
        try:
            cards += find(environment)
        except TargetError as problem:
            problems.append(problem)
    if problems and not cards:
        raise problems[0]
    return cards


def nvidia_figures(
    query: str, environment: Variables, patience: float = _PATIENCE
) -> dict[str, list[int]]:
    """The numbers that nvidia-smi gives for a query, by the UUID that is its first field."""
    output = _run_tool(
        ["nvidia-smi", query, "--format=csv,noheader,nounits"], environment, patience
    )
    rows = re.findall(r"(GPU-[^\s,]+)(.*)", output)
    return {uuid: [int(number) for number in re.findall(r"\d+", rest)] for uuid, rest in rows}


def with_memory(cards: Sequence[Gpu], environment: Variables) -> list[Gpu]:
    sizes = nvidia_figures("--query-gpu=uuid,memory.total", environment)
    return [card._replace(memory=sum(sizes.get(card.id, ())) * MIB) for card in cards]


class ForeignGpuUsers:
    """Finds the NVIDIA cards that some program uses. Asking is slow, so an answer is kept."""

    def __init__(self) -> None:
        self._ids: set[str] = set()
        self._expires = 0.0

    def forget(self) -> None:
        self._expires = 0.0

    def busy(self, cards: Sequence[Gpu], environment: Variables) -> list[Gpu]:
        if time.monotonic() > self._expires:
            self._ids = set()
            with contextlib.suppress(TargetError):
                # Another PID namespace's programs are not listed, but their memory shows.
                self._ids.update(_with_memory_in_use(environment))
                self._ids.update(nvidia_figures("--query-compute-apps=gpu_uuid,pid", environment))
            self._expires = time.monotonic() + 1
        return [card for card in cards if card.id in self._ids]


def _with_memory_in_use(environment: Variables) -> list[str]:
    ids = []
    for id, figures in nvidia_figures(
        "--query-gpu=uuid,memory.used,memory.total", environment
    ).items():
        if len(figures) == 2:  # A card that shares the system's memory gives none.
            used, total = figures
            if used > max(_BUSY_MEBIBYTES, total * _BUSY_SHARE):
                ids.append(id)
    return ids


def visibility(gpus: Sequence[Gpu], environment: Variables) -> dict[str, str]:
    """The variables that show a job these cards and no others."""
    nvidia = [gpu.id for gpu in gpus if gpu.vendor == "nvidia"]
    amd = [gpu.id for gpu in gpus if gpu.vendor == "amd"]
    variables = {"CUDA_VISIBLE_DEVICES": ",".join(nvidia)}
    # Only where there is AMD hardware: some frameworks refuse to start if they find both kinds set.
    inherited = "HIP_VISIBLE_DEVICES" in environment or "ROCR_VISIBLE_DEVICES" in environment
    if amd or inherited or os.path.exists("/dev/kfd"):
        variables["ROCR_VISIBLE_DEVICES"] = ",".join(amd)
        # HIP counts within what ROCR shows.
        variables["HIP_VISIBLE_DEVICES"] = ",".join(map(str, range(len(amd)))) or "-1"
    return variables
