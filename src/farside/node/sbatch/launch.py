"""Runs a script with the variables that sbatch would give it, once for each task of its array.

In an allocation of Slurm's the script has the real `srun`. Elsewhere it has `stand_ins.py`.
"""

from __future__ import annotations

import json
import math
import os
import re
import shlex
import shutil
import socket
import sys
import tempfile
from collections.abc import Iterator, Mapping

from farside.model.sbatch_flags import array_indexes
from farside.node.runner.processes import SPARED_VARIABLE
from farside.node.sbatch.layout import ARRAY_TASK_FLAG, Layout, made_up_id
from farside.node.sbatch.processes import Children, exit_status
from farside.node.sbatch.steps import Steps
from farside.state.disk_full import retry_while_full

Variables = Mapping[str, str]

# What farside tells a node of its rank. It would be wrong for the tasks that srun starts.
_RANK_VARIABLE = (
    r"(LOCAL_|GROUP_|NODE_)?RANK|(LOCAL_)?WORLD_SIZE|TORCHELASTIC_RUN_ID|TF_CONFIG|PET_\w+"
    r"|JAX_(COORDINATOR_ADDRESS|LOCAL_DEVICE_IDS)"
)
# These describe the one task that farside asked Slurm for.
_OF_FARSIDES_REQUEST = r"SLURM_(NTASKS\w*|NPROCS|TRES_PER_TASK|STEP_\w+)"


def _node_count(job: Variables) -> int:
    return int(job.get("FARSIDE_NODES", 1))


def _has_real_srun(job: Variables) -> bool:
    """Whether the job is in an allocation of its own size, with Slurm's commands at hand."""
    has_its_nodes = job.get("SLURM_JOB_NUM_NODES") == str(_node_count(job))
    return has_its_nodes and "SLURM_JOB_ID" in job and bool(shutil.which("srun"))


def _hosts(job: Variables) -> list[str]:
    """The addresses of the job's nodes."""
    if _node_count(job) == 1:
        return [socket.gethostname()]
    workers = json.loads(job["TF_CONFIG"])["cluster"]["worker"]
    return [worker.rpartition(":")[0] for worker in workers]


def _made_up_allocation(job: Variables) -> dict[str, str]:
    """The variables that Slurm itself sets in an allocation."""
    job_id = job.get("SLURM_JOB_ID") or made_up_id(job["FARSIDE_JOB_ID"].encode())
    hosts = job.get("SLURM_JOB_NODELIST") or ",".join(_hosts(job))
    variables = {
        "SLURM_JOB_ID": job_id,
        "SLURM_JOBID": job_id,
        "SLURM_JOB_NODELIST": hosts,
        "SLURM_NODELIST": hosts,
        "SLURM_JOB_NUM_NODES": str(_node_count(job)),
        "SLURM_NNODES": str(_node_count(job)),
        "SLURM_NODEID": job.get("FARSIDE_NODE_RANK", "0"),
        "SLURM_PROCID": job.get("FARSIDE_RANK", "0"),
        "SLURM_LOCALID": job.get("FARSIDE_LOCAL_RANK", "0"),
        "SLURM_CPUS_ON_NODE": str(_cpus(job)),
        "SLURM_JOB_CPUS_PER_NODE": str(_cpus(job)),
        "SLURM_SUBMIT_HOST": socket.gethostname(),
        "SLURMD_NODENAME": socket.gethostname(),
    }
    if gpus := job.get("FARSIDE_GPUS"):
        variables["SLURM_GPUS_ON_NODE"] = str(len(gpus.split(",")))
    if memory := job.get("FARSIDE_MEMORY"):
        variables["SLURM_MEM_PER_NODE"] = str(int(memory) // 2**20)
    if restarts := int(job.get("FARSIDE_ATTEMPT", 1)) - 1:
        variables["SLURM_RESTART_COUNT"] = str(restarts)
    return variables


def _cpus(job: Variables) -> int:
    return math.ceil(float(job.get("FARSIDE_CPUS", 1)))


def _of_the_request(layout: Layout, job: Variables) -> dict[str, str]:
    """The variables in which sbatch repeats a script's directives. srun reads them as options."""
    nodes = _node_count(job)
    tasks_per_node = math.ceil((layout.tasks or 1) / layout.nodes)
    cpus_per_task = str(max(1, _cpus(job) // tasks_per_node))
    variables = {
        "SLURM_JOB_NAME": layout.name,
        "SLURM_SUBMIT_DIR": os.getcwd(),
        "SLURM_CPUS_PER_TASK": cpus_per_task,
        "SRUN_CPUS_PER_TASK": cpus_per_task,
    }
    if layout.tasks:
        tasks = layout.tasks if nodes == layout.nodes else nodes * tasks_per_node
        variables["SLURM_NTASKS"] = str(tasks)
        variables["SLURM_NPROCS"] = str(tasks)
        if tasks == nodes * tasks_per_node:
            variables["SLURM_NTASKS_PER_NODE"] = str(tasks_per_node)
    if layout.uses_srun:  # farside has sized the thread pools for one task with all the CPUs.
        for name, value in job.items():
            if name.endswith("_THREADS") and value == str(_cpus(job)):
                variables[name] = cpus_per_task
    if layout.gpus_per_task and job.get("FARSIDE_GPUS"):
        variables["SLURM_GPUS_PER_TASK"] = str(layout.gpus_per_task)
    if nodes > 1:  # farside's own step holds the other nodes.
        variables["SLURM_OVERLAP"] = "1"
    return variables


def _array_tasks(layout: Layout, variables: Variables) -> Iterator[dict[str, str]]:
    """The further variables of each run of the script."""
    if not layout.array:
        yield {}
        return
    indexes = array_indexes(layout.array)
    chosen = layout.array_task
    if not chosen and "SLURM_ARRAY_JOB_ID" not in variables:  # Then an index is not Slurm's own.
        chosen = variables.get("SLURM_ARRAY_TASK_ID", "")
    if not chosen and len(indexes) > 1:
        print(f"farside: the array's {len(indexes)} tasks run one after another", file=sys.stderr)
    for index in [chosen] if chosen else map(str, indexes):
        yield {
            "SLURM_ARRAY_JOB_ID": layout.array_id or variables["SLURM_JOB_ID"],
            "SLURM_ARRAY_TASK_ID": index,
            "SLURM_ARRAY_TASK_COUNT": str(len(indexes)),
            "SLURM_ARRAY_TASK_MIN": str(indexes[0]),
            "SLURM_ARRAY_TASK_MAX": str(indexes[-1]),
        }


def _write_stand_ins(folder: str, job: Variables) -> dict[str, str]:
    """Write the stand-ins in a folder, and return the variables by which a script finds them."""
    root = os.path.abspath(__file__).rsplit("/", 4)[0]
    program = (
        f"import sys; sys.path.insert(0, {root!r}); "
        "from farside.node.sbatch.stand_ins import main; sys.exit(main(*sys.argv[1:]))"
    )
    for name in ("srun", "scontrol"):
        # With -I, no environment that the script has activated gets in the way.
        command = shlex.join([sys.executable, "-I", "-S", "-c", program, name])
        with open(f"{folder}/{name}", "w") as file:
            file.write(f'#!/bin/sh\nexec {command} "$@"\n')
        os.chmod(f"{folder}/{name}", 0o700)

    # `#!/bin/bash -l` may set PATH anew. bash reads the file in BASH_ENV after that.
    quoted = shlex.quote(folder)
    with open(f"{folder}/bash-env", "w") as file:
        if earlier := job.get("BASH_ENV"):
            file.write(f". {shlex.quote(earlier)}\n")
        file.write(f"case $PATH in {quoted}:*) ;; *) PATH={quoted}:$PATH ;; esac\n")
    return {
        "PATH": folder + os.pathsep + job.get("PATH", os.defpath),
        "BASH_ENV": f"{folder}/bash-env",
    }


def _run(layout: Layout, command: list[str], variables: Variables, children: Children) -> int:
    """Run the script for each task, and return the worst status. A failure stops no other task."""
    if layout.in_python:
        command = [sys.executable, *command]
    if layout.folder:
        command = [os.path.abspath(word) if os.path.isfile(word) else word for word in command]
    worst = 0
    for number, task in enumerate(_array_tasks(layout, variables)):
        if number and children.is_stopping:
            return worst or 1
        process = children.start(command, {**variables, **task}, layout.folder)
        status = exit_status(process)
        if status and task and not layout.array_task:
            index = task["SLURM_ARRAY_TASK_ID"]
            print(f"farside: array task {index} exited with status {status}", file=sys.stderr)
        worst = max(worst, status)
    return worst


def _without(variables: Variables, pattern: str) -> dict[str, str]:
    return {name: value for name, value in variables.items() if not re.fullmatch(pattern, name)}


def main(layout: Layout, command: list[str]) -> int:
    if layout.array and command[-1].startswith(ARRAY_TASK_FLAG):
        *command, choice = command
        layout = layout._replace(array_task=choice.removeprefix(ARRAY_TASK_FLAG))
    job = dict(os.environ)
    has_real_srun = _has_real_srun(job)
    # Any other script is on several nodes by the user's wish, and runs on each as any command does.
    starts_its_own_tasks = layout.nodes > 1 or layout.uses_srun
    runs_once = starts_its_own_tasks and (has_real_srun or not layout.uses_srun)
    if runs_once and job.get("FARSIDE_NODE_RANK", "0") != "0":
        return 0

    if not job.get("FARSIDE_COORDINATOR"):  # It has no ranks.
        variables = _without(job, _OF_FARSIDES_REQUEST)
    elif starts_its_own_tasks:
        variables = _without(job, f"{_OF_FARSIDES_REQUEST}|{_RANK_VARIABLE}")
    else:
        variables = dict(job)
        layout = layout._replace(tasks=0)
    variables.update(_of_the_request(layout, job))
    if has_real_srun:
        steps = Steps()
        variables[SPARED_VARIABLE] = "srun"
        status = _run(layout, command, variables, Children(on_sigterm=steps.terminate))
        steps.wait()
        return status

    variables.update(_made_up_allocation(job))
    if runs_once and _node_count(job) > 1:
        variables["FARSIDE_SBATCH_ALONE"] = "1"
    with tempfile.TemporaryDirectory(prefix="farside-sbatch-") as folder:
        variables.update(retry_while_full(lambda: _write_stand_ins(folder, job)))
        return _run(layout, command, variables, Children())


if __name__ == "__main__":
    sys.exit(main(Layout.of_word(sys.argv[1]), sys.argv[2:]))
