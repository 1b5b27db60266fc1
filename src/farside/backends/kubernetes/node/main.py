"""A pod's first process: it runs one attempt of its job, and while it is kept warm any others."""

from __future__ import annotations

import glob
import json
import os
import signal
import sys
import time

from farside.backends.kubernetes.node import contract
from farside.backends.kubernetes.node.attempt import PodAttempt, PodState
from farside.backends.kubernetes.node.contract import HOME, IDLE, SECRET_FILES, PodInstructions
from farside.backends.kubernetes.node.rescue import open_lifeline
from farside.backends.kubernetes.node.rpc_handler import instructions_file
from farside.backends.kubernetes.node.setup import FETCHED_INPUTS, PodSetup
from farside.backends.sync.node.artifacts import unzip
from farside.model.backoff import pause_after
from farside.model.errors import Error
from farside.model.progress import Reporter
from farside.model.stored import from_fields
from farside.state import segments
from farside.state.files import append, discard, read_bytes, read_json, write_json
from farside.state.home import Home

_KEPT_FOLDERS = 8  # Of the jobs that a warm pod has run, for a client that has fallen behind.


def _read_from_secrets(kind: str) -> bytes:
    """Join the parts of one kind of file that came in farside's Secrets."""
    parts = sorted(glob.glob(f"{SECRET_FILES}/{kind}-*"))
    return b"".join(read_bytes(part) for part in parts)


def own_instructions() -> PodInstructions:
    """The instructions for the job that this pod was made for."""
    return from_fields(PodInstructions, json.loads(_read_from_secrets(contract.INSTRUCTIONS)))


def main() -> None:
    """Run the container that the first argument names."""
    home = Home(HOME)
    instructions = own_instructions()
    os.environ.update(contract.USER_VARIABLES)
    if sys.argv[1] == contract.FETCH_CONTAINER:
        _fetch_inputs(home, instructions)
    else:
        with open_lifeline():
            exit_status = _run_jobs(home, instructions)
        os._exit(exit_status)  # Set-up may still be going on in its thread.


def _fetch_inputs(home: Home, instructions: PodInstructions) -> None:
    """The init container's work. Even a failure is left for the job's own container to report."""
    signal.signal(signal.SIGTERM, lambda *_: os._exit(contract.EXIT_STOPPED))
    setup = PodSetup(home, instructions, Reporter(note=print, progress=print))
    try:
        write_json(FETCHED_INPUTS, {"paths": setup.fetch_inputs()})
    except Error as problem:
        message = str(problem)
        if any(source.startswith(("s3:", "gs:")) for source in setup.record.spec.inputs.values()):
            message += (
                " A pod has a bucket's credentials and endpoint from `connections` or `secrets`."
            )
        write_json(FETCHED_INPUTS, {"error": message})


def _run_jobs(home: Home, instructions: PodInstructions) -> int:
    """Run the pod's own attempt, and then any guests. Returns the exit status for the first."""
    pod = PodState(home)
    for kind in (contract.CODE, contract.CALL):
        if zipped := _read_from_secrets(kind):
            unzip(zipped, HOME)
    segments.link_all(home, instructions.record["id"])  # Those that came with the code.
    first_attempt, overrides = json.loads(os.environ.pop(contract.FIRST_ATTEMPT_VARIABLE))
    failures = int(os.environ.pop(contract.FAILURES_VARIABLE, "") or 0)
    latest = PodAttempt(
        pod,
        instructions,
        attempt=first_attempt + failures,
        overrides=overrides,
        first_attempt_of_job=first_attempt,
    )
    exit_status = latest.run()

    folders = [latest.folder]
    while _wait_for_guest(pod, latest):
        latest = PodAttempt(pod, _take_guest_instructions(home), attempt=1, overrides={})
        folders.append(latest.folder)
        latest.run()
        if len(folders) > _KEPT_FOLDERS:
            segments.remove_passing_job(home, folders.pop(0))
    latest.write_termination_message()
    return exit_status


def _wait_for_guest(pod: PodState, latest: PodAttempt) -> bool:
    """Stay idle for as long as the pod is kept warm. True once a client has given it a job."""
    began = time.monotonic()
    if began > pod.warm_until:
        return False
    append(IDLE, b"")
    while os.path.exists(IDLE):
        is_time_to_leave = pod.is_stopping or time.monotonic() > pod.warm_until
        if is_time_to_leave and _stop_being_idle():
            return False
        latest.repeat_summary()
        pod.tidy()
        idle_for = time.monotonic() - began
        time.sleep(pause_after(idle_for, shortest=0.005, longest=0.05, share=0.0002))
    return True


def _stop_being_idle() -> bool:
    """Take no more jobs. False if a client has just given the pod one."""
    try:
        os.unlink(IDLE)
    except FileNotFoundError:
        return False
    return True


def _take_guest_instructions(home: Home) -> PodInstructions:
    """Read and delete the instructions of the job that has just taken the pod."""
    # Earlier guests have left their marks too, but no instructions.
    guests = [mark.rpartition("-")[2] for mark in glob.glob(f"{IDLE}-*")]
    paths = [instructions_file(home, job) for job in guests]
    path = next(path for path in paths if os.path.exists(path))
    instructions = from_fields(PodInstructions, read_json(path))
    discard(path)
    return instructions
