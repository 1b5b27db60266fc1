"""Which processes a distributed job has, and what each is told. Pure."""

from __future__ import annotations

import itertools
import json
import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from farside.model.spec import JobSpec

_LONGEST_VARIABLE = 100_000  # Linux starts no program with a much longer one.
_VISIBILITY = ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")


class Node(NamedTuple):
    address: str
    gpus: int
    ports: Sequence[int]  # One for the whole job, if this is node 0; then one for each process.

    def at(self, number: int) -> str:
        host = f"[{self.address}]" if ":" in self.address else self.address
        return f"{host}:{self.ports[number]}"


class Seat(NamedTuple):
    rank: int  # Parameter servers come after the workers.
    title: str  # Empty for a job's only process.
    serves: bool
    variables: Mapping[str, str]


def servers_on(spec: JobSpec, node: int) -> range:
    return range(node, spec.servers, spec.node_count)


def ports_needed(spec: JobSpec, node: int, gpus: int) -> int:
    return 1 + spec.workers(gpus) + len(servers_on(spec, node))


def is_torchrun(command: Sequence[str]) -> bool:
    """It starts the node's processes itself."""
    shell = re.fullmatch(r"\S*\b(ba)?sh -l?c", " ".join(command[:2]))
    words = re.findall(r"[^\s;&|()]+", "".join(command[2:3])) if shell else command
    return any(os.path.basename(word) in ("torchrun", "torch.distributed.run") for word in words)


def _showing(gpus: Sequence[str], around: Mapping[str, str]) -> dict[str, str]:
    """`around` has the job's variables, which show all of the machine's share."""
    shown = {name: ",".join(gpus) for name in _VISIBILITY if around.get(name)}
    if around.get("ROCR_VISIBLE_DEVICES"):
        shown["HIP_VISIBLE_DEVICES"] = ",".join(map(str, range(len(gpus)))) or "-1"
    return {**shown, "FARSIDE_GPUS": ",".join(gpus)}


class Seating:
    def __init__(self, spec: JobSpec, nodes: Sequence[Node], command: Sequence[str]) -> None:
        self._spec, self._nodes, self._torchrun = spec, nodes, is_torchrun(command)
        self._counts = [1 if self._torchrun else spec.workers(node.gpus) for node in nodes]
        self.workers = sum(self._counts)
        workers = (node.at(1 + n) for node, count in zip(nodes, self._counts) for n in range(count))
        homes = zip(range(spec.servers), itertools.cycle(nodes))
        servers = [node.at(-1 - n // len(nodes)) for n, node in homes]
        self._cluster = {"worker": list(workers), **({"ps": servers} if servers else {})}

    def _seat(self, node: int, role: str, index: int, variables: Mapping[str, str]) -> Seat:
        master, rank = self._nodes[0], index + self.workers * (role == "ps")
        config = json.dumps({"cluster": self._cluster, "task": {"type": role, "index": index}})
        ours = {
            "FARSIDE_RANK": str(rank),
            "FARSIDE_WORLD_SIZE": str(self.workers),
            "FARSIDE_NODE_RANK": str(node),
            "FARSIDE_NODES": str(len(self._nodes)),
            "FARSIDE_ROLE": role,
            "FARSIDE_COORDINATOR": master.at(0),
            **({"TF_CONFIG": config} if len(config) < _LONGEST_VARIABLE else {}),
            **variables,
        }
        title = f"Rank {rank}" + f" (parameter server {index})" * (role == "ps")
        title = f"The torchrun of node {node}" if self._torchrun and role != "ps" else title
        alone = self.workers + self._spec.servers == 1
        unless_set = {name: value for name, value in ours.items() if name not in self._spec.env}
        return Seat(rank, "" if alone else title, role == "ps", unless_set)

    def _worker(self, node: int, local: int, job: str, around: Mapping[str, str]) -> dict[str, str]:
        master, count, gpus = self._nodes[0], self._counts[node], self._nodes[node].gpus
        rank = sum(self._counts[:node]) + local
        # A torchrun that is alone on its node has a process for each GPU, unless told otherwise.
        asked = (
            self._spec.workers(gpus) if self._spec.processes and self._torchrun else max(1, gpus)
        )
        cards = range(gpus)[local * gpus // count : (local + 1) * gpus // count]
        variables = {
            "RANK": rank,
            "WORLD_SIZE": self.workers,
            "LOCAL_RANK": local,
            "FARSIDE_LOCAL_RANK": local,
            "LOCAL_WORLD_SIZE": count,
            "GROUP_RANK": node,
            "NODE_RANK": node,
            "MASTER_ADDR": master.address,
            "MASTER_PORT": master.ports[0],
            "TORCHELASTIC_RUN_ID": job,  # By which libraries know not to start processes.
            "PET_NNODES": self.workers,
            "PET_NODE_RANK": rank,
            "PET_NPROC_PER_NODE": asked if count == 1 else 1,
            "PET_MASTER_ADDR": master.address,
            "PET_MASTER_PORT": master.ports[0],
            "JAX_COORDINATOR_ADDRESS": master.at(0),
            **({"JAX_LOCAL_DEVICE_IDS": ",".join(map(str, cards))} if cards else {}),
        }
        if self._torchrun:
            threads = max(1, math.ceil(float(around["FARSIDE_CPUS"])) // asked)
            variables |= {"OMP_NUM_THREADS": threads, "MKL_NUM_THREADS": threads}
        if "SLURM_JOB_NODELIST" in around:  # Some libraries believe these first.
            ours = {"PROCID": rank, "LOCALID": local, "NODEID": node, "NTASKS_PER_NODE": count}
            ours |= dict.fromkeys(("NTASKS", "NPROCS"), self.workers)
            ours |= dict.fromkeys(("NNODES", "STEP_NUM_NODES"), len(self._nodes))
            variables |= {f"SLURM_{name}": value for name, value in ours.items()}
            variables["SLURM_STEP_NODELIST"] = around["SLURM_JOB_NODELIST"]
        return {name: str(value) for name, value in variables.items()}

    def seats(
        self, node: int, job: str, gpus: Sequence[str], around: Mapping[str, str]
    ) -> Iterator[Seat]:
        """Of one node, whose workers all see all of its GPUs."""
        for local in range(self._counts[node]):
            variables = {**self._worker(node, local, job, around), **_showing(gpus, around)}
            yield self._seat(node, "worker", int(variables["RANK"]), variables)
        for index in servers_on(self._spec, node):
            yield self._seat(node, "ps", index, _showing((), around))
