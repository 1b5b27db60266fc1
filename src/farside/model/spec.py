"""The options of a job. Keywords, flags and the keys of a job file all come from `JobSpec`.

Each option's parser takes a Python value or its text, and returns the plainest spelling of it:
one that JSON can hold and that the parser reads back unchanged.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any

from farside.model import limits
from farside.model.attachments import parse_inputs, parse_mounts, parse_port
from farside.model.errors import SpecError, suggest
from farside.model.notification import ENDINGS, parse_condition, parse_recipients
from farside.model.resources import (
    Resources,
    parse_gpus,
    parse_named,
    parse_range,
    parse_tpus,
    spell_range,
)
from farside.model.status import Reason
from farside.model.stored import from_fields
from farside.model.text import items, text
from farside.model.units import MIB, int_if_whole, parse_cpus, parse_duration, parse_size

Options = Mapping[str, Any]
VARIABLE = r"[A-Za-z_]\w*"

# What other launchers call these, where the spelling alone would not lead here.
_SYNONYMS = {
    "cores": "cpus",
    "cwd": "workdir",
    "dotenv": "env_file",
    "environment": "env",
    "nnodes": "nodes",
    "nproc_per_node": "processes",
    "pip": "packages",
    "ram": "memory",
    "requirements": "packages",
    "target": "on",
    "time": "timeout",
    "volumes": "mounts",
}
_TRUTHS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def _each(parse: Callable[[Any], str]) -> Callable[[object], tuple[str, ...]]:
    return lambda value: tuple(dict.fromkeys(map(parse, items(value))))


def _words(value: object) -> list[str]:
    """A list of things that cannot hold a comma, and so may be written `a,b`."""
    return [word.strip() for item in items(value) for word in str(item).split(",")]


def parse_count(value: object) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", str(value).strip()):
        raise ValueError("must be a whole number, zero or more")
    return int(str(value))


def _amount(least: int, most: int, word: str = "") -> Callable[[object], int | str]:
    def parse(value: object) -> int | str:
        given = str(value).strip().lower()
        if word and given == word:
            return word
        if not re.fullmatch(r"[0-9]{1,9}", given) or not least <= int(given) <= most:
            raise ValueError(
                f"must be a whole number from {least} to {most}" + f", or {word}" * bool(word)
            )
        return int(given)

    return parse


def _job(value: object) -> str:
    return text(getattr(value, "id", value))


def _signed(value: object) -> int:
    if not re.fullmatch(r"[-+]?[0-9]{1,9}", str(value).strip()):
        raise ValueError("must be a whole number")
    return int(str(value))


def parse_truth(value: object) -> bool:
    if (word := str(value).strip().lower()) not in _TRUTHS:
        raise ValueError("must be true or false")
    return _TRUTHS[word]


def _dollars(value: object) -> float:
    number = re.fullmatch(r"\$?([0-9]{1,9}(\.[0-9]*)?|\.[0-9]+)(e-[0-9]+)?", str(value).strip())
    if not number or not (dollars := float(number[0].lstrip("$"))):
        raise ValueError("must be an amount of US dollars above zero, such as 5 or 1.50")
    return int_if_whole(dollars)


def _reason(value: object) -> str:
    word = str(value).strip().lower().replace("-", "_")
    reasons = [reason.value for reason in Reason]
    if word not in reasons:
        raise SpecError(f"retry_on: {value!r} is not a reason. {suggest(word, reasons)}")
    return word


def _pairs(option: str) -> Callable[[object], dict[str, str]]:
    def parse(value: object) -> dict[str, str]:
        if not isinstance(value, Mapping):
            pairs = items(value)
            if not all(isinstance(item, str) and "=" in item for item in pairs):
                cure = "; for a file, use `env_file`" * (option == "env")
                raise ValueError(f"must map names to values, or be written NAME=VALUE{cure}")
            value = dict(item.split("=", 1) for item in pairs)
        for name, given in value.items():
            if "=" in parse_named(option, text, name):
                raise SpecError(f"{option}: the name {name!r} cannot hold '='.")
            plain = isinstance(given, (str, os.PathLike)) or hasattr(given, "__float__")
            if not plain or "\0" in str(given):
                raise SpecError(f"{option}: {name} must be a number, or text without NUL.")
        return {name: str(given) for name, given in value.items()}

    return parse


def _variables(value: object) -> dict[str, str]:
    limits.check_arguments(variables := _pairs("env")(value))
    return variables


def _name(value: object) -> str:
    if len(name := text(value)) > limits.NAME:
        raise ValueError(f"is longer than {limits.NAME} characters; shorten it")
    return name


def _listing(option: str) -> Callable[[object], dict[str, Any]]:
    """Pairs, of which a value may also be a list, as in a target's own settings."""

    def parse(value: object) -> dict[str, Any]:
        if not isinstance(value, Mapping):
            return _pairs(option)(value)
        lists = {n: each for n, each in value.items() if isinstance(each, (list, tuple))}
        return {
            **_pairs(option)({**value, **dict.fromkeys(lists, "")}),
            **{n: [_pairs(option)({n: item})[n] for item in each] for n, each in lists.items()},
        }

    return parse


def _settings(value: object) -> dict[str, Any]:
    """Unlike pairs, these may nest. A function among them is used at submit, and not stored."""
    return dict(value) if isinstance(value, Mapping) else _pairs("kubernetes")(value)


def _plug_in_settings(value: object) -> dict[str, str]:
    settings = _pairs("settings")(value)
    for name in settings:
        kind, _, setting = name.partition(".")
        if not (kind and setting):
            raise SpecError(f"settings: write {name!r} as KIND.SETTING, with its kind of target.")
    return settings


def _secrets(value: object) -> tuple[str, ...]:
    names = _words(value)
    if not all(re.fullmatch(VARIABLE, name) for name in names):
        # What was given may be the secret itself, so it is not repeated.
        raise SpecError(
            "secrets: give only the names of environment variables, such as HF_TOKEN. "
            "Their values are read from the environment at submit."
        )
    return tuple(dict.fromkeys(names))


def _pattern(value: object) -> str:
    pattern = text(value)
    if os.path.isabs(pattern) or ".." in pattern.split("/"):
        raise ValueError("must stay inside the job's working directory; write it like runs/*.pt")
    return pattern


def _preload(value: object) -> bool | tuple[str, ...]:
    names = tuple(_words(value))
    if len(names) == 1 and names[0].lower() in _TRUTHS:
        return parse_truth(names[0])
    if not all(part.isidentifier() for name in names for part in name.split(".")):
        raise ValueError("must be true, false or a list of module names")
    return names


def _image(value: object) -> str:
    image = text(value)
    if not names_dockerfile(image) and not re.fullmatch(r"\w[\w.:/@-]*|[~/].*\.sif", image):
        raise ValueError("is neither an image, such as python:3.12, nor the path of a Dockerfile")
    return image


def names_dockerfile(image: str) -> bool:
    """An image's name has no capitals before its tag."""
    name = os.path.basename(image)
    return name.startswith(("Dockerfile", "Containerfile")) or (
        ":" not in name and name.lower().endswith(".dockerfile")
    )


def _option(
    parse: Callable[[Any], Any], form: str, help: str, default: Any = None, *, nests: bool = False
) -> Any:
    """A field of `JobSpec`. One that `nests` may hold mappings within its own.

    `form` shows a value in help. It ends in `...` if several may be given; a switch has none.
    """
    metadata = {"parse": parse, "form": form, "help": help, "nests": nests}
    return field(default_factory=lambda: default, metadata=metadata)


@dataclass(frozen=True)
class JobSpec:
    """Checked options. Build one from what `parse_options` returns."""

    on: tuple[str, ...] = _option(
        _each(text), "TARGET...", "Where to run (default: FARSIDE_ON, else local).", ()
    )
    cpus: float | str | None = _option(
        lambda value: spell_range(*parse_range(value, parse_cpus)),
        "N",
        "CPUs: 2, 0.5, 500m, or request..limit.",
    )
    memory: int | str | None = _option(
        lambda value: spell_range(*parse_range(value, parse_size)),
        "SIZE",
        "Memory: 4G, 512MiB, or request..limit.",
    )
    gpus: tuple[str, ...] = _option(
        lambda value: tuple(map(str, parse_gpus(value))),
        "GPUS...",
        "GPUs: 2, A100, A100:2 or all. Several are alternatives.",
        (),
    )
    gpu_memory: int | None = _option(parse_size, "SIZE", "The least memory of each GPU.")
    gpu_share: bool = _option(parse_truth, "", "Take only --gpu-memory of each GPU.", False)
    tpus: str | None = _option(parse_tpus, "KIND:N", "TPUs: v5e:4, v4:2x2x1 or v2:8.")
    nodes: int | None = _option(
        _amount(1, limits.NODES), "N", "Run on this many machines, each with the resources above."
    )
    processes: int | str | None = _option(
        _amount(1, 128, "gpu"), "N|gpu", "Processes on each node; gpu is one for each GPU."
    )
    total_gpus: int | None = _option(
        _amount(1, 4000), "N", "Take exactly this many GPUs, from the fewest machines."
    )
    parameter_servers: int | str = _option(
        _amount(0, 128, "auto"), "N|auto", "Further processes, for TensorFlow.", 0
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
    priority: int = _option(_signed, "N", "Higher goes first among your own jobs.", 0)
    spot: bool = _option(parse_truth, "", "Rent a cheaper machine that may be taken back.", False)
    max_price: float | None = _option(_dollars, "USD", "The most that a machine may cost an hour.")
    budget: float | None = _option(_dollars, "USD", "The most that all attempts may cost together.")
    retries: int = _option(parse_count, "N", "How often to run again after a failure.", 0)
    retry_on: tuple[str, ...] = _option(
        lambda value: _each(_reason)(_words(value)),
        "REASON...",
        "The failures to retry (default: preempted, lost, out_of_memory).",
        (Reason.PREEMPTED.value, Reason.LOST.value, Reason.OUT_OF_MEMORY.value),
    )
    image: str | None = _option(_image, "IMAGE", "The container's image, or a Dockerfile.")
    packages: tuple[str, ...] | None = _option(
        _each(text), "PACKAGE...", "Install only this: a requirement, or a file of them."
    )
    env: Mapping[str, str] = _option(_variables, "NAME=VALUE...", "Set a variable.", {})
    env_file: tuple[str, ...] = _option(
        _each(text), "FILE...", "Pass on the variables of this dotenv file, as secrets.", ()
    )
    secrets: tuple[str, ...] = _option(
        _secrets, "NAME...", "Pass this variable on, and never store it with the job.", ()
    )
    connections: tuple[str, ...] = _option(
        lambda value: _each(text)(_words(value)),
        "NAME...",
        "Give the job this store of the target's, with its credentials.",
        (),
    )
    inputs: Mapping[str, str] = _option(
        parse_inputs, "[NAME=]SOURCE...", "Fetch a path, URL, git+URL, bucket or job:JOB.", {}
    )
    outputs: tuple[str, ...] = _option(
        _each(_pattern), "GLOB...", "Bring these files home when the job ends.", ()
    )
    mounts: Mapping[str, str] = _option(
        parse_mounts, "SOURCE[:TARGET][:ro]...", "Show the job this path of the target.", {}
    )
    ports: tuple[str, ...] = _option(
        lambda value: _each(parse_port)(_words(value)),
        "[HERE:]PORT...",
        "Reach this port of the job at localhost.",
        (),
    )
    workdir: str | None = _option(text, "DIR", "Run here (default: the current directory).")
    name: str | None = _option(_name, "NAME", "A name to find the job by.")
    labels: Mapping[str, str] = _option(_pairs("labels"), "KEY=VALUE...", "Label the job.", {})
    after: tuple[str, ...] = _option(
        _each(_job),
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
        lambda value: _each(parse_condition)(_words(value)),
        "ENDING...",
        "The states or reasons to send word of (default: every ending).",
        ENDINGS,
    )
    resume_from: str | None = _option(_job, "JOB", "Start with a copy of this job's files.")
    keep_warm: float | None = _option(
        lambda value: parse_duration(value, zero=True),
        "TIME",
        "Stay ready for the next job this long (default: 5m).",
    )
    preload: bool | tuple[str, ...] = _option(
        _preload, "MODULE...", "For a function: also import this ahead; false starts cold.", True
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
        _pairs("docker"), "SETTING=VALUE...", "A setting of the docker target, for this job.", {}
    )
    slurm: Mapping[str, str] = _option(
        _pairs("slurm"), "SETTING=VALUE...", "An option of sbatch, such as partition=gpu.", {}
    )
    ec2: Mapping[str, Any] = _option(
        _listing("ec2"), "SETTING=VALUE...", "A setting of the ec2 target, for this job.", {}
    )
    gce: Mapping[str, Any] = _option(
        _listing("gce"), "SETTING=VALUE...", "A setting of the gce target, for this job.", {}
    )
    kubernetes: Mapping[str, Any] = _option(
        _settings, "SETTING=VALUE...", "A setting of the k8s target, for this job.", {}, nests=True
    )
    settings: Mapping[str, str] = _option(
        _plug_in_settings, "KIND.SETTING=VALUE...", "A setting of a plug-in's, for this job.", {}
    )

    def settings_for(self, kind: str) -> Mapping[str, Any]:
        """This job's own settings for a kind of target."""
        if kind in OPTIONS and OPTIONS[kind]["form"] == "SETTING=VALUE...":
            own: Mapping[str, Any] = getattr(self, kind)
            return own
        prefix = f"{kind}."
        return {n.removeprefix(prefix): v for n, v in self.settings.items() if n.startswith(prefix)}

    @cached_property
    def resources(self) -> Resources:
        return Resources(self.cpus, self.memory, self.gpus or (1 if self.gpu_memory else None))

    @property
    def distributed(self) -> bool:
        return bool(self.nodes or self.processes or self.total_gpus or self.parameter_servers)

    @property
    def node_count(self) -> int:
        return self.nodes or 1

    @property
    def servers(self) -> int:
        if isinstance(self.parameter_servers, int):
            return self.parameter_servers
        return (self.node_count - 1) | 1  # The largest odd number that is no more.

    def workers(self, gpus: int) -> int:
        """Of a node that has so many GPUs."""
        if isinstance(self.processes, int):
            return self.processes
        return max(1, gpus) if self.processes or self.total_gpus else 1

    def describe(self) -> str:
        if self.node_count == 1:
            return str(self.resources)
        if self.total_gpus:
            each = Resources(self.cpus, self.memory)
            return f"{self.total_gpus} GPUs on {self.nodes} nodes, each with {each}"
        return f"{self.nodes} nodes, each with {self.resources}"

    @property
    def renumbers_ports(self) -> bool:
        return any(len(set(ports.split(":"))) > 1 for ports in self.ports)

    @property
    def named_preloads(self) -> tuple[str, ...]:
        return () if isinstance(self.preload, bool) else self.preload


OPTIONS = {option.name: option.metadata for option in fields(JobSpec)}


def unknown_option(name: str, *further: str) -> SpecError:
    cure = suggest(_SYNONYMS.get(name.lower(), name), [*OPTIONS, *further])
    return SpecError(f"There is no option {name[:80]!r}. {cure}")


def parse_options(given: Options) -> dict[str, Any]:
    """Check every option. A value of None stays, and means "back to the default"."""
    parsed = {}
    for name, value in given.items():
        if name not in OPTIONS:
            raise unknown_option(name)
        parsed[name] = None if value is None else parse_named(name, OPTIONS[name]["parse"], value)
    return parsed


def merge_options(*layers: Options) -> dict[str, Any]:
    """Later layers win. Mappings, such as `env`, are merged name by name."""
    merged: dict[str, Any] = {}
    for layer in layers:
        for name, value in layer.items():
            both = isinstance(value, dict) and isinstance(merged.get(name), dict)
            merged[name] = {**merged[name], **value} if both else value
    return merged


def spec_of(options: Options) -> JobSpec:
    """The spec for parsed options, fresh or read back from JSON."""
    given = {name: value for name, value in options.items() if value is not None}
    lists = {name: tuple(value) for name, value in given.items() if isinstance(value, list)}
    return from_fields(JobSpec, {**given, **lists})
