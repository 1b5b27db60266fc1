"""Slurm's commands, behind `BatchScheduler`."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Mapping, Sequence
from functools import lru_cache

from farside.backends.api import Machine
from farside.backends.batch.node.scheduler import (
    Batch,
    BatchRequest,
    BatchScheduler,
    ListedJob,
    QueueFull,
)
from farside.backends.slurm.node import partitions, states
from farside.backends.slurm.node.choice import choose
from farside.backends.slurm.node.sbatch import directives, sbatch_command, sbatch_options
from farside.model.errors import TargetError, Unreachable, Unsatisfiable
from farside.model.spec import JobSpec
from farside.model.status import Status
from farside.state.staging_spec import Engine

_OF_AN_ALLOCATION = ("SLURM_", "SRUN_", "SBATCH_", "SQUEUE_", "SCANCEL_", "SCONTROL_", "PMI")
_OF_THE_CLUSTER = ("SLURM_CONF", "SLURM_JWT")
_DEFAULTS_FROM_VARIABLES = ("account", "partition", "qos", "reservation", "constraint", "wckey")
_AT_A_LIMIT = r"\w*(Max|Grp)Submit\w*|temporarily un\w+|queue full"
_SBATCH_PATIENCE = 180.0  # While the controller's queue is full, sbatch tries for 120 seconds.


class Slurm(BatchScheduler):
    title = "Slurm"
    path_setting = "partition"
    variables = r"SLURM_(CONF\w*|JWT|JOB_ID)|SBATCH_\w+"
    unreachable = (
        r"(?i)unable to contact|timed out|connection (refused|reset|failure)|connect failure|"
        r"zero bytes|unexpected (message|missing socket)|standby mode|rate limit exceeded"
    )
    lists_ended_for = 120.0
    runs_on_several_nodes = True

    def squeue(self, *words: str, patience: float = 20) -> str:
        """Run squeue without its variables, which would filter the jobs.

        If the directory of users is down it lists none, and that is no answer.
        """
        plain = {n: value for n, value in self.environment.items() if not n.startswith("SQUEUE_")}
        command = ["squeue", "--noheader", *words]
        return Slurm(plain).run(command, patience=patience, failure="Invalid user")

    def _show(self, what: str) -> str:
        """What `scontrol show` says, as of this minute."""
        variables = frozenset(self.outside_allocation().items())
        return _show_once(what, variables, time.monotonic() // 60)

    def _config(self) -> dict[str, str]:
        return dict(re.findall(r"(?m)^(\w+) *= *(.*)$", self._show("config")))

    def partitions(self) -> list[partitions.Partition]:
        return partitions.parse(self._show("partitions"), self._show("nodes"))

    # On the login node.

    @classmethod
    def parse_settings(cls, given: Mapping[str, object]) -> dict[str, str]:
        return sbatch_options(given)

    def outside_allocation(self) -> dict[str, str]:
        """Slurm would take an enclosing allocation's variables for options."""
        return {
            name: value
            for name, value in self.environment.items()
            if name.startswith(_OF_THE_CLUSTER) or not name.startswith(_OF_AN_ALLOCATION)
        }

    def cluster_name(self) -> str:
        return self._config().get("ClusterName", "")

    def _default_options(self, spec: JobSpec) -> dict[str, str]:
        """Those that the login's SBATCH_ variables give."""
        variables = {name: f"SBATCH_{name.upper()}" for name in _DEFAULTS_FROM_VARIABLES}
        if not spec.timeout:
            variables["time"] = "SBATCH_TIMELIMIT"
        values = {name: self.environment.get(variable) for name, variable in variables.items()}
        return {name: value for name, value in values.items() if value}

    def request(self, spec: JobSpec, settings: Mapping[str, str], grace: float) -> BatchRequest:
        if spec.priority > 0:
            raise Unsatisfiable("`priority` can only be lowered on Slurm; lower the other jobs'.")
        options = {**self._default_options(spec), **settings}
        choice = choose(spec, self.partitions(), options)
        return BatchRequest(
            place=f"partition {choice.partition.name}",
            cpus=choice.cpus,
            memory=choice.memory,
            most_memory=choice.most_memory,
            directives=directives(spec, choice, options, grace),
            largest_array=self._largest_array(),
        )

    def _largest_array(self) -> int:
        config = self._config()
        limits = re.findall(r"max_array_tasks=(\d+)", config.get("SchedulerParameters", ""))
        limits.append(config.get("MaxArraySize", "1001"))
        return max(1, min(map(int, limits)))

    def submit(self, batch: Batch) -> Sequence[str]:
        try:
            output = self.run(sbatch_command(batch), patience=_SBATCH_PATIENCE)
        except Unreachable:
            raise
        except TargetError as refusal:
            if limit := re.search(_AT_A_LIMIT, str(refusal)):
                raise QueueFull(limit[0]) from None
            raise
        # A site may print notices too, and a federation adds the cluster's name.
        ids: list[str] = re.findall(r"(?m)^(\d+)(?:;.*)?$", output)
        if not ids or batch.size == 1:
            return ids[-1:]
        return [f"{ids[-1]}_{element}" for element in range(batch.size)]

    def list_jobs(self) -> list[ListedJob]:
        query = ["--all", "--array", "--states=all", "--format=%i|%K|%T|%r|%j"]
        jobs = []
        for line in self.squeue(f"--user={os.getuid()}", *query, patience=300).splitlines():
            if line.count("|") < 4:
                continue
            id, index, state, reason, name = line.split("|", 4)
            element = int(index) if index.isdecimal() else 0
            jobs.append(ListedJob(id, name, element, states.phase_of(state), state, reason))
        return jobs

    def cancel(self, ids: Sequence[str]) -> None:
        self.run(["scancel", "--quiet", *ids])

    def machines(self) -> list[Machine]:
        now = partitions.parse(_scontrol_show(self, "partitions"), _scontrol_show(self, "nodes"))
        return [partition.as_machine() for partition in now]

    def why_waiting(self, job: ListedJob, needs: str) -> str:
        return states.why_waiting(job.id, job.state, job.reason, needs)

    def ending(self, state: str, memory: int) -> Status | None:
        return states.ending(state, memory)

    def state_in_log(self, log: str) -> str:
        return states.state_in_log(log)

    def container_engine(self, spec: JobSpec) -> Engine:
        if "--container-image" not in self.run(["srun", "--help"]):
            raise Unsatisfiable(
                "`image` needs Apptainer or Pyxis, and the cluster has neither on its PATH; load "
                "one in the target's `setup`, or drop it."
            )
        if spec.packages:
            raise Unsatisfiable("`packages` cannot be added under Pyxis; use `farside build`.")
        return Engine("srun", str(spec.image), kind="image.pyxis")

    def exec_prefix(self, facts: Mapping[str, str], *, terminal: bool) -> list[str]:
        words = ["srun", f"--jobid={facts['slurm']}", f"--nodelist={facts['node']}", "--nodes=1"]
        words += ["--overlap", "--ntasks=1", "--quiet"]
        return [*words, "--pty"] if terminal else words

    def addresses(self, facts: Mapping[str, str]) -> list[str]:
        """A node's name need not be a host's."""
        output = self.run(["scontrol", "show", "node", facts["node"]])
        return re.findall(r"(?<!\S)NodeAddr=(\S*)", output)

    # In an allocation.

    def own_id(self) -> str | None:
        """In an array's last element, SLURM_JOB_ID would name all the others too."""
        if "SLURM_ARRAY_JOB_ID" in self.environment:
            return "{SLURM_ARRAY_JOB_ID}_{SLURM_ARRAY_TASK_ID}".format_map(self.environment)
        return self.environment.get("SLURM_JOB_ID")

    def own_element(self) -> int:
        return int(self.environment.get("SLURM_ARRAY_TASK_ID", 0))

    def allocation_facts(self) -> dict[str, str]:
        get = self.environment.get
        return {"slurm": get("SLURM_JOB_ID", ""), "node": get("SLURMD_NODENAME", "")}

    def job_variables(self) -> dict[str, str]:
        # Under any other name, Lightning takes Slurm's one task for all the ranks that there are to
        # be, and names its folders after Slurm's job.
        return {"SLURM_JOB_NAME": "interactive"}

    def time_left(self) -> float:
        output = self.squeue("--format=%L", f"--jobs={self.own_id()}")
        return partitions.seconds_of(output.strip().partition("\n")[0])

    def requeue(self) -> None:
        self.run(["scontrol", "requeue", str(self.own_id())])

    def other_nodes_prefix(self, count: int) -> list[str]:
        return [
            "srun",
            f"--nodes={count}",
            f"--ntasks={count}",
            f"--exclude={self.environment['SLURMD_NODENAME']}",
            "--export=ALL",
            f"--cpus-per-task={self.environment.get('SLURM_CPUS_PER_TASK', 1)}",
            "--mpi=none",
            "--kill-on-bad-exit=1",
            "--wait=0",
            "--input=none",
            "--quiet",
        ]

    def own_node(self) -> int:
        return int(self.environment["SLURM_PROCID"]) + 1


def _scontrol_show(slurm: Slurm, what: str) -> str:
    if what == "config":
        return slurm.run(["scontrol", "show", "config"])
    return slurm.run(["scontrol", "--all", "-o", "show", what])


@lru_cache(maxsize=12)
def _show_once(what: str, variables: frozenset[tuple[str, str]], minute: float) -> str:
    return _scontrol_show(Slurm(dict(variables)), what)
