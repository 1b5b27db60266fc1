"""What a job used against what it asked for, and what to ask for next time."""

from __future__ import annotations

import math

from farside.model.interaction import PIPE, Interaction
from farside.model.resources import Resources
from farside.model.status import Reason, State, Status, Usage
from farside.model.units import GIB, MIB, format_cost, format_duration, format_size

_HEADROOM = 1.5
_LONG_ENOUGH = 2.0  # Seconds. A shorter job's CPU use says more about start-up than about it.


def used(status: Status, asked: Resources) -> dict[str, str]:
    """The lines of a receipt, by heading. There are none for a job that has not run."""
    usage = status.usage
    cost = {"cost": format_cost(usage.cost)} if usage.cost else {}
    if not usage.wall_seconds:
        return cost
    cpus = f"{usage.cpu_seconds / usage.wall_seconds:.1f}"
    memory = format_size(usage.peak_memory)
    most_cpus = asked.cpu_limit or asked.cpus
    most_memory = asked.memory_limit or asked.memory
    lines = {
        "time": format_duration(usage.wall_seconds),
        "CPU": f"{cpus} of {most_cpus:g}" if most_cpus else cpus,
        "peak memory": f"{memory} of {format_size(most_memory)}" if most_memory else memory,
    }
    if not usage.peak_memory:  # It was never seen: too brief, or out of sight.
        lines = {"time": lines["time"]}
    if gpu_figures := _gpu_figures(usage):
        lines["GPU"] = ", ".join(gpu_figures)
    return {**lines, **cost}


def _gpu_figures(usage: Usage) -> list[str]:
    figures = []
    if usage.gpu_utilization is not None:
        figures.append(f"{usage.gpu_utilization:.0%} busy")
    if usage.gpu_peak_memory:
        figures.append(format_size(usage.gpu_peak_memory))
    return figures


def roomy(size: float) -> str:
    """A round request that holds `size` with room to spare, spelt as an option."""
    size *= _HEADROOM
    if size > GIB:
        return f"{math.ceil(size / GIB)}GiB"
    return format_size(max(1, math.ceil(size / (128 * MIB))) * 128 * MIB).replace(" ", "")


def advice(status: Status, asked: Resources, interaction: Interaction | None = None) -> str | None:
    """What the user should know or change before the next run, if anything."""
    is_session = interaction is not None and interaction.kind != PIPE
    if is_session:  # What one session used says nothing of the next one's needs.
        return gpu_warning(status)
    sentences = [gpu_warning(status), _better_request(status, asked)]
    return " ".join(filter(None, sentences)) or None


def gpu_warning(status: Status) -> str | None:
    """Say so if a job left GPUs unused, or lacked one. A job that broke off may not have begun."""
    had_its_chance = status.state.final and status.reason in (None, Reason.TIMEOUT)
    if not had_its_chance:
        return None
    usage = status.usage
    if usage.gpu_library:
        return (
            f"It loaded {usage.gpu_library} but asked for no GPU, so it ran on the CPU. "
            "Ask for one with gpus=1, or say gpus=0."
        )
    if not usage.unused_gpus:
        return None
    if usage.unused_gpus < usage.gpus:
        return (
            f"It was never seen to use {usage.unused_gpus} of its {usage.gpus} GPUs. "
            "Ask for fewer, or start a process for each with processes='gpu'."
        )
    its_gpus = "its GPU" if usage.gpus == 1 else f"any of its {usage.gpus} GPUs"
    return (
        f"It was never seen to use {its_gpus}. Check that its code chooses the GPU, and that its "
        "libraries are built for this driver."
    )


def _better_request(status: Status, asked: Resources) -> str | None:
    """A better request, if a job that succeeded was far from its own, or close to its limit."""
    if status.state != State.SUCCEEDED or not status.usage.peak_memory:
        return None
    usage = status.usage
    better = []
    if asked.cpus and usage.wall_seconds >= _LONG_ENOUGH:
        enough = max(1, math.ceil(usage.cpu_seconds / usage.wall_seconds - 0.1))
        if enough <= asked.cpus / 2:
            better.append(f"cpus={enough}")
    if asked.memory:
        wasteful = asked.memory >= max(4 * usage.peak_memory, usage.peak_memory + 256 * MIB)
        if wasteful or usage.peak_memory > 0.9 * (asked.memory_limit or asked.memory):
            better.append(f"memory={roomy(usage.peak_memory)}")
    return f"A better request would be {', '.join(better)}." if better else None
