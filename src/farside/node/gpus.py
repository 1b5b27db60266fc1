"""Finds a machine's GPUs, and shows a job only its own."""

from __future__ import annotations

import contextlib
import json
import os
import re
import subprocess
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from farside.model.errors import TargetError
from farside.model.units import MIB

Environment = Mapping[str, str]


class Gpu(NamedTuple):
    id: str  # NVIDIA's UUID, which no setting of CUDA_DEVICE_ORDER can confuse; AMD's index.
    vendor: str
    model: str
    memory: int = 0  # Found only for jobs that ask; 0 if unknown.


def _ask(command: list[str], environment: Environment) -> str | None:
    """A tool's answer, or None if it is not installed."""
    try:
        reply = subprocess.run(
            command, env=environment, capture_output=True, text=True, errors="replace", timeout=60
        )
    except FileNotFoundError:
        return None
    except (OSError, subprocess.TimeoutExpired) as problem:
        raise TargetError(f"{command[0]} did not answer ({problem}); check the driver.") from None
    said = (reply.stdout + reply.stderr).strip()
    if reply.returncode and "No devices were found" not in said:
        first = said.partition("\n")[0]
        raise TargetError(f"{command[0]} failed, so the GPUs are unknown: {first}")
    return "" if reply.returncode else reply.stdout


def _visible(cards: list[Gpu], listed: str | None) -> list[Gpu]:
    """Apply an inherited list as CUDA does: an entry that names no card ends the list."""
    if listed is None:
        return cards
    chosen = []
    for entry in map(str.strip, listed.split(",")):
        if entry.startswith("MIG-") and cards and cards[0].vendor == "nvidia":
            found = [Gpu(entry, "nvidia", "MIG slice")]  # A scheduler handed it to this process.
        elif entry.isdecimal():
            found = cards[int(entry) : int(entry) + 1]
        else:
            found = [card for card in cards if entry and card.id.startswith(entry)]
        if len(found) != 1:
            break
        chosen += found
    return list(dict.fromkeys(chosen))


def _nvidia(environment: Environment) -> list[Gpu]:
    query = ["--query-gpu=uuid,name", "--format=csv,noheader"]
    reply = _ask(["nvidia-smi", *query], environment) or ""
    cards = [
        Gpu(uuid, "nvidia", name.strip()) for uuid, name in re.findall(r"(GPU-\S+),(.*)", reply)
    ]
    return _visible(cards, environment.get("CUDA_VISIBLE_DEVICES"))


def _amd(environment: Environment) -> list[Gpu]:
    models = {}
    try:
        if reply := _ask(["amd-smi", "static", "--asic", "--json"], environment):
            data = json.loads(reply)
            rows = data["gpu_data"] if isinstance(data, dict) else data  # Newer, and older.
            models = {int(row["gpu"]): row["asic"]["market_name"] for row in rows}
        elif reply := _ask(["rocm-smi", "--showproductname", "--json"], environment):
            for card, facts in json.loads(reply).items():
                if card.startswith("card"):
                    models[int(card[4:])] = facts.get("Card Series") or facts["Card series"]
    except (ValueError, KeyError, TypeError) as problem:
        raise TargetError(
            f"AMD's tool gave an answer that farside cannot read: {problem!r}"
        ) from None
    cards = [Gpu(str(index), "amd", models[index]) for index in sorted(models)]
    hip = environment.get("HIP_VISIBLE_DEVICES", environment.get("CUDA_VISIBLE_DEVICES"))
    return _visible(_visible(cards, environment.get("ROCR_VISIBLE_DEVICES")), hip)


def find_gpus(environment: Environment) -> list[Gpu]:
    """The GPUs that a process with this environment may use.

    One maker's broken tool is an error only if the other's finds nothing.
    """
    cards, problems = [], []
    for find in (_nvidia, _amd):
        try:
            cards += find(environment)
        except TargetError as problem:
            problems.append(problem)
    if problems and not cards:
        raise problems[0]
    return cards


def _figures(fields: str, environment: Environment, of: str = "gpu") -> dict[str, list[int]]:
    """nvidia-smi's numbers, by the UUID that is the first field."""
    query = [f"--query-{of}={fields}", "--format=csv,noheader,nounits"]
    rows = re.findall(r"(GPU-[^\s,]+)(.*)", _ask(["nvidia-smi", *query], environment) or "")
    return {uuid: list(map(int, re.findall(r"\d+", rest))) for uuid, rest in rows}


def with_memory(cards: Sequence[Gpu], environment: Environment) -> list[Gpu]:
    sizes = _figures("uuid,memory.total", environment)
    return [card._replace(memory=sum(sizes.get(card.id, ())) * MIB) for card in cards]


class ForeignGpuUsers:
    """Finds the NVIDIA cards that some program uses. Asking is slow, so an answer lasts a while."""

    def __init__(self) -> None:
        self._ids: set[str] = set()
        self._expires = 0.0

    def forget(self) -> None:
        self._expires = 0.0

    def busy(self, cards: Sequence[Gpu], environment: Environment) -> list[Gpu]:
        if time.monotonic() > self._expires:
            self._ids = set()
            with contextlib.suppress(TargetError):
                # Another PID namespace's programs are not listed, but their memory shows.
                used = _figures("uuid,memory.used,memory.total", environment).items()
                self._ids |= {id for id, n in used if n[1:] and n[0] > max(1024, n[1] / 20)}
                self._ids |= _figures("gpu_uuid,pid", environment, of="compute-apps").keys()
            self._expires = time.monotonic() + 1
        return [card for card in cards if card.id in self._ids]


def visibility(gpus: Sequence[Gpu], environment: Environment) -> dict[str, str]:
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
