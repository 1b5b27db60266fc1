"""The options of sbatch: the user's, those in a batch script, and those of one submit. Pure."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping

from farside.backends.batch.node.scheduler import Batch
from farside.backends.slurm.node.choice import PartitionChoice
from farside.backends.slurm.node.partitions import UNTRACKED
from farside.model.errors import SpecError
from farside.model.resources import parse_named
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
    """Check the user's options, which go by their long names. A switch is `true`."""
    options = {}
    for name, value in given.items():
        flag = name.lstrip("-").replace("_", "-")
        if not re.fullmatch(r"[a-z][a-z0-9-]+", flag):
            raise SpecError(f"slurm: {name!r} is not the long name of an option of sbatch.")
        for option, flags in _OURS.items():
            if flag in flags.split():
                cure = f"use `{option}`" if option else "leave it out"
                raise SpecError(f"slurm: farside sets --{flag} itself; {cure}.")
        if flag == "gres" and re.search(r"\bgpu\b", str(value)):
            raise SpecError("slurm: farside asks for GPUs itself; use `gpus`, as in gpus='a100:2'.")
        options[flag] = parse_named(f"slurm: {name}", text, str(value))
    return options


def _megabytes(memory: int) -> str:
    return f"{math.ceil(memory / MIB)}M"


def _own_options(spec: JobSpec, choice: PartitionChoice, grace: float) -> dict[str, str]:
    options = {"partition": choice.partition.name, "nodes": str(spec.node_count)}
    options["ntasks" if spec.node_count == 1 else "ntasks-per-node"] = "1"
    options["cpus-per-task"] = str(choice.cpus)
    if choice.most_memory < UNTRACKED:
        options["mem"] = _megabytes(choice.memory)
    options["requeue" if spec.retries else "no-requeue"] = "true"
    options["open-mode"] = "append"
    if spec.timeout:  # The runner keeps the exact time; Slurm counts in minutes.
        seconds = spec.timeout + grace + _MARGIN + (spec.keep_warm or 0)
        options["time"] = str(math.ceil(min(seconds, choice.partition.time) / 60))
    if spec.priority:
        options["nice"] = str(-spec.priority)
    if choice.is_exclusive:
        options["exclusive"] = "true"
    return options


def _joined(users: str | None, operator: str, ours: str) -> str:
    if not users:
        return ours
    return f"({users}){operator}{ours}" if "|" in users else f"{users}{operator}{ours}"


def _directive(flag: str, value: str) -> str:
    if value.lower() == "true":
        return f"#SBATCH --{flag}"
    if re.fullmatch(r"[\w@%+=:,./-]+", value):
        return f"#SBATCH --{flag}={value}"
    escaped = re.sub(r'["\\]', r"\\\g<0>", value)
    return f'#SBATCH --{flag}="{escaped}"'


def directives(
    spec: JobSpec, choice: PartitionChoice, given: Mapping[str, str], grace: float
) -> list[str]:
    """The #SBATCH lines of a job's script. `given` are the user's options."""
    options = {**_own_options(spec, choice, grace), **given}
    if choice.gres:
        options["gres"] = _joined(given.get("gres"), ",", choice.gres)
    if choice.feature:
        options["constraint"] = _joined(given.get("constraint"), "&", choice.feature)
    return [_directive(flag, value) for flag, value in options.items() if value.lower() != "false"]


def sbatch_command(batch: Batch) -> list[str]:
    is_array = batch.size > 1
    words = ["sbatch", "--parsable", f"--job-name={batch.name}", f"--chdir={batch.folder}"]
    words.append(f"--output={batch.folder.replace('%', '%%')}/{'%a' if is_array else 0}.log")
    if is_array:
        at_once = f"%{batch.parallel}" if batch.parallel else ""
        words.append(f"--array=0-{batch.size - 1}{at_once}")
    if batch.memory and batch.most_memory < UNTRACKED:
        words.append(f"--mem={_megabytes(batch.memory)}")
    return [*words, *batch.command]
