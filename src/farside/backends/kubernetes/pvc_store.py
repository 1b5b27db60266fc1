"""A store on a PersistentVolumeClaim, as the submitter reaches it: through a helper pod."""

from __future__ import annotations

import os
import time

from farside.backends.kubernetes import diagnosis, pod_template
from farside.backends.kubernetes.api import Api, Json
from farside.backends.kubernetes.diagnosis import Diagnosis
from farside.backends.kubernetes.exec_channel import ExecTransport, PodPython
from farside.backends.kubernetes.manifest import JOB_LABEL, MANAGED_LABELS, container_resources
from farside.backends.kubernetes.node import contract
from farside.backends.kubernetes.node.rpc_handler import PvcRpcHandler
from farside.backends.kubernetes.pod_rpc import python_of
from farside.backends.kubernetes.pod_status import is_running
from farside.backends.kubernetes.settings import Settings
from farside.backends.rpc.client import rpc_client_at
from farside.backends.sync.node.artifacts import CHUNK
from farside.model.backoff import pause_after
from farside.model.debug_log import debug
from farside.model.errors import TargetError
from farside.model.resources import Resources
from farside.model.status import Status
from farside.model.units import MIB
from farside.state.build_once import key_of

PVC_LABEL = "farside/claim"  # Of every pod that has a store's claim, or a job's volume.

# The helper pod's requests and limits.
_HELPER_CPUS = (0.01, 1)
_HELPER_MEMORY = (64 * MIB, 256 * MIB)

# In seconds.
_HELPER_IDLE = 60  # After its last client, a helper leaves.
_HELPER_LIFETIME = 86400
_USUAL_START = 2  # Only a helper that takes longer to start is looked into.
_LONGEST_START = 300.0

_HELPER_PROGRAM = f"""\
import os, signal, sys, time
signal.signal(signal.SIGTERM, lambda *_: sys.exit())
open("{contract.CLIENT_HEARTBEAT}", "a").close()
while time.time() < os.path.getmtime("{contract.CLIENT_HEARTBEAT}") + {_HELPER_IDLE}:
    time.sleep(1)
"""


def pvc_label_value(url: str, settings: Settings) -> str:
    """The value of `PVC_LABEL`: the same for all pods that see a claim as the same user."""
    pvc_name = url.split("/")[2]
    facts = [pvc_name, settings.get("user")]
    if settings.get("fs_group"):
        facts.append("fs_group")
    return key_of(*facts)


class PvcStore:
    """The store at pvc://CLAIM/FOLDER. It starts a helper pod at its first use, if none runs."""

    is_made_by_farside = False  # If so, its files may be given the user's group.

    def __init__(self, api: Api, url: str, image: str | None, settings: Settings) -> None:
        self._api = api
        self._url = url
        self._image = image
        self._settings = settings
        self._pvc_name, _, folder = url.removeprefix("pvc://").partition("/")
        self._label = pvc_label_value(url, settings)
        transport = ExecTransport(
            name=f"the claim {self._pvc_name}", api=api, find_pod=self._find_helper
        )
        rpc = rpc_client_at(transport, contract.HOME)
        self._remote = rpc.handler(PvcRpcHandler, {"folder": folder})

    # The helper pod.

    def _find_helper(self) -> PodPython:
        """A helper that is running, or else a new one."""
        began = time.monotonic()
        job = None
        while True:
            pods = self._api.select("pods", PVC_LABEL, [self._label])
            helpers = [pod for pod in pods if JOB_LABEL not in pod["metadata"]["labels"]]
            for pod in helpers:
                if is_running(pod):
                    return PodPython(pod=pod["metadata"]["name"], python=python_of(pod))
            if not job:
                debug(f"starting a helper pod for the claim {self._pvc_name}")
                job = self._api.create("jobs", self._helper_job())
            waited = time.monotonic() - began
            if waited > _USUAL_START:
                self._give_up_if_hopeless(job, helpers, waited)
            time.sleep(pause_after(waited, shortest=0.1, longest=10))

    def _helper_job(self) -> Json:
        labels = {**MANAGED_LABELS, PVC_LABEL: self._label}
        return {
            "metadata": {"name": f"farside-claim-{os.urandom(4).hex()}", "labels": labels},
            "spec": {
                "backoffLimit": 0,
                "ttlSecondsAfterFinished": 0,
                "activeDeadlineSeconds": _HELPER_LIFETIME,
                "template": {"metadata": {"labels": labels}, "spec": self._helper_pod_spec()},
            },
        }

    def _helper_pod_spec(self) -> Json:
        settings = self._settings
        command = [settings.get("python", "python3"), "-Ic", _HELPER_PROGRAM]
        container = {
            **pod_template.plain_container(contract.JOB_CONTAINER, self._image, command, settings),
            "resources": container_resources(_HELPER_CPUS, _HELPER_MEMORY),
            "volumeMounts": [
                {"name": "home", "mountPath": contract.HOME},
                {"name": "claim", "mountPath": contract.PVC_STORE},
            ],
        }
        # Beside any pod that has the claim, which may be one that only one node can mount.
        same_node = {
            "labelSelector": {"matchLabels": {PVC_LABEL: self._label}},
            "topologyKey": "kubernetes.io/hostname",
        }
        preferences = [{"weight": 100, "podAffinityTerm": same_node}]
        sets_group = self.is_made_by_farside or bool(settings.get("fs_group"))
        return {
            **pod_template.plain_pod_spec(settings, sets_group=sets_group),
            "affinity": {
                "podAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": preferences}
            },
            "containers": [container],
            "volumes": [
                {"name": "home", "emptyDir": {}},
                {"name": "claim", "persistentVolumeClaim": {"claimName": self._pvc_name}},
            ],
        }

    def _give_up_if_hopeless(self, job: Json, helpers: list[Json], waited: float) -> None:
        """Delete a helper's Job and raise, if its pod cannot start or has taken too long."""
        found = self._diagnose(job, helpers, waited)
        if isinstance(found, Status):
            why = found.message
        elif waited > _LONGEST_START:
            why = found.why if found else ""
        else:
            return
        name = job["metadata"]["name"]
        debug(f"deleting the Job {name}, whose helper pod did not start")
        self._api.delete(f"jobs/{name}")
        raise TargetError(f"The store {self._url} needs a helper pod, which did not start. {why}")

    def _diagnose(self, job: Json, helpers: list[Json], waited: float) -> Diagnosis | None:
        for pod in helpers:
            if pod["metadata"]["name"].startswith(job["metadata"]["name"]):
                wanted = Resources(cpus=_HELPER_CPUS[0], memory=_HELPER_MEMORY[0])
                events = self._events_of(pod)
                return diagnosis.of_pending_pod(pod, events, waited, wanted, autoscaling=None)
        return diagnosis.of_job_without_pod(job, self._events_of(job))

    def _events_of(self, job_or_pod: Json) -> list[Json]:
        uid = job_or_pod["metadata"]["uid"]
        return self._api.list_all("events", fieldSelector=f"involvedObject.uid={uid}")

    # The store.

    def put(self, name: str, source: bytes | str) -> None:
        if isinstance(source, bytes):
            self._remote.put(name, source)
            return
        with open(source, "rb") as file:
            size = os.path.getsize(source)
            writer = os.urandom(8).hex()
            for offset in range(0, max(size, 1), CHUNK):  # An empty file has one part too.
                is_last = offset + CHUNK >= size
                self._remote.put_part(name, writer, file.read(CHUNK), offset, is_last)

    def read(self, name: str, offset: int = 0, size: int = -1) -> bytes | None:
        return self._remote.read(name, offset, size)

    def size(self, name: str) -> int:
        return self._remote.size(name)

    def sizes(self, folder: str) -> dict[str, int]:
        return self._remote.sizes(folder)

    def remove(self, folder: str) -> None:
        self._remote.remove(folder)

    def delete(self, name: str) -> None:
        self._remote.delete(name)
