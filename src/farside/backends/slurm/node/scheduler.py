"""Slurm's commands, behind `BatchScheduler`."""

from __future__ import annotations

import math
import os
import re
import shutil
import time
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import lru_cache
from typing import NamedTuple

from farside.backends.api import Machine
from farside.backends.batch.node.scheduler import (
    Batch,
    BatchRequest,
    BatchScheduler,
    ListedJob,
    QueueFull,
)
from farside.backends.slurm.node import partitions, refusals, sbatch, states
from farside.backends.slurm.node.options import GpuFlag, Options, names_one_cluster, parse_settings
from farside.backends.slurm.node.placement import DryRun, Placer, notes_on
from farside.model.errors import SpecError, TargetError, Unreachable, Unsatisfiable
from farside.model.spec import JobSpec
from farside.model.status import Status
from farside.state.staging_spec import Engine

_OF_AN_ALLOCATION = ("SLURM_", "SRUN_", "SBATCH_", "SQUEUE_", "SCANCEL_", "SCONTROL_", "PMI")
_OF_THE_CLUSTER = ("SLURM_CONF", "SLURM_JWT", "SLURM_CLUSTERS")
_DEFAULTS_FROM_VARIABLES = ("account", "partition", "qos", "reservation", "constraint", "wckey")
_TRIAL_KEPT = 600  # Seconds for which the answer of `sbatch --test-only` serves equal jobs.
_SBATCH_PATIENCE = 180.0  # While the controller's queue is full, sbatch tries for 120 seconds.


class _Row(NamedTuple):
    """A line of squeue's."""

    id: str
    index_in_array: str
    state: str
    reason: str
    partition: str
    submitted: str
    ended: str
    name: str


class Slurm(BatchScheduler):
    title = "Slurm"
    path_setting = "partition"
    variables = r"SLURM_(CONF\w*|JWT|CLUSTERS|JOB_ID)|SBATCH_\w+"
    unreachable = f"(?i){refusals.NO_ANSWER}"
    lists_ended_for = 120.0
    runs_on_several_nodes = True
    nodes_not_ready = refusals.NO_STEP_FOR_NOW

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
        return partitions.parse(self._show("partitions"), self._show("nodes"), self._config())

    # On the login node.

    @classmethod
    def parse_settings(cls, given: Mapping[str, object]) -> dict[str, str]:
        return parse_settings(given)

    @classmethod
    def target_variables(cls, settings: Mapping[str, str]) -> dict[str, str]:
        """All of Slurm's commands read this one."""
        if "clusters" not in settings:
            return {}
        cluster = settings["clusters"]
        return {"SLURM_CLUSTERS": "" if cluster.lower() == "false" else cluster}

    def outside_allocation(self) -> dict[str, str]:
        """Slurm would take an enclosing allocation's variables for options."""
        variables = {
            name: value
            for name, value in self.environment.items()
            if name.startswith(_OF_THE_CLUSTER) or not name.startswith(_OF_AN_ALLOCATION)
        }
        # Users name several for squeue's sake, but scontrol takes only one.
        if not names_one_cluster(variables.get("SLURM_CLUSTERS", "")):
            variables.pop("SLURM_CLUSTERS", None)
        return variables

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
        options = Options.of({**self._default_options(spec), **settings})
        self._check_options(spec, options)
        listed = self.partitions()
        placement = Placer(spec, listed, options, grace, self._try_out).place()
        choice = placement.choice
        return BatchRequest(
            place=f"partition {choice.partition.name}",
            cpus=choice.cpus,
            memory=choice.memory,
            most_memory=choice.most_memory,
            directives=sbatch.directives(placement.flags),
            largest_array=1 if "array" in options.left_out else self._largest_array(),
            details=sbatch.details_for(options),
            notes=notes_on(placement),
            architecture=choice.architecture,
            finds_own_gpus=options.gpu_flag is GpuFlag.NONE,
            has_gpus=any(node.gpus for partition in listed for node in partition.nodes),
        )

    def _check_options(self, spec: JobSpec, options: Options) -> None:
        targets_cluster = self.environment.get("SLURM_CLUSTERS")
        if options.given.get("clusters", targets_cluster) != targets_cluster:
            raise SpecError("slurm: set `clusters` in a target, with a `home` of its own.")
        if spec.node_count > 1 and "nodes" in options.left_out:
            raise SpecError("slurm: a job on several nodes needs --nodes; drop nodes=false.")

    def _try_out(self, flags: sbatch.Flags) -> DryRun:
        variables = frozenset(self.outside_allocation().items())
        command = tuple(sbatch.trial_command(flags))
        try:
            return _try_out_once(command, variables, time.monotonic() // _TRIAL_KEPT)
        except Unreachable:  # A busy controller can take long to foresee a start.
            return DryRun()

    def _largest_array(self) -> int:
        config = self._config()
        limits = re.findall(r"max_array_tasks=(\d+)", config.get("SchedulerParameters", ""))
        limits.append(config.get("MaxArraySize", "1001"))
        return max(1, min(map(int, limits)))

    def submit(self, batch: Batch) -> Sequence[str]:
        try:
            output = self.run(sbatch.sbatch_command(batch), patience=_SBATCH_PATIENCE)
        except Unreachable:
            raise
        except TargetError as refusal:
            raise self._explained(str(refusal), batch) from None
        # A site may print notices too, and a federation adds the cluster's name.
        ids: list[str] = re.findall(r"(?m)^(?:Submitted batch job )?(\d+)(?:;.*| on .*)?$", output)
        if not ids or batch.size == 1:
            return ids[-1:]
        return [f"{ids[-1]}_{element}" for element in range(batch.size)]

    def _explained(self, refusal: str, batch: Batch) -> TargetError:
        """The error for a refusal of sbatch's. It is `QueueFull` if waiting may cure that."""
        limit = refusals.limit_in(refusal)
        if not limit:
            return TargetError(refusals.with_cure(refusal))
        if refusals.is_shared(limit):
            return QueueFull(f"{limit}, which your whole group shares")
        if refusals.is_users_own(limit) and self._admits_no_job(limit, batch):
            return TargetError(refusals.with_cure_for_limit(refusal, limit))
        return QueueFull(limit)

    def _admits_no_job(self, limit: str, batch: Batch) -> bool:
        """Whether a limit refuses even one job, though none of the user's jobs count towards it."""
        try:
            if self._may_be_filled(limit):
                return False
        except TargetError:
            return False
        try:  # The batch may have been too large, or the last job may just have ended.
            self.run(sbatch.sbatch_command(batch._replace(size=1), test_only=True))
        except TargetError as refusal:
            return limit in str(refusal)
        return False

    def _may_be_filled(self, limit: str) -> bool:
        """Whether the user has jobs that may count towards one of their own limits."""
        jobs = self.squeue(f"--user={os.getuid()}", "--all", "--format=%u|")
        user = re.search(r"(?m)^(.+)\|$", jobs)
        if not user or limit != refusals.ASSOCIATION_LIMIT:
            return user is not None
        # They may all be those of another account.
        associations = self.run(
            ["scontrol", "show", "assoc_mgr", f"users={user[1]}", "flags=assoc"]
        )
        return not refusals.has_only_closed_limits(associations)

    def list_jobs(self) -> list[ListedJob]:
        query = ["--all", "--array", "--states=all", "--format=%i|%K|%T|%r|%P|%V|%e|%j"]
        output = self.squeue(f"--user={os.getuid()}", *query, patience=300)
        rows = [_Row(*line.split("|", 7)) for line in output.splitlines() if line.count("|") >= 7]
        idle_for = min(map(_seconds_since_it_ran, rows), default=math.inf)
        jobs = []
        for row in rows:
            cure = ""
            if row.state == "PENDING" and "," not in row.partition:  # Else the reason is one's.
                # A job that had held resources since the submit would still be listed.
                is_alone = _age(row.submitted) < min(idle_for, self.lists_ended_for)
                cure = states.cure_for(row.reason, is_alone=is_alone)
            element = int(row.index_in_array) if row.index_in_array.isdecimal() else 0
            phase = states.phase_of(row.state)
            jobs.append(ListedJob(row.id, row.name, element, phase, row.state, row.reason, cure))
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
        enroot = shutil.which("enroot", path=self.environment.get("PATH"))
        return Engine(enroot or "srun", str(spec.image), kind="image.pyxis")

    def exec_prefix(self, facts: Mapping[str, str], *, terminal: bool) -> list[str]:
        words = ["srun", f"--jobid={facts['slurm']}", f"--nodelist={facts['node']}", "--nodes=1"]
        words += ["--overlap", "--ntasks=1", "--quiet"]
        if "cluster" in facts:
            words.append(f"--clusters={facts['cluster']}")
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
        facts = {"slurm": get("SLURM_JOB_ID", ""), "node": get("SLURMD_NODENAME", "")}
        if cluster := get("SLURM_CLUSTERS"):
            facts["cluster"] = cluster
        return facts

    def job_variables(self) -> dict[str, str]:
        # Under any other name, Lightning takes Slurm's one task for all the ranks that there are to
        # be, and names its folders after Slurm's job.
        return {"SLURM_JOB_NAME": "interactive"}

    def time_left(self) -> float:
        output = self.squeue("--format=%L", f"--jobs={self.own_id()}")
        times = re.sub(r"(?m)^CLUSTER: .*", "", output)
        return partitions.seconds_of(times.strip().partition("\n")[0])

    def requeue(self) -> None:
        self.run(["scontrol", "requeue", str(self.own_id())])

    def other_nodes_prefix(self, count: int) -> list[str]:
        return [
            "srun",
            f"--nodes={count}",
            f"--ntasks={count}",
            f"--exclude={self.environment['SLURMD_NODENAME']}",
            "--export=ALL",
            sbatch.cpus_of_step(self.environment),
            "--mpi=none",
            "--kill-on-bad-exit=1",
            "--wait=0",
            "--input=none",
            "--quiet",
        ]

    def own_node(self) -> int:
        return int(self.environment["SLURM_PROCID"]) + 1


def _seconds_since_it_ran(row: _Row) -> float:
    """For how long a job has held no resources."""
    if row.state == "PENDING":
        return math.inf
    age = _age(row.ended)
    return age if states.phase_of(row.state).is_over and age < math.inf else 0


def _age(timestamp: str) -> float:
    """The seconds since a time that Slurm has printed. Infinite if it cannot be read."""
    try:
        return time.time() - datetime.fromisoformat(timestamp).timestamp()
    except ValueError:
        return math.inf


@lru_cache(maxsize=256)
def _try_out_once(
    command: tuple[str, ...], variables: frozenset[tuple[str, str]], period: float
) -> DryRun:
    try:
        output = Slurm(dict(variables)).run(command, with_stderr=True)
    except Unreachable:
        raise
    except TargetError as refusal:
        return DryRun(refusal=str(refusal))
    found = re.search(r"to start at .* in partition (\S+)", output)
    return DryRun(partitions=found[1].split(",") if found else ())


def _scontrol_show(slurm: Slurm, what: str) -> str:
    if what == "config":
        return slurm.run(["scontrol", "show", "config"])
    return slurm.run(["scontrol", "--all", "-o", "show", what])


@lru_cache(maxsize=12)
def _show_once(what: str, variables: frozenset[tuple[str, str]], minute: float) -> str:
    return _scontrol_show(Slurm(dict(variables)), what)
