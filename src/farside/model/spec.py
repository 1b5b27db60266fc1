"""The options of a job. Keywords, flags and the keys of a job file all come from `JobSpec`.

The parsers that its fields name are in `option_parsers.py`.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from functools import cached_property, partial
from typing import Any

from farside.model import limits
from farside.model import option_parsers as parsers
from farside.model.attachments import parse_inputs, parse_mounts, parse_port
from farside.model.errors import SpecError, suggest
from farside.model.notification import ENDINGS, parse_condition, parse_recipients
from farside.model.resources import Resources, parse_named, parse_tpus
from farside.model.status import Reason
from farside.model.stored import from_fields
from farside.model.text import text
from farside.model.units import MIB, parse_duration, parse_size

Options = Mapping[str, Any]  # Values by the name of their option.

_MOST_PROCESSES = 128  # On each node.
_MOST_PARAMETER_SERVERS = 128
_MOST_TOTAL_GPUS = 4000
_LONGEST_QUOTED_NAME = 80

# The kinds of target whose settings have an option of that name. Any other's are in `settings`.
_KINDS_WITH_AN_OPTION = ("docker", "slurm", "ec2", "gce", "kubernetes")

# What other launchers call these, where the spelling alone would not lead here.
_SYNONYMS = {
    "account": "slurm",
    "cores": "cpus",
    "cpus_per_task": "cpus",
    "cwd": "workdir",
    "dotenv": "env_file",
    "environment": "env",
    "gpus_per_node": "gpus",
    "mem_gb": "memory",
    "nnodes": "nodes",
    "nproc_per_node": "processes",
    "partition": "slurm",
    "pip": "packages",
    "ram": "memory",
    "requirements": "packages",
    "slurm_account": "slurm",
    "slurm_additional_parameters": "slurm",
    "slurm_partition": "slurm",
    "target": "on",
    "tasks_per_node": "processes",
    "time": "timeout",
    "volumes": "mounts",
}


def _option(
    parse: Callable[[Any], Any], form: str, help: str, default: Any = None, *, nests: bool = False
) -> Any:
    """Define a field of `JobSpec`. One that `nests` may hold mappings within its own.

    `form` shows a value in help. It ends in `...` if several may be given; a switch has none.
    """
    metadata = {"parse": parse, "form": form, "help": help, "default": default, "nests": nests}
    return field(metadata=metadata)


# Each method that is generated for it would cost every process up to a millisecond.
@dataclass(frozen=True, init=False, eq=False, repr=False)
class JobSpec:
    """A job's checked options, with their defaults. `spec_of` makes one."""

    on: tuple[str, ...] = _option(
        parsers.list_of(text), "TARGET...", "Where to run (default: FARSIDE_ON, else local).", ()
    )
    cpus: float | str | None = _option(
        parsers.parse_cpu_range,
        "N",
        "CPUs: 2, 0.5, 500m, or request..limit.",
    )
    memory: int | str | None = _option(
        parsers.parse_memory_range,
        "SIZE",
        "Memory: 4G, 512MiB, or request..limit.",
    )
    gpus: tuple[str, ...] = _option(
        parsers.parse_gpu_alternatives,
        "GPUS...",
        "GPUs: 2, A100, A100:2 or all. Several are alternatives.",
        (),
    )
    gpu_memory: int | None = _option(parse_size, "SIZE", "The least memory of each GPU.")
    gpu_share: bool = _option(parsers.parse_truth, "", "Take only --gpu-memory of each GPU.", False)
    tpus: str | None = _option(parse_tpus, "KIND:N", "TPUs: v5e:4, v4:2x2x1 or v2:8.")
    nodes: int | None = _option(
        parsers.count_between(1, limits.NODES),
        "N",
        "Run on this many machines, each with the resources above.",
    )
    processes: int | str | None = _option(
        parsers.count_between(1, _MOST_PROCESSES, or_word="gpu"),
        "N|gpu",
        "Processes on each node; gpu is one for each GPU.",
    )
    total_gpus: int | None = _option(
        parsers.count_between(1, _MOST_TOTAL_GPUS),
        "N",
        "Take exactly this many GPUs, from the fewest machines.",
    )
    parameter_servers: int | str = _option(
        parsers.count_between(0, _MOST_PARAMETER_SERVERS, or_word="auto"),
        "N|auto",
        "Further processes, for TensorFlow.",
        0,
    )
    disk: int | None = _option(parse_size, "SIZE", "Scratch space, for its copy and its files.")
    shm: int | None = _option(
        parse_size, "SIZE", "A container's /dev/shm (default: half its memory, at least 1G)."
    )
    timeout: float | None = _option(
        parse_duration, "TIME", "End the job after running this long: 90, 45m, 1h30m."
    )
    queue_timeout: float | None = _option(
        parse_duration, "TIME", "Give up if the job has not started after this long."
    )
    priority: int = _option(parsers.parse_integer, "N", "Higher goes first among your own jobs.", 0)
    spot: bool = _option(
        parsers.parse_truth, "", "Rent a cheaper machine that may be taken back.", False
    )
    max_price: float | None = _option(
        parsers.parse_dollars, "USD", "The most that a machine may cost an hour."
    )
    budget: float | None = _option(
        parsers.parse_dollars, "USD", "The most that all attempts may cost together."
    )
    retries: int = _option(parsers.parse_count, "N", "How often to run again after a failure.", 0)
    retry_on: tuple[str, ...] = _option(
        parsers.comma_list_of(parsers.parse_retry_reason),
        "REASON...",
        "The failures to retry (default: preempted, lost, out_of_memory).",
        (Reason.PREEMPTED.value, Reason.LOST.value, Reason.OUT_OF_MEMORY.value),
    )
    image: str | None = _option(
        parsers.parse_image, "IMAGE", "The container's image, or a Dockerfile."
    )
    packages: tuple[str, ...] | None = _option(
        parsers.list_of(text), "PACKAGE...", "Install only this: a requirement, or a file of them."
    )
    env: Mapping[str, str] = _option(
        parsers.parse_variables, "NAME=VALUE...", "Set a variable.", {}
    )
    env_file: tuple[str, ...] = _option(
        parsers.list_of(text),
        "FILE...",
        "Pass on the variables of this dotenv file, as secrets.",
        (),
    )
    secrets: tuple[str, ...] = _option(
        parsers.parse_secret_names,
        "NAME...",
        "Pass this variable on, and never store it with the job.",
        (),
    )
    connections: tuple[str, ...] = _option(
        parsers.comma_list_of(text),
        "NAME...",
        "Give the job this store of the target's, with its credentials.",
        (),
    )
    inputs: Mapping[str, str] = _option(
        parse_inputs, "[NAME=]SOURCE...", "Fetch a path, URL, git+URL, bucket or job:JOB.", {}
    )
    outputs: tuple[str, ...] = _option(
        parsers.list_of(parsers.parse_output_pattern),
        "GLOB...",
        "Bring these files home when the job ends.",
        (),
    )
    mounts: Mapping[str, str] = _option(
        parse_mounts, "SOURCE[:TARGET][:ro]...", "Show the job this path of the target.", {}
    )
    ports: tuple[str, ...] = _option(
        parsers.comma_list_of(parse_port),
        "[HERE:]PORT...",
        "Reach this port of the job at localhost.",
        (),
    )
    workdir: str | None = _option(text, "DIR", "Run here (default: the current directory).")
    name: str | None = _option(parsers.parse_job_name, "NAME", "A name to find the job by.")
    labels: Mapping[str, str] = _option(
        partial(parsers.parse_pairs, "labels"), "KEY=VALUE...", "Label the job.", {}
    )
    after: tuple[str, ...] = _option(
        parsers.list_of(parsers.parse_job_reference),
        "JOB...",
        "Start only when this job has succeeded.",
        (),
    )
    notify: tuple[str, ...] = _option(
        parse_recipients,
        "URL|NAME...",
        "Send word of its end to an Apprise URL, or a named one.",
        (),
    )
    notify_on: tuple[str, ...] = _option(
        parsers.comma_list_of(parse_condition),
        "ENDING...",
        "The states or reasons to send word of (default: every ending).",
        ENDINGS,
    )
    resume_from: str | None = _option(
        parsers.parse_job_reference, "JOB", "Start with a copy of this job's files."
    )
    cache: bool = _option(
        parsers.parse_truth, "", "Use an earlier job that did the same work, if any.", False
    )
    debug: bool = _option(
        parsers.parse_truth, "", "Open the debugger at an exception, before the job fails.", False
    )
    debug_wait: float = _option(
        parse_duration,
        "TIME",
        "How long a breakpoint waits for `farside debug` (default: 5m).",
        300.0,
    )
    keep_warm: float | None = _option(
        parsers.parse_duration_or_zero,
        "TIME",
        "Stay ready for the next job this long (default: 5m).",
    )
    preload: bool | tuple[str, ...] = _option(
        parsers.parse_preload,
        "MODULE...",
        "Also import this ahead of a function; false starts any job cold.",
        True,
    )
    max_project_size: int = _option(
        parse_size, "SIZE", "Refuse to send a larger project (default: 250MiB).", 250 * MIB
    )
    max_kept_size: int = _option(
        parse_size,
        "SIZE",
        "Store this much of the files that --outputs does not name (default: 50GiB).",
        limits.KEPT_FILES,
    )
    max_log_size: int = _option(
        parse_size, "SIZE", "Keep this much output, and of metrics (default: 1GiB).", limits.LOG
    )
    docker: Mapping[str, str] = _option(
        partial(parsers.parse_pairs, "docker"),
        "SETTING=VALUE...",
        "A setting of the docker target, for this job.",
        {},
    )
    slurm: Mapping[str, str] = _option(
        partial(parsers.parse_pairs, "slurm"),
        "SETTING=VALUE...",
        "An option of sbatch, such as partition=gpu.",
        {},
    )
    ec2: Mapping[str, Any] = _option(
        partial(parsers.parse_cloud_settings, "ec2"),
        "SETTING=VALUE...",
        "A setting of the ec2 target, for this job.",
        {},
    )
    gce: Mapping[str, Any] = _option(
        partial(parsers.parse_cloud_settings, "gce"),
        "SETTING=VALUE...",
        "A setting of the gce target, for this job.",
        {},
    )
    kubernetes: Mapping[str, Any] = _option(
        parsers.parse_kubernetes_settings,
        "SETTING=VALUE...",
        "A setting of the k8s target, for this job.",
        {},
        nests=True,
    )
    settings: Mapping[str, str] = _option(
        parsers.parse_plug_in_settings,
        "KIND.SETTING=VALUE...",
        "A setting of a plug-in's, for this job.",
        {},
    )

    def __init__(self, **options: Any) -> None:
        if unknown := options.keys() - _DEFAULTS.keys():
            raise TypeError(f"JobSpec has no field {min(unknown)!r}")
        vars(self).update(_DEFAULTS, **options)  # Since `__setattr__` refuses.

    def settings_for(self, kind: str) -> Mapping[str, Any]:
        """This job's own settings for a kind of target."""
        if kind in _KINDS_WITH_AN_OPTION:
            own: Mapping[str, Any] = getattr(self, kind)
            return own
        prefix = f"{kind}."
        return {
            name.removeprefix(prefix): value
            for name, value in self.settings.items()
            if name.startswith(prefix)
        }

    @cached_property
    def resources(self) -> Resources:
        """What each node needs. `gpu_memory` without `gpus` asks for one GPU."""
        if self.gpu_memory and not self.gpus:
            return Resources(cpus=self.cpus, memory=self.memory, gpus=1)
        return Resources(cpus=self.cpus, memory=self.memory, gpus=self.gpus or None)

    @property
    def distributed(self) -> bool:
        """Whether the job's processes are given ranks, even if there is only one."""
        return bool(self.nodes or self.processes or self.total_gpus or self.parameter_servers)

    @property
    def node_count(self) -> int:
        return self.nodes or 1

    @property
    def servers(self) -> int:
        """How many parameter servers the job has.

        For `auto` it is the largest odd number that is no more than the number of nodes.
        """
        if isinstance(self.parameter_servers, int):
            return self.parameter_servers
        is_odd = self.node_count % 2 == 1
        return self.node_count if is_odd else self.node_count - 1

    def workers(self, gpus: int) -> int:
        """How many worker processes run on a node that has so many GPUs."""
        if isinstance(self.processes, int):
            return self.processes
        has_one_for_each_gpu = self.processes == "gpu" or self.total_gpus
        return max(1, gpus) if has_one_for_each_gpu else 1

    def describe(self) -> str:
        """The resources of the whole job, in words."""
        if self.node_count == 1:
            return str(self.resources)
        if self.total_gpus:
            each = Resources(cpus=self.cpus, memory=self.memory)
            return f"{self.total_gpus} GPUs on {self.nodes} nodes, each with {each}"
        return f"{self.nodes} nodes, each with {self.resources}"

    @property
    def renumbers_ports(self) -> bool:
        """Whether any of the job's ports is to be reached under another number."""
        pairs = [port.split(":") for port in self.ports]
        return any(here != there for here, there in pairs)

    @property
    def named_preloads(self) -> tuple[str, ...]:
        """The modules that `preload` names, which are none if it is only true or false."""
        return () if isinstance(self.preload, bool) else self.preload


# Each option's `parse`, `form`, `help`, `default` and `nests`, as `_option` was given them.
OPTIONS = {option.name: option.metadata for option in fields(JobSpec)}
_DEFAULTS = {name: option["default"] for name, option in OPTIONS.items()}


def unknown_option(name: str, *other_names: str) -> SpecError:
    """The error for a name that is no option. It suggests one, or one of `other_names`."""
    meant = _SYNONYMS.get(name.lower(), name)
    cure = suggest(meant, [*OPTIONS, *other_names])
    return SpecError(f"There is no option {name[:_LONGEST_QUOTED_NAME]!r}. {cure}")


def parse_options(given: Options) -> dict[str, Any]:
    """Check every option. A value of None stays, and means "back to the default"."""
    parsed = {}
    for name, value in given.items():
        if name not in OPTIONS:
            raise unknown_option(name)
        parsed[name] = None if value is None else parse_named(name, OPTIONS[name]["parse"], value)
    return parsed


def merge_options(*layers: Options) -> dict[str, Any]:
    """Merge sets of options, of which later ones win. Mappings, such as `env`, merge by name."""
    merged: dict[str, Any] = {}
    for layer in layers:
        for name, value in layer.items():
            earlier = merged.get(name)
            if isinstance(value, dict) and isinstance(earlier, dict):
                merged[name] = {**earlier, **value}
            else:
                merged[name] = value
    return merged


def spec_of(options: Options) -> JobSpec:
    """The spec for parsed options, fresh or read back from JSON, where each tuple is a list."""
    given = {}
    for name, value in options.items():
        if value is not None:
            given[name] = tuple(value) if isinstance(value, list) else value
    return from_fields(JobSpec, given)
