"""Grid Engine as a target of farside's, with qsub, qstat, qdel, qhost and qconf.

farside sends this module to the cluster, so it imports only the standard library and
`farside.plugins.batch`, and runs on Python 3.9.
"""

from __future__ import annotations

import math
import os
import pwd
import re
import signal
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple
from xml.etree import ElementTree

from farside.plugins.batch import (
    Batch,
    BatchRequest,
    BatchScheduler,
    JobSpec,
    ListedJob,
    Machine,
    Phase,
    QueueFull,
    SpecError,
    Status,
    TargetError,
    Unreachable,
    Unsatisfiable,
    default_cpus,
    default_memory,
    endings,
)

GPU_RESOURCE = "gpu"  # The site's consumable that counts GPUs.
DEFAULT_SETTINGS = {"parallel_environment": "smp", "memory_resource": "mem_free"}
LARGEST_ARRAY = 1000  # Within the site's max_aj_tasks.
LOWEST_PRIORITY = -1023
TIME_MARGIN = 60  # Seconds, to start and to collect outputs.
USABLE_MEMORY = 0.9  # The share of a host's memory that can ever be free.
MIB = 2**20

TIME_LIMIT_VARIABLE = "SGE_FARSIDE_H_RT"  # Grid Engine does not tell a job its own limit.
CLUSTER_VARIABLES = r"SGE_(ROOT|CELL|ARCH|CLUSTER_NAME|QMASTER_PORT|EXECD_PORT)"
# Those of an enclosing job, and bash's exported functions, which `qsub -V` garbles.
UNWANTED_VARIABLES = r"SGE_\w+|JOB_ID|CUDA_VISIBLE_DEVICES|BASH_FUNC_.*"
AT_JOB_LIMIT = r"only \d+ jobs are allowed per \w+"


class QueueInstance(NamedTuple):
    """A queue's part on one host."""

    queue: str
    host: str
    is_up: bool
    slots: int
    free_slots: int
    memory: int  # The host's, in bytes. It is 0 while the host is down.
    free_memory: int
    free_gpus: int | None  # None if the host has no GPUs.


class GridEngine(BatchScheduler):
    """Submits every batch as an array job, even a batch of one, so that all ids look alike."""

    title = "Grid Engine"
    SETTINGS = ("queue", "project", "parallel_environment", "memory_resource")
    variables = r"SGE_\w+|JOB_ID"
    unreachable = r"commlib error|unable to (contact|send message to) qmaster|failed receiving gdi"
    # With `qsub -notify`, SIGUSR2 comes ahead of a kill, and SIGUSR1 ahead of a suspension.
    stop_signals = (signal.SIGUSR2, signal.SIGTERM)
    ignored_signals = (signal.SIGUSR1,)

    # Deciding what to ask for.

    @classmethod
    def parse_settings(cls, given: Mapping[str, object]) -> dict[str, str]:
        """Accept only plain names, since each goes into a directive."""
        settings = super().parse_settings(given)
        for name, value in settings.items():
            if not re.fullmatch(r"\w[\w.-]*", value, re.ASCII):
                raise SpecError(f"{name}: {value!r} is not a name of letters, digits, _, . and -.")
        return settings

    def request(self, spec: JobSpec, settings: Mapping[str, str], grace: float) -> BatchRequest:
        """Write a job's directives, once Grid Engine has said that it could run them."""
        settings = {**DEFAULT_SETTINGS, **settings}
        queue = settings.get("queue")
        asked = spec.resources
        gpus = gpu_count(spec)
        cpus = math.ceil(asked.cpu_limit or asked.cpus or default_cpus(gpus))
        consumables = self.consumables()
        if gpus and consumables.get(GPU_RESOURCE) != "JOB":
            raise Unsatisfiable(f"`gpus` needs a resource {GPU_RESOURCE!r} consumed by each job.")

        options = job_options(spec, settings, cpus, gpus, grace)
        self.verify(spec, options)
        if cpus > 1:
            self.check_one_host(settings["parallel_environment"])

        most_memory = self.most_memory(queue, cpus)
        usual_memory = min(default_memory(cpus), most_memory // 2)
        memory = asked.memory_limit or asked.memory or usual_memory
        if memory > most_memory:
            raise Unsatisfiable(
                f"The job asks for {spec.describe()}, but no host that is up has more than "
                f"{most_memory // MIB}MiB of `memory` to give."
            )
        resource = settings["memory_resource"]
        if resource not in consumables:
            raise Unsatisfiable(f"memory_resource: the cluster has no resource {resource!r}.")
        shares = cpus if consumables[resource] == "YES" else 1  # YES is consumed by each slot.
        options.append(memory_option(resource, memory, shares))

        # With `env` as its shell the script keeps its own `#!` line. farside does the retries.
        options.append(["-S", "/usr/bin/env", "-j", "y", "-r", "n", "-notify"])
        return BatchRequest(
            place=f"queue {queue}" if queue else "any queue",
            cpus=cpus,
            memory=memory,
            most_memory=most_memory,
            directives=[f"#$ {' '.join(option)}" for option in options],
            largest_array=LARGEST_ARRAY,
            details={"memory_resource": resource, "shares": str(shares)},
        )

    def verify(self, spec: JobSpec, options: Sequence[Sequence[str]]) -> None:
        """Refuse a job that would not run even on an empty cluster. This submits nothing."""
        words = [word for option in options for word in option]
        try:
            self.run(["qsub", "-w", "v", *words, "-b", "y", "true"])
        except Unreachable:
            raise
        except TargetError as refusal:
            if re.search(AT_JOB_LIMIT, str(refusal)):  # It can wait for room.
                return
            raise Unsatisfiable(
                f"Grid Engine could never run {spec.describe()} with `{' '.join(words)}`. {refusal}"
            ) from None

    def check_one_host(self, parallel_environment: str) -> None:
        """Refuse a parallel environment that may spread a job's slots over several hosts."""
        configuration = self.configuration("-sp", parallel_environment)
        if configuration["allocation_rule"] != "$pe_slots":
            raise Unsatisfiable(
                f"parallel_environment: {parallel_environment} may spread `cpus` over several "
                "hosts; name one whose allocation_rule is $pe_slots."
            )

    def most_memory(self, queue: str | None, cpus: int) -> int:
        """Return the most that a job could have, among the hosts that have its CPUs."""
        sizes = [
            instance.memory
            for instance in self.queue_instances()
            if instance.slots >= cpus and queue in (None, instance.queue)
        ]
        if not any(sizes):
            raise TargetError("Every host that could run the job is down; see `qhost`.")
        return int(max(sizes) * USABLE_MEMORY)

    # Submitting and following.

    def outside_allocation(self) -> dict[str, str]:
        """Return the variables that `qsub -V` may pass on."""
        return {
            name: value
            for name, value in self.environment.items()
            if re.fullmatch(CLUSTER_VARIABLES, name) or not re.fullmatch(UNWANTED_VARIABLES, name)
        }

    def submit(self, batch: Batch) -> Sequence[str]:
        """Submit an array job, and return ids of the form JOB.TASK."""
        try:
            output = self.run(qsub_command(batch), patience=120)
        except TargetError as refusal:
            if limit := re.search(AT_JOB_LIMIT, str(refusal)):
                raise QueueFull(limit[0]) from None
            raise
        submitted = re.search(r"(?m)^(\d+)\.1-\d+:1$", output)  # A site may print notices too.
        if not submitted:
            return []
        return [f"{submitted[1]}.{task}" for task in range(1, batch.size + 1)]

    @classmethod
    def log_name(cls, element: int) -> str:
        """Name a log after its task. Tasks count from 1."""
        return f"{element + 1}.log"

    def list_jobs(self) -> list[ListedJob]:
        """List the user's tasks that wait or run. qstat forgets those that have ended."""
        return self.qstat(patience=120)

    def qstat(self, patience: float) -> list[ListedJob]:
        """Ask for the user's jobs, with a row for each task."""
        user = pwd.getpwuid(os.getuid()).pw_name
        listing = self.run_xml(["qstat", "-xml", "-g", "d", "-s", "prs", "-u", user], patience)
        jobs = []
        for row in listing.iter("job_list"):
            number = row.findtext("JB_job_number", "")
            task = row.findtext("tasks", "")
            state = row.findtext("state", "")
            if not task.isdecimal():  # It is no array, and so not farside's.
                continue
            job = ListedJob(
                id=f"{number}.{task}",
                name=row.findtext("JB_name", ""),
                element=int(task) - 1,
                phase=phase_of(state),
                state=state,
            )
            jobs.append(job)
        return jobs

    def why_waiting(self, job: ListedJob, needs: str) -> str:
        """Say what a task waits for, going by the letters of its state."""
        number = job.id.partition(".")[0]
        if "E" in job.state:
            cause = f"someone to mend the error in `qstat -j {number}`, and clear it with qmod"
        elif "h" in job.state:
            cause = f"someone to release it with `qrls {number}`"
        else:
            cause = f"{needs} to come free"
        return f"Waiting for {cause} (Grid Engine job {job.id}: {job.state})."

    def cancel(self, ids: Sequence[str]) -> None:
        """Delete tasks. qdel fails if one has already gone, but still deletes the others."""
        try:
            self.run(["qdel", *ids])
        except TargetError as problem:
            if "does not exist" not in str(problem):
                raise

    def ending(self, state: str, memory: int) -> Status | None:
        """Translate a word of `state_at_stop`."""
        if state == "deleted":
            return endings.cancelled("Cancelled in Grid Engine, with qdel.")
        if state == "h_rt":
            return endings.out_of_time("Stopped at Grid Engine's time limit; try another queue.")
        return None

    # Reading about the cluster.

    def machines(self) -> list[Machine]:
        """Return a row for each queue, with its hosts together."""
        by_queue: dict[str, list[QueueInstance]] = {}
        for instance in self.queue_instances():
            by_queue.setdefault(instance.queue, []).append(instance)
        rows = []
        for queue, instances in sorted(by_queue.items()):
            up = [instance for instance in instances if instance.is_up]
            row = Machine(
                name=queue,
                cpus=sum(instance.slots for instance in instances),
                free_cpus=sum(instance.free_slots for instance in up),
                memory=sum(instance.memory for instance in instances),
                free_memory=sum(instance.free_memory for instance in up),
                gpus=[gpu for instance in instances for gpu in self.gpus_of(instance)],
            )
            rows.append(row)
        return rows

    def gpus_of(self, instance: QueueInstance) -> list[tuple[str, str | None]]:
        """Return the model and the user of each GPU of a host. Grid Engine knows neither."""
        if instance.free_gpus is None:
            return []
        capacities = self.configuration("-se", instance.host)["complex_values"]
        capacity = re.search(rf"\b{GPU_RESOURCE}=(\d+)", capacities)
        total = int(capacity[1]) if capacity else instance.free_gpus
        free = instance.free_gpus if instance.is_up else 0
        return [("GPU", None if number < free else "in use") for number in range(total)]

    def queue_instances(self) -> list[QueueInstance]:
        """List every queue on every host."""
        listing = self.run_xml(["qhost", "-xml", "-q", "-F"])
        return [
            parse_queue_instance(host, queue)
            for host in listing.iter("host")
            for queue in host.iter("queue")
        ]

    def consumables(self) -> dict[str, str]:
        """Return how each resource is consumed: by each slot (YES), by each JOB, or not (NO)."""
        lines = self.run(["qconf", "-sc"]).splitlines()
        rows = [line.split() for line in lines if line and not line.startswith("#")]
        return {row[0]: row[5] for row in rows}

    def configuration(self, option: str, name: str) -> dict[str, str]:
        """Return the fields that qconf shows of a queue, a host or a parallel environment."""
        text = self.run(["qconf", option, name]).replace("\\\n", "")
        return dict(re.findall(r"(?m)^(\w+) +(.*?) *$", text))

    def run_xml(self, words: Sequence[str], patience: float = 20) -> ElementTree.Element:
        """Run a command that prints XML."""
        output = self.run(words, patience=patience)
        try:
            return ElementTree.fromstring(output)
        except ElementTree.ParseError as problem:
            raise TargetError(f"`{words[0]}` printed broken XML: {problem}.") from None

    # In an allocation.

    def own_id(self) -> str | None:
        """Return this task's id. Other programs set JOB_ID too, so that alone is not enough."""
        if "SGE_TASK_ID" not in self.environment:
            return None
        return f"{self.environment.get('JOB_ID')}.{self.environment['SGE_TASK_ID']}"

    def own_element(self) -> int:
        """Return this task's number, counted from 0."""
        return int(self.environment["SGE_TASK_ID"]) - 1

    def gpu_ids(self) -> list[str]:
        """Return the GPUs that the site's prolog has chosen. To guess could take another job's."""
        ids = super().gpu_ids()
        if not ids:
            raise TargetError(
                "`gpus` cannot be honoured: Grid Engine only counts them, and this queue has no "
                "prolog that sets CUDA_VISIBLE_DEVICES."
            )
        return ids

    def time_left(self) -> float:
        """Return the seconds until this task's h_rt, or else its queue's."""
        limit = self.environment.get(TIME_LIMIT_VARIABLE)
        if not limit:
            instance = f"{self.environment['QUEUE']}@{self.environment['HOSTNAME']}"
            limit = self.configuration("-sq", instance)["h_rt"]
        began = os.path.getmtime(f"{self.environment['SGE_JOB_SPOOL_DIR']}/config")
        return max(0, began + parse_time(limit) - time.time())

    def state_at_stop(self) -> str:
        """Find out why this task is about to be killed. Grid Engine writes nothing in its log."""
        for job in self.qstat(patience=3):
            if job.id == self.own_id() and "d" in job.state:
                return "deleted"
        return "" if self.time_left() else "h_rt"


def gpu_count(spec: JobSpec) -> int:
    """Return the first of a job's alternatives that is a plain count."""
    if not spec.resources.gpus:
        return 0
    for request in spec.resources.gpus:
        if request.count and not request.model:
            return request.count
    raise Unsatisfiable(
        f"The job asks for {spec.describe()}, but on Grid Engine `gpus` must be a number. "
        "Choose the model with `queue`."
    )


def job_options(
    spec: JobSpec, settings: Mapping[str, str], cpus: int, gpus: int, grace: float
) -> list[list[str]]:
    """Return the options of qsub that Grid Engine can verify, which are all but the memory."""
    options = []
    if "queue" in settings:
        options.append(["-q", settings["queue"]])
    if "project" in settings:
        options.append(["-P", settings["project"]])
    if cpus > 1:
        options.append(["-pe", settings["parallel_environment"], str(cpus)])
    if gpus:
        options.append(["-l", f"{GPU_RESOURCE}={gpus}"])
    if spec.timeout:
        seconds = math.ceil(spec.timeout + grace + TIME_MARGIN + (spec.keep_warm or 0))
        options.append(["-l", f"h_rt={seconds}"])
        options.append(["-v", f"{TIME_LIMIT_VARIABLE}={seconds}"])
    if not LOWEST_PRIORITY <= spec.priority <= 0:
        raise Unsatisfiable(f"`priority` must be from {LOWEST_PRIORITY} to 0 on Grid Engine.")
    if spec.priority:
        options.append(["-p", str(spec.priority)])
    return options


def memory_option(resource: str, memory: int, shares: int) -> list[str]:
    """Return the option that asks for one of so many equal shares of `memory`."""
    return ["-l", f"{resource}={math.ceil(memory / shares / MIB)}M"]


def qsub_command(batch: Batch) -> list[str]:
    """Return the command that submits a batch. Its options win over the script's."""
    if "$" in batch.folder:
        raise TargetError("qsub would expand the $ in farside's folder; set the target's `home`.")
    name = f"_{batch.name}" if batch.name[0].isdigit() else batch.name  # qsub refuses a digit.
    words = ["qsub", "-terse", "-V", "-N", name, "-t", f"1-{batch.size}"]
    words += ["-wd", batch.folder, "-o", "$TASK_ID.log"]
    if batch.parallel:
        words += ["-tc", str(batch.parallel)]
    if batch.memory:
        shares = int(batch.details["shares"])
        words += memory_option(batch.details["memory_resource"], batch.memory, shares)
    return [*words, *batch.command]


def phase_of(state: str) -> Phase:
    """Translate a state, which is a set of letters such as `qw`, `hqw`, `r` or `dr`."""
    letters = set(state)
    if "d" in letters:
        return Phase.ALLOCATED  # It is being deleted.
    if "q" in letters:
        return Phase.WAITING
    if letters & {"s", "S", "T"}:
        return Phase.PAUSED
    if "r" in letters:
        return Phase.RUNNING
    if "t" in letters:
        return Phase.ALLOCATED  # It is on its way to a host.
    return Phase.UNKNOWN


def parse_queue_instance(host: ElementTree.Element, queue: ElementTree.Element) -> QueueInstance:
    """Read a queue and its host from the XML of qhost."""
    of_host = {value.get("name"): value.text or "" for value in host}
    of_queue = {value.get("name"): value.text or "" for value in queue}
    slots = int(of_queue["slots"])
    free_slots = slots - int(of_queue["slots_used"])
    if "slots" in of_host:  # The host has a limit for all its queues together.
        free_slots = min(free_slots, int(float(of_host["slots"])))
    memory = parse_memory(of_host["mem_total"])
    return QueueInstance(
        queue=queue.attrib["name"],
        host=host.attrib["name"],
        is_up=not of_queue["state_string"],
        slots=slots,
        free_slots=free_slots,
        memory=memory,
        free_memory=memory - parse_memory(of_host["mem_used"]),
        free_gpus=int(float(of_host[GPU_RESOURCE])) if GPU_RESOURCE in of_host else None,
    )


def parse_memory(text: str) -> int:
    """Return the bytes in a figure such as `23.5G`, or 0 for the `-` of a host that is down."""
    figure = re.fullmatch(r"([\d.]+)([KMGT]?)", text)
    if not figure:
        return 0
    unit = {"": 1, "K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}[figure[2]]
    return int(float(figure[1]) * unit)


def parse_time(text: str) -> float:
    """Return the seconds in `INFINITY`, `600` or `0:10:0`."""
    if text.upper() == "INFINITY":
        return math.inf
    seconds = 0
    for part in text.split(":"):
        seconds = seconds * 60 + int(part or 0)
    return seconds
