"""The batch script. Pure. Jobs with equal needs have the same one, which is given their batch."""

from __future__ import annotations

import math
import re
import shlex
from collections.abc import Mapping, Sequence

from farside.backends.slurm.node.site import UNTRACKED, Fit
from farside.model.errors import SpecError
from farside.model.resources import checked
from farside.model.spec import JobSpec
from farside.model.text import text
from farside.model.units import MIB

_MARGIN = 60  # Seconds, to start and to collect outputs.
# What farside sets itself, and what decides it.
_OURS = {
    "cpus": "cpus-per-task cpus-per-gpu mincpus",
    "memory": "mem mem-per-cpu mem-per-gpu",
    "gpus": "gpus gpus-per-node gpus-per-task",
    "nodes": "nodes",
    "processes": "ntasks ntasks-per-node",
    "name": "job-name",
    "workdir": "chdir",
    "env": "export export-file get-user-env",
    "retries": "requeue no-requeue",
    "": "array output error open-mode input wrap wait parsable test-only clusters",
}


def sbatch_options(given: Mapping[str, object]) -> dict[str, str]:
    """By their long names. A switch is `true`."""
    options = {}
    for name, value in given.items():
        if not re.fullmatch(r"[a-z][a-z0-9-]+", flag := name.lstrip("-").replace("_", "-")):
            raise SpecError(f"slurm: {name!r} is not the long name of an option of sbatch.")
        for option in (option for option, flags in _OURS.items() if flag in flags.split()):
            cure = f"use `{option}`" if option else "leave it out"
            raise SpecError(f"slurm: farside sets --{flag} itself; {cure}.")
        if flag == "gres" and re.search(r"\bgpu\b", str(value)):
            raise SpecError("slurm: farside asks for GPUs itself; use `gpus`, as in gpus='a100:2'.")
        options[flag] = checked(f"slurm: {name}", text, str(value))
    return options


def megabytes(memory: int) -> str:
    return f"{math.ceil(memory / MIB)}M"


def _line(flag: str, value: str) -> str | None:
    if value.lower() in ("true", "false"):
        return f"#SBATCH --{flag}" if value.lower() == "true" else None
    plain = re.fullmatch(r"[\w@%+=:,./-]+", value)
    quoted = '"{}"'.format(re.sub(r'["\\]', r"\\\g<0>", value))
    return f"#SBATCH --{flag}={value if plain else quoted}"


def script(
    spec: JobSpec, fit: Fit, given: Mapping[str, str], setup: str, grace: float, node: Sequence[str]
) -> str:
    ours = {"partition": fit.partition.name, "nodes": str(spec.node_count)}
    ours["ntasks" if spec.node_count == 1 else "ntasks-per-node"] = "1"
    ours["cpus-per-task"] = str(fit.cpus)
    if fit.most_memory < UNTRACKED:
        ours["mem"] = megabytes(fit.memory)
    ours |= {"requeue" if spec.retries else "no-requeue": "true", "open-mode": "append"}
    if spec.timeout:  # The runner keeps the exact time; Slurm counts in minutes.
        needed = spec.timeout + grace + _MARGIN + (spec.keep_warm or 0)
        ours["time"] = str(math.ceil(min(needed, fit.partition.time) / 60))
    if spec.priority:
        ours["nice"] = str(-spec.priority)
    if fit.whole:
        ours["exclusive"] = "true"
    options = {**ours, **given}
    for flag, value, joint in (("gres", fit.gres, ","), ("constraint", fit.feature, "&")):
        if value:
            own = given.get(flag, "")
            options[flag] = joint.join(filter(None, [f"({own})" if "|" in own else own, value]))
    lines = filter(None, (_line(flag, value) for flag, value in options.items()))
    # A login shell, for `module`.
    head, body = ("#!/bin/bash -l", ["set -e", setup]) if setup else ("#!/bin/sh", [])
    return "\n".join([head, *lines, *body, f'exec {shlex.join(node)} "$@"\n'])
