"""Measurements on Kubernetes."""

import contextlib
import os
import re
import sys
import unittest.mock
from pathlib import Path

import farside
from benchmarks.targets.timing import edit_and_rerun, runs, side_by_side

KUBELET_TICK = 1  # Seconds between two of its looks at the containers.
CLAIM = """
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: benchmark}
spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Gi}}}
"""


def _quiet_cluster():
    runs(os.environ["TESTBED_KUBECTL"], "delete", "jobs", "--all", "--cascade=foreground")()


@contextlib.contextmanager
def _target_with_claim():
    """Set up a target whose store is a new claim, and yield its name."""
    kubectl = os.environ["TESTBED_KUBECTL"]
    home = Path(os.environ["FARSIDE_HOME"])
    home.mkdir()
    (home / "claim.yaml").write_text(CLAIM)
    (home / "config.toml").write_text(
        "[targets.stored]\nurl='k8s://'\nstore='pvc://benchmark/farside'\nfs_group=true\n"
    )
    runs(kubectl, "apply", f"--filename={home}/claim.yaml")()
    try:
        yield "stored"
    finally:
        runs(kubectl, "delete", "--wait=false", f"--filename={home}/claim.yaml")()


def _farside_run(target):
    options = f"--on={target}", "--cpus=0.5..1", "--memory=500M"
    return runs(sys.executable, "-m", "farside", "run", *options, "python", "-c", "pass")


def kubernetes():
    import kubernetes as library

    from farside.model.record import DEFAULT_IMAGE

    library.config.load_kube_config()
    batch = library.client.BatchV1Api()
    container = {"name": "bare", "image": DEFAULT_IMAGE, "command": ["python", "-c", "pass"]}
    spec = {"template": {"spec": {"restartPolicy": "Never", "containers": [container]}}}

    def bare():
        body = {"metadata": {"generateName": "bare-"}, "spec": spec}
        own = f"metadata.name={batch.create_namespaced_job('default', body).metadata.name}"
        for event in library.watch.Watch().stream(
            batch.list_namespaced_job, "default", field_selector=own
        ):
            if event["object"].status.completion_time:
                return

    small = {"on": "k8s", "cpus": "0.5..1", "memory": "500M"}
    cold = farside.task(abs, **small)
    with _target_with_claim() as with_claim:
        base, *ours = side_by_side(
            bare,
            lambda: cold.submit(-1).result(),
            _farside_run("k8s"),
            _farside_run(with_claim),
            rounds=9,
            period=KUBELET_TICK,
        )
    ours += side_by_side(edit_and_rerun(**small, keep_warm=5))
    works = (
        "a job on Kubernetes",
        "`farside run` on Kubernetes",
        "the same, with a claim as its store",
        "edit and rerun in a warm pod",
    )
    yield from ((work, taken, "a bare Job", base) for work, taken in zip(works, ours))
    _quiet_cluster()


def watches():
    """Ours is how many more watches on pods the API server counts open, at the most."""
    from farside.client import watcher

    def open_now():
        said = runs(os.environ["TESTBED_KUBECTL"], "get", "--raw", "/metrics")().stdout.decode()
        lines = re.findall(
            r'apiserver_longrunning_requests{.*"(?:pods|jobs)".*"WATCH".* (\d+)', said
        )
        return sum(map(int, lines))

    with unittest.mock.patch.object(watcher, "watch_jobs"):  # It is a second client.
        before, most = open_now(), 0
        group = farside.task(abs, on="k8s", cpus=1, memory="200M").map(range(200))
        for number, value in enumerate(group):
            assert value == number
            most = max(most, open_now() - before) if number % 10 == 0 else most
    yield "watches, to follow a `map` on Kubernetes", most, "jobs", 200
    _quiet_cluster()
