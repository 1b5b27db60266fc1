"""A namespace of the testbed's cluster for one test, and its administrator."""

import contextlib
import functools
import io
import json
import os
import subprocess
import tarfile
import threading
import time
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

from support import add_target, kill_watcher, wait_for, write

ADMIN = os.environ.get("KUBECONFIG")
SMALL = {"cpus": "0.1..2", "memory": "400M"}  # The node has two CPUs to hand out.
QUEUE = "kueue.x-k8s.io/queue-name"
_SHORT = {"pvc": "persistentvolumeclaims", "quota": "resourcequotas"}


@functools.cache
def _image_with_obstore(base):
    """An image with obstore. It spares a pod that has a bucket the installing of uv and that."""
    registry = base.partition("/")[0]
    name = f"{registry}/obstore:{version('obstore')}"
    context = io.BytesIO()
    recipe = f"FROM {base}\nCOPY lib /usr/lib/python3/dist-packages".encode()
    with tarfile.open(fileobj=context, mode="w", format=tarfile.GNU_FORMAT) as archive:
        archive.add(Path(find_spec("obstore").origin).parent, "lib/obstore")
        archive.add(find_spec("typing_extensions").origin, "lib/typing_extensions.py")
        entry = tarfile.TarInfo("Dockerfile")
        entry.size = len(recipe)
        archive.addfile(entry, io.BytesIO(recipe))
    subprocess.run(["docker", "build", "-qt", name, "-"], input=context.getvalue(), check=True)
    subprocess.run(["docker", "push", "-q", name], check=True)
    return name


class Namespace:
    """A new namespace with `restricted` pod security, and the target `k8s` set to suit it."""

    def __init__(self, home, testbed):
        from ruamel.yaml import YAML

        from farside.backends.kubernetes.api import Api
        from farside.backends.kubernetes.rbac import role

        self.home = home
        self.name = f"t{os.urandom(4).hex()}"
        self._kubectl = testbed("KUBECTL")
        self._image = testbed("IMAGE")
        self._api = Api(ADMIN, f"/{self.name}")  # Each start of kubectl costs tenths of a second.
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        rbac = "rbac.authorization.k8s.io"
        binding = {
            "apiVersion": f"{rbac}/v1",
            "roleRef": {"apiGroup": rbac, "kind": "Role", "name": "farside"},
            "subjects": [{"kind": "ServiceAccount", "name": "user", "namespace": self.name}],
        }
        within = f"/apis/{rbac}/v1/namespaces/{self.name}"
        self._api.create("/api/v1/namespaces", self.thing("Namespace", self.name, labels=labels))
        self._api.create("serviceaccounts", self.thing("ServiceAccount", "user"))
        self._api.create(f"{within}/roles", role(self.name))
        self._api.create(f"{within}/rolebindings", self.thing("RoleBinding", "user", **binding))
        self.config = YAML(typ="safe").load(Path(ADMIN))
        self.config["contexts"][0]["context"]["namespace"] = self.name
        self.kubeconfig = self.log_in(token=self.token())
        self.target("k8s")

    def __call__(self, *words, input=None):
        """Run kubectl as the administrator, and return its stdout."""
        command = [self._kubectl, "--kubeconfig", ADMIN, "--namespace", self.name, *words]
        done = subprocess.run(command, input=input, capture_output=True, text=True)
        assert not done.returncode, done.stderr
        return done.stdout

    def token(self):
        """A new token for the user."""
        return self._api.request("POST", "serviceaccounts/user/token", {"spec": {}})["status"][
            "token"
        ]

    def log_in(self, server=None, **user):
        """Write the user's kubeconfig, and return its path."""
        config = json.loads(json.dumps(self.config))
        config["users"][0]["user"] = user
        if server:
            config["clusters"][0]["cluster"] = {"server": server}
        return write(self.home.parent / "kubeconfig", json.dumps(config))

    def thing(self, kind, name, labels=None, **fields):
        """The manifest of an object."""
        return {
            "apiVersion": "v1",
            "kind": kind,
            "metadata": {"name": name, "labels": labels},
            **fields,
        }

    def apply(self, *things):
        manifest = {"apiVersion": "v1", "kind": "List", "items": things}
        self("apply", "-f", "-", input=json.dumps(manifest))

    def get(self, kinds, job=None):
        """All objects of some kinds, or a job's. `kinds` are plural, with commas between them."""
        time.sleep(0.04)  # Tests poll this, and the pods need the CPUs.
        selector = f"farside/job={job.id}" if job else None
        found = []
        for kind in kinds.split(","):
            found += self._api.list_all(_SHORT.get(kind, kind), labelSelector=selector)
        return found

    def log(self, job, **query):
        """The log of a job's latest pod, once that has started."""
        wait_for(lambda: self.pod(job)["status"]["phase"] != "Pending", 60)
        path = f"pods/{self.pod(job)['metadata']['name']}/log"
        return b"\n".join(self._api.lines(path, container="job", **query)).decode()

    def pod(self, job, node=0):
        """A job's latest pod for one of its nodes, once there is one."""

        def index(pod):
            return pod["metadata"]["labels"].get("batch.kubernetes.io/job-completion-index", "0")

        pods = wait_for(lambda: [pod for pod in self.get("pods", job) if index(pod) == str(node)])
        return max(pods, key=lambda pod: pod["metadata"]["creationTimestamp"])

    def evict(self, job, node=0):
        self.evict_pod(self.pod(job, node)["metadata"]["name"])

    def evict_pod(self, name):
        body = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
        self._api.request("POST", f"pods/{name}/eviction", body)

    def finished(self, job):
        """Wait for its Job to end without asking farside, and say how: Complete or Failed."""

        def kinds():
            conditions = self.get("jobs", job)[0]["status"].get("conditions", ())
            return {each["type"] for each in conditions} & {"Complete", "Failed"}

        return wait_for(kinds, 90).pop()

    def running(self):
        """The names of the pods that have not ended."""
        phases = ("Pending", "Running")
        return [
            pod["metadata"]["name"] for pod in self.get("pods") if pod["status"]["phase"] in phases
        ]

    def claim(self, name):
        """Create a claim that is bound to a new folder, and return that folder."""
        folder = Path(self.home.parent, f"claim-{name}")
        folder.mkdir()
        common = {"accessModes": ["ReadWriteOnce"], "storageClassName": self.name}
        node = {"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "Exists"}]}
        location = {
            "local": {"path": str(folder)},
            "nodeAffinity": {"required": {"nodeSelectorTerms": [node]}},
        }
        size = {"storage": "1Gi"}
        volume_name = f"{self.name}-{name}"
        volume_spec = {**common, **location, "capacity": size}
        volume = self.thing("PersistentVolume", volume_name, spec=volume_spec)
        self._api.create("/api/v1/persistentvolumes", volume)
        claim_spec = {**common, "volumeName": volume_name, "resources": {"requests": size}}
        self._api.create(_SHORT["pvc"], self.thing("PersistentVolumeClaim", name, spec=claim_spec))
        wait_for(lambda: all(claim["status"]["phase"] == "Bound" for claim in self.get("pvc")))
        return folder

    def without_storage_class(self):
        """Make the cluster seem to have no default StorageClass, in this namespace only."""
        self("label", "--overwrite", "namespace", self.name, "testbed.example/no-storage-class=")
        spec = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}
        probe = self.thing("PersistentVolumeClaim", "probe", spec=spec)

        def claims_get_no_class():
            reply = self._api.request("POST", "persistentvolumeclaims", probe, dryRun="All")
            return "storageClassName" not in reply["spec"]

        wait_for(claims_get_no_class)

    @contextlib.contextmanager
    def default_queue(self):
        """Imitate Kueue with a default queue: each new Job joins that, and is admitted at once."""
        self("label", "--overwrite", "namespace", self.name, "testbed.example/default-queue=")
        container = {"name": "job", "image": self._image}
        template = {"spec": {"restartPolicy": "Never", "containers": [container]}}
        probe = {
            "metadata": {"name": "probe", "labels": {"a": "b"}},
            "spec": {"template": template},
        }

        def jobs_get_a_queue():
            reply = self._api.request("POST", "jobs", probe, dryRun="All")
            return QUEUE in reply["metadata"]["labels"]

        wait_for(jobs_get_a_queue)
        over = threading.Event()

        def admit():
            while not over.is_set():
                for job in self.get("jobs"):
                    if job["spec"]["suspend"]:
                        self._api.patch(
                            f"jobs/{job['metadata']['name']}", {"spec": {"suspend": False}}
                        )

        admitter = threading.Thread(target=admit)
        admitter.start()
        try:
            yield
        finally:
            over.set()
            admitter.join()

    @contextlib.contextmanager
    def pod_policy(self, kind, **rules):
        """Apply a `Mutating` or `Validating` admission policy to this namespace's new pods."""
        group = "admissionregistration.k8s.io/v1beta1"
        if kind == "Validating":
            group = group.removesuffix("beta1")
        pods = {"apiGroups": [""], "apiVersions": ["v1"], "resources": ["pods"]}
        constraints = {
            "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": self.name}},
            "resourceRules": [{**pods, "operations": ["CREATE"]}],
        }
        actions = {"validationActions": ["Deny"]} if kind == "Validating" else {}
        specs = {
            "policies": {"matchConstraints": constraints, **rules},
            "policybindings": {"policyName": self.name, **actions},
        }
        path = f"/apis/{group}/{kind.lower()}admission"
        with contextlib.ExitStack() as undo:
            for plural, spec in specs.items():
                self._api.create(path + plural, {"metadata": {"name": self.name}, "spec": spec})
                undo.callback(self._api.delete, f"{path}{plural}/{self.name}")
            yield

    def admitted(self, pod_spec):
        """What the server would make of a pod. None if it would refuse that."""
        from farside.backends.kubernetes.api import Refused

        with contextlib.suppress(Refused):
            pod = self.thing("Pod", "probe", spec=pod_spec)
            return self._api.request("POST", "pods", pod, dryRun="All")["spec"]
        return None

    def target(self, name, **settings):
        """Add a target for this namespace, and return its name."""
        if settings.get("store", "").startswith("s3:"):
            container = {"name": "job", "image": _image_with_obstore(self._image)}
            settings.setdefault("pod", {"containers": [container]})
            settings.setdefault("send_credentials", True)
        return add_target(
            self.home, name, **{"url": "k8s", "grace": 1, "defaults": SMALL, **settings}
        )

    def close(self):
        kill_watcher(self.home)
        at_once = {"propagationPolicy": "Background", "gracePeriodSeconds": 0}
        for kind in ("jobs", "pods"):
            self._api.request("DELETE", kind, at_once)
        self._api.delete(f"/api/v1/namespaces/{self.name}")
        for mark in self.home.glob("away/*"):  # Nobody is left to ask about them.
            mark.unlink()
