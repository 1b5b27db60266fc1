"""A pod's first process: it runs one attempt of its job, and while it is kept warm any others."""

from __future__ import annotations

import contextlib
import glob
import json
import os
import signal
import sys
import time

from farside.backends.kubernetes.node import contract
from farside.backends.kubernetes.node.attempt import PodAttempt, PodState
from farside.backends.kubernetes.node.contract import HOME, IDLE, PARCELS, Order
from farside.backends.kubernetes.node.rpc_handler import order_of
from farside.backends.kubernetes.node.setup import FETCHED_INPUTS, PodSetup
from farside.backends.sync.node.artifacts import unzip
from farside.model.errors import Error
from farside.model.progress import Reporter
from farside.model.stored import from_fields
from farside.state.files import append, discard, read_bytes, read_json, remove_tree, write_json
from farside.state.home import Home

_KEPT = 8  # Folders of the jobs that a warm pod has run, for a client that has fallen behind.


def _parcel(kind: str) -> bytes:
    return b"".join(map(read_bytes, sorted(glob.glob(f"{PARCELS}/{kind}-*"))))


def own_order() -> Order:
    """That of the job for which this pod was made."""
    return from_fields(Order, json.loads(_parcel("order")))


def _fetch_inputs(pod_setup: PodSetup) -> None:
    """The init container. Even a failure is left for the job's own container to tell."""
    try:
        write_json(FETCHED_INPUTS, {"paths": pod_setup.fetch_inputs()})
    except Error as problem:
        cure = " A pod has a bucket's credentials and endpoint from `connections` or `secrets`."
        bucket = any(
            each.startswith(("s3:", "gs:")) for each in pod_setup.record.spec.inputs.values()
        )
        write_json(FETCHED_INPUTS, {"error": str(problem) + cure * bucket})


def _next_order(home: Home, pod_state: PodState, last: PodAttempt) -> Order | None:
    if (since := time.monotonic()) > pod_state.warm_until:
        return None
    append(IDLE, b"")
    while os.path.exists(IDLE):
        if pod_state.stopping or time.monotonic() > pod_state.warm_until:
            with contextlib.suppress(FileNotFoundError):  # Else it has just been taken.
                os.unlink(IDLE)
                return None
        last.repeat()
        pod_state.tidy()
        time.sleep(min(0.05, 0.005 + (time.monotonic() - since) / 5000))
    jobs = (path.rpartition("-")[2] for path in glob.glob(f"{IDLE}-*"))
    path = next(filter(os.path.exists, (order_of(home, job) for job in jobs)))
    order = from_fields(Order, read_json(path))
    discard(path)
    return order


def main() -> None:
    home, order = Home(HOME), own_order()
    os.environ.update(HOME=f"{contract.TOP}/user", USER="farside", LOGNAME="farside")
    if sys.argv[1] == "fetch":
        signal.signal(signal.SIGTERM, lambda *_: os._exit(contract.STOPPED))
        return _fetch_inputs(PodSetup(home, order, Reporter(print, print)))
    pod_state = PodState(home)
    for kind in ("code", "call"):
        if data := _parcel(kind):
            unzip(data, HOME)
    first, overrides = json.loads(os.environ.pop("FARSIDE_FIRST"))
    attempt = first + int(os.environ.pop("FARSIDE_FAILURES", "") or 0)
    pod_attempt = PodAttempt(pod_state, order, attempt, overrides, first)
    code, past = pod_attempt.run(), [pod_attempt]
    while following := _next_order(home, pod_state, pod_attempt):
        past.append(pod_attempt := PodAttempt(pod_state, following, 1, {}))
        pod_attempt.run()
        if len(past) > _KEPT:
            remove_tree(past.pop(0).folder.path)
    pod_attempt.sign_off()
    os._exit(code)  # Set-up may still be going on in its thread.
