"""What a cluster has, and the choice of a partition for a job."""

from __future__ import annotations

import contextlib
import grp
import itertools
import math
import os
import re
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from farside.model.errors import TargetError, Unreachable, Unsatisfiable, suggest
from farside.model.resources import GpuRequest
from farside.model.spec import JobSpec
from farside.model.units import GIB, MIB, count_of, format_duration, format_size
from farside.state.files import read_bytes, write_whole

UNTRACKED = 2**50  # The memory of a node whose site does not schedule by it.
_SLICE = r"\dg\.\d+gb"
_UNREACHABLE = (
    r"(?i)unable to contact|timed out|connection (refused|reset|failure)|connect failure|"
    r"zero bytes|unexpected (message|missing socket)|standby mode|rate limit exceeded"
)


def ask(
    words: Sequence[str],
    environment: Mapping[str, str],
    patience: float = 20,
    failure: str = "(?!)",
) -> str:
    """What a Slurm command prints. `Unreachable` leaves open whether it took effect.

    `failure` matches what it says on stderr where it fails with the status 0.
    """
    try:
        reply = subprocess.run(
            words,
            stdin=subprocess.DEVNULL,
            env=environment,
            capture_output=True,
            errors="replace",
            timeout=patience,
        )
    except FileNotFoundError:
        raise TargetError(
            f"There is no `{words[0]}` on the PATH; use slurm://LOGIN-NODE, or add it with the "
            "target's `setup`."
        ) from None
    except subprocess.TimeoutExpired:
        raise Unreachable(f"Slurm did not answer `{words[0]}` in {patience:g} seconds.") from None
    if reply.returncode or re.search(failure, reply.stderr):
        lines = re.sub(r"(?m)^\w+: (error: |fatal: )?", "", reply.stderr).strip().splitlines()
        kind = Unreachable if re.search(_UNREACHABLE, reply.stderr) else TargetError
        raise kind(f"`{words[0]}` failed: {'; '.join(lines[-3:]).rstrip('.')}.")
    return reply.stdout


def squeue(words: Sequence[str], environment: Mapping[str, str], patience: float = 20) -> str:
    """Its variables would filter the jobs. If the directory of users is down, it lists none."""
    plain = {name: value for name, value in environment.items() if not name.startswith("SQUEUE_")}
    return ask(["squeue", "--noheader", *words], plain, patience, failure="Invalid user")


def check_cluster(folder: str, environment: Mapping[str, str]) -> dict[str, str]:
    """Its configuration. Clusters that share a home would each take the other's jobs for lost."""
    said = ask(["scontrol", "show", "config"], environment)
    config = dict(re.findall(r"(?m)^(\w+) *= *(.*)$", said))
    name = config.get("ClusterName", "")
    if not (known := read_bytes(f"{folder}/name").decode()):
        write_whole(f"{folder}/name", [name.encode()])
    elif known != name:
        raise TargetError(
            f"{folder} belongs to the cluster {known}, and this is {name}; give each cluster's "
            "target a `home` of its own."
        )
    return config


def largest_array(config: Mapping[str, str]) -> int:
    limits = re.findall(r"max_array_tasks=(\d+)", config.get("SchedulerParameters", ""))
    return max(1, min(map(int, [config.get("MaxArraySize", "1001"), *limits])))


def seconds_of(time: str) -> float:
    """From `[D-][HH:]MM:SS`, as Slurm prints it. Any word means no limit."""
    if not (found := re.fullmatch(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)", time.strip())):
        return math.inf
    return sum(int(n or 0) * unit for n, unit in zip(found.groups(), (86400, 3600, 60, 1)))


class Node(NamedTuple):
    cpus: int
    memory: int
    gpus: dict[str, int]  # By type, which is empty if the site gives none.
    features: list[str]
    used: tuple[int, int, int]  # CPUs, memory and GPUs.
    down: bool


class Partition(NamedTuple):
    name: str
    default: bool
    time: float
    nodes: list[Node]
    rules: dict[str, str]  # Its state, its limits of nodes, and whom it allows or denies.

    @property
    def least_nodes(self) -> int:
        return int(self.rules.get("MinNodes", 0))

    @property
    def most_nodes(self) -> float:
        most = self.rules.get("MaxNodes", "")
        return int(most) if most.isdecimal() else math.inf

    def is_open_to(self, options: Mapping[str, str]) -> bool:
        """As far as can be told. One that is for some accounts is passed over if none is named."""
        for option, kind in (("account", "Accounts"), ("qos", "Qos")):
            allowed, denied = (
                self.rules.get(f"{r}{kind}", "ALL").split(",") for r in ("Allow", "Deny")
            )
            named = options.get(option)
            if named in denied or (
                "ALL" not in allowed and named not in allowed and (named or not self.default)
            ):
                return False
        groups = self.rules.get("AllowGroups", "ALL").split(",")
        barred = self.rules.get("RootOnly") == "YES" or not {"ALL", *_own_groups()} & {*groups}
        if barred and os.getuid():
            return False
        return self.rules["State"] == "UP" and not all(node.down for node in self.nodes)


def _own_groups() -> Iterator[str]:
    for number in {os.getgid(), *os.getgroups()}:
        with contextlib.suppress(KeyError):
            yield grp.getgrgid(number).gr_name


def _fields(line: str) -> dict[str, str]:
    return dict(reversed(re.findall(r"(?:^| )(\w+)=(\S*)", line)))


def _node(fields: Mapping[str, str], partition: Mapping[str, str]) -> Node:
    cpus, gpus = int(fields.get("CPUEfctv") or fields["CPUTot"]), dict[str, int]()
    if partition.get("MaxCPUsPerNode", "").isdecimal():
        cpus = min(cpus, int(partition["MaxCPUsPerNode"]))
    for kind, count in re.findall(r"\bgpu(?::([^:,(]+))?:(\d+)", fields.get("Gres", "")):
        gpus[kind] = gpus.get(kind, 0) + int(count)
    memory = int(fields["RealMemory"]) - int(fields.get("MemSpecLimit", 0))
    memory = memory if memory > 1 else UNTRACKED // MIB
    for name, times in (("MaxMemPerNode", 1), ("MaxMemPerCPU", cpus)):
        if partition.get(name, "").isdecimal():
            memory = min(memory, int(partition[name]) * times)
    used_gpus = sum(map(int, re.findall(r"gres/gpu=(\d+)", fields.get("AllocTRES", ""))))
    used = int(fields["CPUAlloc"]), int(fields.get("AllocMem", 0)) * MIB, used_gpus
    features = fields.get("AvailableFeatures", "").split(",")
    # One that is POWERED_DOWN starts when a job needs it.
    down = re.search(r"\b(DOWN|DRAIN|FAIL|MAINT)", fields.get("State", "")) is not None
    return Node(cpus, memory * MIB, gpus, features, used, down)


def partitions(environment: Mapping[str, str]) -> list[Partition]:
    """Those that take jobs, the default first."""
    listed, nodes = (
        list(map(_fields, ask(["scontrol", "--all", "-o", "show", what], environment).splitlines()))
        for what in ("partitions", "nodes")
    )
    found = [
        Partition(
            each["PartitionName"],
            each.get("Default") == "YES",
            seconds_of(each.get("MaxTime", "")),
            [
                _node(n, each)
                for n in nodes
                if each["PartitionName"] in n.get("Partitions", "").split(",")
            ],
            {
                name: value
                for name, value in each.items()
                if name.startswith(("Allow", "Deny", "State", "MaxNodes", "MinNodes", "RootOnly"))
            },
        )
        for each in listed
        if each.get("State") in ("UP", "DOWN")
    ]
    return sorted(found, key=lambda partition: not partition.default)


class Fit(NamedTuple):
    partition: Partition
    cpus: int
    memory: int
    most_memory: int
    gres: str | None = None
    feature: str | None = None  # That names the GPU's model, where its type does not.
    whole: bool = False


def _cards(request: GpuRequest, node: Node) -> tuple[str, str | None, int] | None:
    """The type, the feature and the number of the node's GPUs that would do."""
    # A slice of a card, such as a100_1g.5gb, is given only to those who name it.
    cards = {
        k: n
        for k, n in node.gpus.items()
        if bool(re.search(_SLICE, k)) == bool(re.search(_SLICE, request.model))
    }
    if not request.model or request.model.lower() == "nvidia":
        kind = max(cards, key=cards.__getitem__, default="") if cards != node.gpus else ""
        return kind, None, cards.get(kind, 0) if kind else sum(cards.values())
    for kind in (kind for kind in cards if request.matches("", kind)):
        return kind, None, cards[kind]
    feature = next((each for each in node.features if request.matches("", each)), None)
    return ("", feature, sum(cards.values())) if feature else None


def _fit(spec: JobSpec, request: GpuRequest | None, partition: Partition, node: Node) -> Fit | None:
    kind, feature, has = (request and _cards(request, node)) or ("", None, 0)
    count, asked = (request.count or has) if request else 0, spec.resources
    whole = request == GpuRequest(None)
    usual = node.cpus if whole else min(node.cpus, 4 * count or 1)
    cpus = math.ceil(asked.cpu_limit or asked.cpus or usual)
    usual = node.memory if whole and node.memory < UNTRACKED else min(node.memory, 4 * GIB * cpus)
    memory = asked.memory_limit or asked.memory or usual
    if cpus > node.cpus or memory > node.memory or (request and not 0 < count <= has):
        return None
    gres = ":".join(filter(None, ["gpu", kind, str(count)])) if count else None
    return Fit(partition, cpus, memory, node.memory, gres, feature, whole)


def choose(spec: JobSpec, site: Sequence[Partition], options: Mapping[str, str]) -> Fit:
    """The first partition, of those named if any are, with a node that could hold the job."""
    known, named = {partition.name: partition for partition in site}, options.get("partition")
    for name in (name for name in (named.split(",") if named else ()) if name not in known):
        raise Unsatisfiable(f"The cluster has no partition {name!r}. {suggest(name, known)}")
    candidates = [known[name] for name in named.split(",")] if named else site
    # What is down or closed now is the last resort.
    for anywhere, request in itertools.product((False, True), spec.resources.gpus or [None]):
        for partition in candidates:
            if partition.time >= (spec.timeout or 0) and (
                anywhere or partition.is_open_to(options)
            ):
                nodes = [node for node in partition.nodes if anywhere or not node.down]
                fits = [fit for node in nodes if (fit := _fit(spec, request, partition, node))]
                if partition.least_nodes <= spec.node_count <= min(len(fits), partition.most_nodes):
                    # The least of the defaults, so that the job can have any of those nodes.
                    fits.sort(key=lambda fit: fit[1:3], reverse=fits[0].whole)
                    return fits[(spec.node_count - 1) * fits[0].whole]
    time = f" for {format_duration(spec.timeout)}" if spec.timeout else ""
    asked = str(spec.resources).replace(" (not confined)", "").replace(", no memory limit", "")
    asked += f" on each of {spec.node_count} nodes" * (spec.node_count > 1)
    raise Unsatisfiable(
        f"The job asks for {asked}{time}, which no partition can hold. "
        + " ".join(_largest(each, spec.node_count > 1) for each in candidates if each.nodes)
        + " Ask for less, or name another partition."
    )


def _largest(partition: Partition, counted: bool) -> str:
    nodes = partition.nodes
    kinds = {kind: max(n.gpus.get(kind, 0) for n in nodes) for node in nodes for kind in node.gpus}
    gpus = " or ".join(GpuRequest(count, kind).describe() for kind, count in kinds.items())
    least = partition.least_nodes
    time = f", for up to {format_duration(partition.time)}" if partition.time < math.inf else ""
    return (
        f"A node of {partition.name} has at most {count_of(max(n.cpus for n in nodes), 'CPU')}, "
        f"{format_size(max(n.memory for n in nodes))} of memory and {gpus or 'no GPU'}{time}."
        + f" A job can have {min(len(nodes), partition.most_nodes):g} of them." * counted
        + f" A job must have at least {least} of them." * (least > 1)
    )
