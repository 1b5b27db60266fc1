"""Measurements on Kubernetes."""

import os
import re
import sys
import unittest.mock

import farside
from benchmarks.targets.timing import edit_and_rerun, runs, side_by_side


def _quiet_cluster():
    runs(os.environ["TESTBED_KUBECTL"], "delete", "jobs", "--all", "--cascade=foreground")()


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
    words = "-m farside run --on=k8s --cpus=0.5..1 --memory=500M python -c pass"
    calls = bare, lambda: cold.submit(-1).result(), runs(sys.executable, *words.split())
    base, *ours = side_by_side(*calls, rounds=9)
    ours += side_by_side(edit_and_rerun(**small, keep_warm=5))
    works = "a job on Kubernetes", "`farside run` on Kubernetes", "edit and rerun in a warm pod"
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
