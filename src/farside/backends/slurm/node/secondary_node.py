"""The nodes of an allocation other than its first, which starts them with `srun`.

Each has a small state folder of its own within the attempt's, so that every file has one writer.
"""

from __future__ import annotations

import contextlib
import os
import select
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping

from farside.backends.slurm.node.assignment import latest_assignment, refresh
from farside.backends.slurm.node.site import ask
from farside.backends.sync.node.restore import resume_at
from farside.model.errors import TargetError
from farside.model.stored import from_fields
from farside.node.agent.forkserver_pool import ForkserverPool
from farside.node.agent.launcher import Launcher
from farside.node.agent.queue_entry import QueueEntry
from farside.node.agent.queued_job import QueuedJob
from farside.node.gpus import Gpu
from farside.node.machine import usable_cores
from farside.node.runner.launch import python_command
from farside.node.runner.processes import send
from farside.state.files import discard, link_or_copy, remove_tree, write_json
from farside.state.home import Home, runtime_folder
from farside.state.job_folder import ARGUMENTS, FUNCTION, in_attempt
from farside.state.staging_spec import Staged


def _gpus() -> list[Gpu]:
    amd = os.path.exists("/dev/kfd") and "ROCR_VISIBLE_DEVICES" in os.environ
    ids = os.environ.get("ROCR_VISIBLE_DEVICES" if amd else "CUDA_VISIBLE_DEVICES", "")
    return [Gpu(id, "amd" if amd else "nvidia", "") for id in ids.split(",") if id]


def share_of(job: QueuedJob, log: str) -> Mapping[str, object]:
    """All of this node's part of the allocation."""
    assert job.request is not None
    return {
        "cores": job.pool.cores,
        "gpus": _gpus() if job.record.spec.resources.gpus else [],
        "enclosure": [*job.request["enclosure"], log, os.path.getsize(log)],
    }


def tell_runner(job: QueuedJob) -> None:
    """Of a SIGTERM, which Slurm may give to a step's first process alone."""
    progress = job.folder.progress()
    if (started := progress.started) and not progress.ended:
        send([started["runner"]], signal.SIGTERM)


def address_of(node: str, environment: Mapping[str, str]) -> list[str]:
    """Slurm's, if it says. A node's name need not be a host's."""
    said = ask(["scontrol", "show", "node", node], environment).split()
    return [word.removeprefix("NodeAddr=") for word in said if word.startswith("NodeAddr=")]


@contextlib.contextmanager
def other_nodes(home: Home, job: QueuedJob) -> Iterator[subprocess.Popen[bytes] | None]:
    if not (count := job.record.spec.node_count - 1):
        yield None
        return
    here, hosts = os.environ["SLURMD_NODENAME"], [os.uname().nodename]
    with contextlib.suppress(TargetError):
        hosts = [*address_of(here, os.environ), *hosts]
    options = [f"--nodes={count}", f"--ntasks={count}", f"--exclude={here}", "--export=ALL"]
    options += [f"--cpus-per-task={os.environ.get('SLURM_CPUS_PER_TASK', 1)}", "--mpi=none"]
    options += ["--kill-on-bad-exit=1", "--wait=0", "--input=none", "--quiet"]
    python = [sys.executable, "-I", "-S"]
    program = python_command(python, __name__, home.path, job.record.id, *hosts)
    step = subprocess.Popen(["srun", *options, *program], start_new_session=True)
    try:
        yield step
    finally:
        with contextlib.suppress(subprocess.TimeoutExpired):
            step.wait(10)
        step.terminate()


def _own_home(home: Home, job: QueuedJob, queue_entry: QueueEntry, node: int) -> Home:
    id, progress = job.record.id, job.progress
    own = Home(job.folder / in_attempt(progress.attempt, f"node-{node}"))
    remove_tree(own.path)  # The job may have been requeued before it began.
    resume_at(own, job.record, progress.attempt, progress.overrides)
    for each, folder in ((own, own.host), (home, f"{home.path}/caches")):
        each.make(folder)
    links = {f"{own.path}/{name}": f"{home.path}/{name}" for name in ("blobs", "caches")}
    links[own.queue] = tempfile.mkdtemp(
        dir=runtime_folder()
    )  # The queue entry has the job's secrets.
    for path, source in links.items():
        os.symlink(source, path)
    for name in (FUNCTION, ARGUMENTS) if job.record.call else ():
        link_or_copy(job.folder / name, own.job(id) / name)
    write_json(own.queue_entry(id), queue_entry.to_json())
    return own


def main() -> None:
    path, id, *hosts = sys.argv[1:]
    home, node, stopping = Home(path), int(os.environ["SLURM_PROCID"]) + 1, False
    refresh(folder := home.job(id))
    queue_entry, first = QueueEntry.read(home.queue_entry(id)), folder.progress()
    rendezvous, assignment = (
        queue_entry.submit_context.rendezvous,
        latest_assignment(folder, first.attempt),
    )
    assert rendezvous and assignment
    around = queue_entry.submit_context._replace(
        rendezvous=rendezvous._replace(node=node, hosts=hosts)
    )
    job = QueuedJob.of(folder, queue_entry := queue_entry._replace(submit_context=around))
    job.progress, job.staged = first, from_fields(Staged, assignment.staged)
    job.pool = job.pool._replace(cores=tuple(usable_cores()))
    own = _own_home(home, job, queue_entry, node)
    job.folder, launcher = own.job(id), Launcher(own, ForkserverPool(own, None))

    def stop(*_: object) -> None:
        nonlocal stopping
        stopping = True
        tell_runner(job)

    signal.signal(signal.SIGTERM, stop)
    try:
        while not (stopping or job.folder.claimed(first.attempt) or folder.claimed(first.attempt)):
            if hopeless := launcher.hopeless(job):
                sys.exit(f"Node {node}: {hopeless.message}")
            with launcher.start(job, share_of(job, assignment.log(home))) as runner:
                while not select.select([runner], [], [], 1)[0]:
                    if job.folder.claimed(first.attempt):
                        discard(own.queue_entry(id))
            launcher.finish(job)
    finally:
        remove_tree(os.path.realpath(own.queue))
