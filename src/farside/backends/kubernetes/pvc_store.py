"""A store on a PersistentVolumeClaim, as the submitter reaches it: through a helper pod."""

from __future__ import annotations

import os
import time
from collections.abc import Callable

from farside.backends.kubernetes import diagnosis
from farside.backends.kubernetes.api import Api, Json
from farside.backends.kubernetes.claims import Claim, read_claim
from farside.backends.kubernetes.diagnosis import Diagnosis
from farside.backends.kubernetes.exec_channel import ExecTransport, PodPython
from farside.backends.kubernetes.helper_pod import HELPER_CPUS, HELPER_MEMORY, PVC_LABEL, helper_job
from farside.backends.kubernetes.manifest import python_of
from farside.backends.kubernetes.node import contract
from farside.backends.kubernetes.node.contract import JOB_LABEL
from farside.backends.kubernetes.node.rpc_handler import PvcRpcHandler
from farside.backends.kubernetes.pod_status import is_running
from farside.backends.kubernetes.settings import Settings
from farside.backends.rpc.client import rpc_client_at
from farside.backends.sync.node.artifacts import CHUNK
from farside.model.backoff import pause_after
from farside.model.debug_log import debug
from farside.model.errors import TargetError
from farside.model.record import DEFAULT_IMAGE
from farside.model.resources import Resources
from farside.model.status import Status
from farside.state.build_once import key_of

# In seconds.
_USUAL_START = 2  # Only a helper that takes longer to start is looked into.
_LONGEST_START = 300.0
_LONGEST_START_ON_NEW_NODE = 900.0  # Of one that binds a claim, and may need a node with GPUs.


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

    def __init__(
        self,
        api: Api,
        url: str,
        image: str | None,
        settings: Settings,
        make_template: Callable[[], Json],  # Of its helper pod.
    ) -> None:
        self._api = api
        self._url = url
        self._image = image
        self._make_template = make_template
        self._claim: Claim | None = None  # As it was last read.
        self._has_contents = False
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
        self.has_contents()  # This decides how long the helper may take to start.
        if self._is_claim_gone():
            raise self._gone_error()
        job = helper_job(
            self._make_template(),
            image=self._image or DEFAULT_IMAGE,
            claim=self._pvc_name,
            label=self._label,
            is_volume=self.is_made_by_farside,
            is_for_one_node=bool(self._claim and self._claim.is_for_one_node),
        )
        if self._claim:  # Else a pod whose client has left would wait for a claim that is gone.
            job["metadata"]["ownerReferences"] = [self._claim.owner_reference()]
        return job

    def _is_claim_gone(self) -> bool:
        """Read the claim again. Another process may have deleted it since the last read."""
        claim = read_claim(self._api, self._pvc_name)
        if claim:
            self._claim = claim
            return claim.is_being_deleted
        # A claim of the user's that was never seen may be one that they may not list.
        return self.is_made_by_farside or self._claim is not None

    def _gone_error(self) -> TargetError:
        return TargetError(f"The claim {self._pvc_name} has been deleted, with its files.")

    def _give_up_if_hopeless(self, job: Json, helpers: list[Json], waited: float) -> None:
        """Delete a helper's Job and raise, if its pod cannot start or has taken too long."""
        error = self._why_hopeless(job, helpers, waited)
        if not error:
            return
        name = job["metadata"]["name"]
        debug(f"deleting the Job {name}, whose helper pod did not start")
        self._api.delete(f"jobs/{name}")
        raise error

    def _why_hopeless(self, job: Json, helpers: list[Json], waited: float) -> TargetError | None:
        if self._is_claim_gone():
            return self._gone_error()
        found = self._diagnose(job, helpers, waited)
        if isinstance(found, Status):
            why = found.message
        elif waited > (_LONGEST_START if self._has_contents else _LONGEST_START_ON_NEW_NODE):
            why = found.why if found else ""
        else:
            return None
        return TargetError(f"The store {self._url} needs a helper pod, which did not start. {why}")

    def _diagnose(self, job: Json, helpers: list[Json], waited: float) -> Diagnosis | None:
        for pod in helpers:
            if pod["metadata"]["name"].startswith(job["metadata"]["name"]):
                wanted = Resources(cpus=HELPER_CPUS[0], memory=HELPER_MEMORY[0])
                events = self._events_of(pod)
                return diagnosis.of_pending_pod(pod, events, waited, wanted, autoscaling=None)
        return diagnosis.of_job_without_pod(job, self._events_of(job))

    def _events_of(self, job_or_pod: Json) -> list[Json]:
        uid = job_or_pod["metadata"]["uid"]
        return self._api.list_all("events", fieldSelector=f"involvedObject.uid={uid}")

    # The store.

    def has_contents(self) -> bool:
        """Whether there may be anything to read.

        No helper is started to find a claim empty, since its disk would be made in that pod's zone.
        """
        if not self._has_contents:
            self._claim = read_claim(self._api, self._pvc_name)
            self._has_contents = not self._is_empty(self._claim)
        return self._has_contents

    def _is_empty(self, claim: Claim | None) -> bool:
        return claim is not None and not claim.is_bound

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
        return self._remote.read(name, offset, size) if self.has_contents() else None

    def size(self, name: str) -> int:
        if not self.has_contents():
            raise FileNotFoundError(name)
        return self._remote.size(name)

    def sizes(self, folder: str) -> dict[str, int]:
        return self._remote.sizes(folder) if self.has_contents() else {}

    def remove(self, folder: str) -> None:
        if self.has_contents():
            self._remote.remove(folder)

    def delete(self, name: str) -> None:
        if self.has_contents():
            self._remote.delete(name)
