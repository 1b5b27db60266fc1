"""A store that is a claim, as the submitter reaches it: through a pod that has it mounted."""

from __future__ import annotations

import os
import time

from farside.backends.kubernetes import diagnosis, manifest
from farside.backends.kubernetes.api import Api, Json
from farside.backends.kubernetes.exec_channel import ExecTransport
from farside.backends.kubernetes.informer import select
from farside.backends.kubernetes.node import contract
from farside.backends.kubernetes.node.rpc_handler import ClaimRpcHandler
from farside.backends.kubernetes.settings import Settings
from farside.backends.rpc.client import rpc_client_at
from farside.backends.sync.node.artifacts import CHUNK
from farside.model.errors import TargetError
from farside.model.resources import Resources
from farside.model.status import Status
from farside.model.units import MIB
from farside.state.build_once import key_of

LABEL = "farside/claim"
_IDLE = 60
_PATIENCE = 300.0
_HELPER = f"""\
import os, signal, sys, time
signal.signal(signal.SIGTERM, lambda *_: sys.exit())
open("{contract.FETCHING}", "a").close()
while time.time() < os.path.getmtime("{contract.FETCHING}") + {_IDLE}:
    time.sleep(1)
"""


def label_of(url: str, settings: Settings) -> str:
    """The same for all pods that see a claim as the same user."""
    group = ["fs_group"] if settings.get("fs_group") else []
    return key_of(url.split("/")[2], settings.get("user"), *group)


class Claim:
    is_ours = False  # Whether farside made it.

    def __init__(self, api: Api, url: str, image: str | None, settings: Settings) -> None:
        self._api, self._url, self._image, self._settings = api, url, image, settings
        _, _, self._claim, *folder = url.split("/")
        self._label = label_of(url, settings)
        rpc = rpc_client_at(
            ExecTransport(f"the claim {self._claim}", api, self._find), contract.HOME
        )
        self._store = rpc.handler(ClaimRpcHandler, {"folder": "/".join(folder)})

    def _helper(self) -> Json:
        """Beside any pod that has the claim, which may be one that only one node can mount."""
        settings, labels = self._settings, {**manifest.OURS, LABEL: self._label}
        command = [settings.get("python", "python3"), "-Ic", _HELPER]
        volumes: dict[str, tuple[str, Json]] = {
            "home": (contract.HOME, {"emptyDir": {}}),
            "claim": (contract.CLAIM, {"persistentVolumeClaim": {"claimName": self._claim}}),
        }
        container = {
            **manifest.plain_container("job", self._image, command, settings),
            "resources": manifest.amounts((0.01, 1), (64 * MIB, 256 * MIB)),
            "volumeMounts": [{"name": name, "mountPath": at} for name, (at, _) in volumes.items()],
        }
        near = {
            "labelSelector": {"matchLabels": {LABEL: self._label}},
            "topologyKey": "kubernetes.io/hostname",
        }
        pod = {
            **manifest.plain_pod(
                settings, sets_group=self.is_ours or bool(settings.get("fs_group"))
            ),
            "affinity": {
                "podAffinity": {
                    "preferredDuringSchedulingIgnoredDuringExecution": [
                        {"weight": 100, "podAffinityTerm": near}
                    ]
                }
            },
            "containers": [container],
            "volumes": [{"name": name, **source} for name, (_, source) in volumes.items()],
        }
        template = {"metadata": {"labels": labels}, "spec": pod}
        spec = {
            "backoffLimit": 0,
            "ttlSecondsAfterFinished": 0,
            "activeDeadlineSeconds": 86400,
            "template": template,
        }
        about = {"name": f"farside-claim-{os.urandom(4).hex()}", "labels": labels}
        return self._api.create("jobs", {"metadata": about, "spec": spec})

    def _find(self) -> tuple[str, str]:
        """A helper that is running, or else a new one."""
        job, began = None, time.monotonic()
        while True:
            pods = [
                p
                for p in select(self._api, "pods", LABEL, [self._label])
                if manifest.JOB not in p["metadata"]["labels"]
            ]
            for pod in (pod for pod in pods if diagnosis.state_of(pod, "job", "running")):
                return pod["metadata"]["name"], manifest.main_container(pod)["command"][0]
            job, waited = job or self._helper(), time.monotonic() - began
            if waited > 2:
                self._check(job, pods, waited)
            time.sleep(0.1 + waited / 50)

    def _check(self, job: Json, pods: list[Json], waited: float) -> None:
        name = job["metadata"]["name"]
        pod = next((pod for pod in pods if pod["metadata"]["name"].startswith(name)), None)
        events = self._api.list(
            "events", fieldSelector=f"involvedObject.uid={(pod or job)['metadata']['uid']}"
        )[0]
        small = Resources(0.01, 64 * MIB)
        found = (
            diagnosis.of_pending(pod, events, waited, small, None)
            if pod
            else diagnosis.of_podless(job, events)
        )
        if isinstance(found, Status) or waited > _PATIENCE:
            self._api.delete(f"jobs/{name}")
            said = found.message if isinstance(found, Status) else found.why if found else ""
            raise TargetError(
                f"The store {self._url} needs a helper pod, which did not start. {said}"
            )

    def put(self, name: str, source: bytes | str) -> None:
        if isinstance(source, bytes):
            self._store.put(name, source)
            return
        with open(source, "rb") as file:
            size, writer = os.path.getsize(source), os.urandom(8).hex()
            for offset in range(0, size or 1, CHUNK):
                self._store.put_part(name, writer, file.read(CHUNK), offset, offset + CHUNK >= size)

    def read(self, name: str, offset: int = 0, size: int = -1) -> bytes | None:
        return self._store.read(name, offset, size)

    def size(self, name: str) -> int:
        return self._store.size(name)

    def sizes(self, folder: str) -> dict[str, int]:
        return self._store.sizes(folder)

    def remove(self, folder: str) -> None:
        self._store.remove(folder)

    def delete(self, name: str) -> None:
        self._store.delete(name)
