"""Provision volumes for the testbed's default StorageClass, as a cloud's disk driver would.

usage: provisioner.py SERVER CA_FILE TOKEN_FILE VOLUMES_FOLDER

Each claim gets a `local` PersistentVolume, backed by a new folder that only root can write to.
The volume and its folder are deleted once the claim is. A claim's size is not enforced.
"""

import http.client
import json
import logging
import shutil
import ssl
import sys
import threading
import time
import urllib.error
import urllib.request
from pathlib import Path

PROVISIONER = "testbed.example/folders"  # The StorageClass in parts/k8s.sh names it.
WANTED_PROVISIONER = "volume.kubernetes.io/storage-provisioner"
SELECTED_NODE = "volume.kubernetes.io/selected-node"
PROVISIONED_BY = "pv.kubernetes.io/provisioned-by"
SINGLE_NODE_MODES = {"ReadWriteOnce", "ReadWriteOncePod"}
RECONNECT_SECONDS = 1

log = logging.getLogger("provisioner")


class Api:
    """A client for the core group of the Kubernetes API."""

    def __init__(self, server, ca_file, token):
        self._url = f"{server}/api/v1"
        self._tls = ssl.create_default_context(cafile=ca_file)
        self._headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}

    def _open(self, method, path, body=None):
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(f"{self._url}/{path}", data, self._headers, method=method)
        return urllib.request.urlopen(request, context=self._tls)

    def create(self, path, body):
        """Create an object. Succeeds if it already exists."""
        try:
            self._open("POST", path, body).close()
        except urllib.error.HTTPError as error:
            if error.code != http.HTTPStatus.CONFLICT:
                raise

    def delete(self, path):
        """Delete an object. Succeeds if it is already gone."""
        try:
            self._open("DELETE", path).close()
        except urllib.error.HTTPError as error:
            if error.code != http.HTTPStatus.NOT_FOUND:
                raise

    def watch(self, kind):
        """Yield every object of a kind, and then each one that is added or changed."""
        with self._open("GET", f"{kind}?watch=true") as stream:
            for line in stream:
                event = json.loads(line)
                if event["type"] in ("ADDED", "MODIFIED"):
                    yield event["object"]


def annotation(resource, key):
    return resource["metadata"].get("annotations", {}).get(key)


def needs_volume(claim):
    """Whether a claim is ours, has no volume yet, and has a pod that waits for it."""
    if annotation(claim, WANTED_PROVISIONER) != PROVISIONER:
        return False
    if claim["spec"].get("volumeName"):
        return False
    return annotation(claim, SELECTED_NODE) is not None


def reference_to(claim):
    metadata = claim["metadata"]
    return {
        "apiVersion": "v1",
        "kind": "PersistentVolumeClaim",
        "namespace": metadata["namespace"],
        "name": metadata["name"],
        "uid": metadata["uid"],
    }


def volume_for(claim, folder):
    """Build the PersistentVolume that gives `folder` to `claim`."""
    node = annotation(claim, SELECTED_NODE)
    on_node = {"key": "kubernetes.io/hostname", "operator": "In", "values": [node]}
    return {
        "metadata": {"name": folder.name, "annotations": {PROVISIONED_BY: PROVISIONER}},
        "spec": {
            "accessModes": claim["spec"]["accessModes"],
            "capacity": claim["spec"]["resources"]["requests"],
            "claimRef": reference_to(claim),
            "local": {"path": str(folder)},
            "nodeAffinity": {"required": {"nodeSelectorTerms": [{"matchExpressions": [on_node]}]}},
            "persistentVolumeReclaimPolicy": "Delete",
            "storageClassName": claim["spec"]["storageClassName"],
        },
    }


class Provisioner:
    """Creates a volume for each claim that needs one, and deletes released volumes."""

    def __init__(self, api, volumes_folder):
        self._api = api
        self._volumes_folder = volumes_folder

    def provision(self, claim):
        """Give a claim its volume, if it needs one. Safe to repeat."""
        if not needs_volume(claim):
            return
        if not SINGLE_NODE_MODES.issuperset(claim["spec"]["accessModes"]):
            self._refuse(claim, "only ReadWriteOnce and ReadWriteOncePod are supported")
            return
        folder = self._volumes_folder / f"pvc-{claim['metadata']['uid']}"
        folder.mkdir(mode=0o755, parents=True, exist_ok=True)
        self._api.create("persistentvolumes", volume_for(claim, folder))
        log.info("provisioned %s for %s", folder.name, claim["metadata"]["name"])

    def _refuse(self, claim, reason):
        """Leave a claim pending, with an event that gives the reason."""
        metadata = claim["metadata"]
        event = {
            "metadata": {"name": f"refused-{metadata['uid']}"},
            "involvedObject": reference_to(claim),
            "type": "Warning",
            "reason": "ProvisioningFailed",
            "message": f"failed to provision volume: {reason}",
        }
        self._api.create(f"namespaces/{metadata['namespace']}/events", event)

    def reclaim(self, volume):
        """Delete a volume of ours and its folder, if its claim is gone. Safe to repeat."""
        if annotation(volume, PROVISIONED_BY) != PROVISIONER:
            return
        if volume["status"].get("phase") != "Released":
            return
        if volume["spec"]["persistentVolumeReclaimPolicy"] != "Delete":
            return
        name = volume["metadata"]["name"]
        folder = self._volumes_folder / name
        if folder.exists():
            shutil.rmtree(folder)
            log.info("deleted %s", name)
        self._api.delete(f"persistentvolumes/{name}")


def reconcile_forever(api, kind, reconcile):
    """Call `reconcile` with each object of a kind, whenever it changes.

    A new watch starts with every object, so nothing is missed after an error.
    """
    while True:
        try:
            for resource in api.watch(kind):
                reconcile(resource)
        except Exception:
            log.exception("the watch of %s failed", kind)
            time.sleep(RECONNECT_SECONDS)


def main():
    server, ca_file, token_file, volumes_folder = sys.argv[1:]
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    token = Path(token_file).read_text().split(",")[0]
    api = Api(server, ca_file, token)
    provisioner = Provisioner(api, Path(volumes_folder))
    volumes = (api, "persistentvolumes", provisioner.reclaim)
    threading.Thread(target=reconcile_forever, args=volumes, daemon=True).start()
    reconcile_forever(api, "persistentvolumeclaims", provisioner.provision)


if __name__ == "__main__":
    main()
