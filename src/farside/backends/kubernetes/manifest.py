"""The Job that runs one of farside's, as a pure function of the job and the settings."""

from __future__ import annotations

import copy
import json
import math
import os
import pkgutil
import re
from collections.abc import Mapping
from typing import Any

from farside.backends.host.agent_backend import GRACE
from farside.backends.kubernetes.api import Json
from farside.backends.kubernetes.node import contract
from farside.backends.kubernetes.node.contract import job_name
from farside.backends.kubernetes.node_selection import Fit
from farside.backends.kubernetes.quantities import spell_cpus, spell_size
from farside.backends.kubernetes.settings import Connection, Settings, connection, store_of
from farside.model.attachments import Mount, is_remote
from farside.model.errors import SpecError, Unsatisfiable
from farside.model.record import DEFAULT_IMAGE, Record
from farside.model.resources import Resources
from farside.model.spec import JobSpec, Options
from farside.model.status import Reason
from farside.model.units import MIB

OURS = {"app.kubernetes.io/managed-by": "farside"}
JOB, QUEUE = "farside/job", "kueue.x-k8s.io/queue-name"
OWNER = "farside/home"
FAILURES = "batch.kubernetes.io/job-index-failure-count"
TTL = 3 * 86400
_USER = 1000
_LAST_WORDS = 20  # Seconds beyond the job's own grace, in which the pod stores what it has left.
_INIT = {"init_cpus": (0.1, 1), "init_memory": (128 * MIB, 512 * MIB)}
# It has no `$`, which Kubernetes would expand.
_BOOT = f"""\
import glob, io, os, sys, zipfile
if sys.version_info < (3, 9):
    sys.exit("The image has Python %d.%d, and farside needs 3.9." % sys.version_info[:2])
kit = "{contract.HOME}/kits/" + sys.argv.pop()
if not os.path.isdir(kit):
    parts = [open(part, "rb").read() for part in sorted(glob.glob("{contract.PARCELS}/kit-*"))]
    zipfile.ZipFile(io.BytesIO(b"".join(parts))).extractall(kit)
sys.path.insert(0, kit)
from farside.backends.kubernetes.node.main import main
main()
"""


def check_version(spec: JobSpec, version: str) -> None:
    """The release before each of these knows the field, and drops it without a word."""
    needs = [(26, "A job", "podFailurePolicy")]
    needs += [(29, "`retries`", "backoffLimitPerIndex")] * bool(spec.retries)
    needs += [(29, "`nodes`", "backoffLimitPerIndex")] * (spec.node_count > 1)
    found = re.match(r"v1\.(\d+)", version)
    for minor, what, field in needs:
        if found and int(found[1]) < minor:
            raise Unsatisfiable(
                f"{what} needs Kubernetes 1.{minor} or later for a Job's `{field}`, and the "
                f"cluster has {version}. Have it upgraded, or use another."
            )


def owner(job: Json) -> Json:
    """The reference by which an object goes with a Job."""
    named = {key: job["metadata"][key] for key in ("name", "uid")}
    return {"apiVersion": "batch/v1", "kind": "Job", **named}


def _literal(text: str) -> str:
    return text.replace("$", "$$")


def amounts(cpus: tuple[Any, Any], memory: tuple[Any, Any], **fixed: Any) -> Json:
    """From a request and its ceiling: None for the same, infinite for no limit."""
    requests, limits = dict(fixed), dict(fixed)
    for name, (low, high), spell in (("cpu", cpus, spell_cpus), ("memory", memory, spell_size)):
        requests[name] = spell(low)
        if high != math.inf:
            limits[name] = spell(high or low)
    return {"requests": requests, "limits": limits}


def mount_points(spec: JobSpec) -> dict[str, str]:
    """Where each mount lies in the pod. One with a relative name is then linked into the copy."""
    return {
        target: target if os.path.isabs(target) else f"{contract.TOP}/mounts/{number}"
        for number, target in enumerate(spec.mounts)
    }


class _Pod:
    """Collects volumes and variables."""

    def __init__(self) -> None:
        self.volumes: list[Json] = []
        self.mounts: list[Json] = []
        self.env: list[Json] = []
        self.env_from: list[Json] = []

    def mount(self, path: str, source: Json, name: str = "", **options: object) -> None:
        claims = (v for v in self.volumes if "persistentVolumeClaim" in v)
        same = next((v["name"] for v in claims if source.items() <= v.items()), None)
        if not same:  # The kubelet hangs on a claim that is named twice.
            self.volumes.append({"name": name or f"volume-{len(self.volumes)}", **source})
        given = {option: value for option, value in options.items() if value}
        self.mounts.append({"name": same or self.volumes[-1]["name"], "mountPath": path, **given})

    def attach(self, source: str, path: str, read_only: bool) -> None:
        kind, _, rest = source.partition("://")
        name, _, within = rest.partition("/")
        volumes: dict[str, Json] = {
            "pvc": {"persistentVolumeClaim": {"claimName": name}},
            "secret": {"secret": {"secretName": name}},
            "configmap": {"configMap": {"name": name}},
        }
        if kind not in volumes and not os.path.isabs(source):
            raise SpecError(
                f"mounts: {source} is not pvc://CLAIM, secret://NAME, configmap://NAME or a "
                "node's own path."
            )
        volume = volumes.get(kind) or {"hostPath": {"path": source}}
        self.mount(path, volume, subPath=within.strip("/"), readOnly=read_only)

    def set(self, name: str, value: str | None) -> None:
        if value:
            self.env.append({"name": name, "value": _literal(value)})

    def take(self, variable: str, source: str) -> None:
        kind = "secret" if source.startswith("secret:") else "configMap"
        name, _, key = source.partition("://")[2].partition("/")
        if key:
            found = {f"{kind}KeyRef": {"name": name, "key": key}}
            self.env.append({"name": variable, "valueFrom": found})
        else:
            self.env_from.append({f"{kind}Ref": {"name": name}})

    def connect(self, name: str, to: Connection) -> None:
        place, url = f"{contract.TOP}/connections/{name}", to.url.partition("?")[0]
        if url.startswith("pvc:"):
            self.attach(url, url := place, False)
        elif to.secret and url.startswith("gs:"):
            self.attach(f"secret://{to.secret}", place, True)
            self.set("GOOGLE_APPLICATION_CREDENTIALS", f"{place}/key.json")
        elif to.secret:
            self.take("", f"secret://{to.secret}")
        self.set("FARSIDE_CONNECTION_" + re.sub(r"[^A-Z0-9]+", "_", name.upper()), url)
        self.set("AWS_ENDPOINT_URL", to.endpoint)
        for variable in ("AWS_REGION", "AWS_DEFAULT_REGION"):
            self.set(variable, to.region)


def _attachments(spec: JobSpec, settings: Settings, fit: Fit) -> _Pod:
    pod, resources = _Pod(), spec.resources
    pod.mount(contract.HOME, {"emptyDir": {}}, "home")
    pod.mount(f"{contract.TOP}/user", {"emptyDir": {}}, "user")
    pod.mount(contract.PARCELS, {"projected": {"sources": []}}, "parcels", readOnly=True)
    about = {"path": "annotations", "fieldRef": {"fieldPath": "metadata.annotations"}}
    pod.mount(os.path.dirname(contract.ANNOTATIONS), {"downwardAPI": {"items": [about]}}, "about")
    shm = {"medium": "Memory", "sizeLimit": spell_size(spec.shm) if spec.shm else None}
    pod.mount("/dev/shm", {"emptyDir": shm}, "shm")
    if (store := store_of(settings)) and store.url.startswith("pvc:"):
        pod.attach("/".join(store.url.split("/")[:3]), contract.CLAIM, False)
    elif store and store.secret:
        pod.attach(f"secret://{store.secret}", contract.STORE_LOGIN, True)
    for (source, _, read_only), path in zip(
        map(Mount.of, spec.mounts.items()), mount_points(spec).values()
    ):
        pod.attach(source, path, read_only)
    connections = {name: connection(settings, name) for name in spec.connections}
    if len({to[1:] for to in connections.values() if to.url.startswith("s3:")}) > 1:
        raise SpecError("connections: a job can have only one login and endpoint for S3.")
    for name, to in connections.items():
        pod.connect(name, to)
    for variable, source in settings.get("env_from", {}).items():
        pod.take(variable, source)
    pod.set("FARSIDE_LOG_LEVEL", settings.get("log_level"))
    # The container runtime reads these. It shows every card to a pod that asks for none.
    hidden = (
        {} if fit.gpus[0] == "nvidia" and resources.gpus else {"NVIDIA_VISIBLE_DEVICES": "none"}
    )
    for name, value in {**spec.env, **hidden}.items():
        pod.set(name, value if name.startswith("NVIDIA_") else None)
    pod.env = list({variable["name"]: variable for variable in pod.env}.values())
    return pod


def pod_of(spec: JobSpec, settings: Settings, fit: Fit, runtime_bundle: str) -> Json:
    """The template, less what is one job's own. Jobs can share a warm pod if theirs are equal."""
    pod, resources = _attachments(spec, settings, fit), spec.resources
    fixed = {name: str(count) for name, count in fit.devices.items()}
    fixed |= {"ephemeral-storage": spell_size(spec.disk)} if spec.disk else {}
    asks = (resources.cpus, resources.max_cpus), (resources.memory, resources.max_memory)

    def container(name: str, resources: Json, **more: object) -> Json:
        command = [_literal(settings.get("python", "python3")), "-Ic", _BOOT, name, runtime_bundle]
        given = {"env": pod.env, "envFrom": pod.env_from, "volumeMounts": pod.mounts}
        return {
            **plain_container(name, spec.image, command, settings),
            "resources": resources,
            **copy.deepcopy(given),
            **more,
        }

    ports = [{"containerPort": int(port.partition(":")[2])} for port in spec.ports]
    small = amounts(*(settings.get(name, usual) for name, usual in _INIT.items()))
    fetches = any(map(is_remote, spec.inputs.values()))
    claims = {volume["name"] for volume in pod.volumes if "persistentVolumeClaim" in volume}
    for volume in pod.volumes:  # Or `fsGroup` would change the group of all of its files.
        mounts = (mount for mount in pod.mounts if mount["name"] == volume["name"])
        if volume["name"] in claims and all(mount.get("readOnly") for mount in mounts):
            volume["persistentVolumeClaim"]["readOnly"] = True
    legacy = any(name.startswith("cloud-tpus") for name in fit.devices)
    software = settings.get("tpu_software", "2.12") if legacy else None
    template = {
        "metadata": {
            "labels": {**OURS, "sidecar.istio.io/inject": "false"},
            "annotations": {
                "linkerd.io/inject": "disabled",
                "tf-version.cloud-tpus.google.com": software,
            },
        },
        "spec": {
            **plain_pod(settings, sets_group=bool(settings.get("fs_group"))),
            "terminationGracePeriodSeconds": math.ceil(settings.get("grace", GRACE)) + _LAST_WORDS,
            "priorityClassName": settings.get("priority_class"),
            "nodeSelector": dict(fit.selector),
            "affinity": fit.affinity(),
            "tolerations": [{"key": name, "operator": "Exists"} for name in fit.devices],
            "initContainers": [container("fetch", small)] * fetches,
            "containers": [container("job", amounts(asks[0], asks[1], **fixed), ports=ports)],
            "volumes": pod.volumes,
        },
    }
    return edited(_pruned(template), settings.get("pod"))


def plain_container(name: str, image: str | None, command: list[str], settings: Settings) -> Json:
    return {
        "name": name,
        "image": image or DEFAULT_IMAGE,
        "imagePullPolicy": settings.get("pull_policy"),
        "command": command,
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}
        if settings.get("user", _USER)
        else None,
    }


def plain_pod(settings: Settings, *, sets_group: bool) -> Json:
    """A pod's spec, as the `restricted` level of pod security requires.

    With `sets_group`, Kubernetes gives every file of its writable claims the user's group.
    """
    user = settings.get("user", _USER)
    group = {"fsGroup": user, "fsGroupChangePolicy": "OnRootMismatch"}
    return {
        "restartPolicy": "Never",
        "enableServiceLinks": False,
        "serviceAccountName": settings.get("service_account"),
        "automountServiceAccountToken": "service_account" in settings,
        "imagePullSecrets": [{"name": name} for name in settings.get("pull_secrets", ())],
        "securityContext": {
            "runAsNonRoot": bool(user),
            "runAsUser": user,
            "runAsGroup": user,
            "seccompProfile": {"type": "RuntimeDefault"},
            **(group if sets_group and user else {}),
        },
    }


def _pruned(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_pruned, value))
    if not isinstance(value, dict):
        return value
    pairs = ((key, _pruned(each)) for key, each in value.items())
    needed = ("emptyDir", "sources", "projected")
    return {key: each for key, each in pairs if each not in (None, {}, []) or key in needed}


def _merged(base: Any, patch: Any) -> Any:
    """Tables merge, lists of named things merge by name, other lists grow, and None removes."""
    if isinstance(base, dict) and isinstance(patch, Mapping):
        both = {key: _merged(base.get(key), value) for key, value in patch.items()}
        return {key: value for key, value in {**base, **both}.items() if value is not None}
    if (
        isinstance(base, list)
        and isinstance(patch, list)
        and all(isinstance(each, Mapping) for each in patch)
    ):
        named = {each["name"]: each for each in patch if "name" in each}
        kept = [_merged(each, named.pop(each.get("name"), {})) for each in base]
        return kept + [each for each in patch if "name" not in each or each["name"] in named]
    return copy.deepcopy(patch)


def edited(template: Json, edit: Any) -> Json:
    if isinstance(edit, Mapping):
        whole = edit.keys() <= {"metadata", "spec"}
        return dict(_merged(template, edit if whole else {"spec": edit}))
    if edit is None:
        return template
    try:
        function = pkgutil.resolve_name(edit) if isinstance(edit, str) else edit
    except (ImportError, AttributeError, ValueError) as problem:
        raise SpecError(f"pod: the function {edit} cannot be found ({problem}).") from None
    try:
        template = dict(json.loads(json.dumps(function(template) or template)))
        main_container(template)
    except Exception as problem:
        raise SpecError(
            f"pod: its function failed: {type(problem).__name__}: {problem}."
        ) from problem
    return template


def main_container(template: Json) -> Json:
    containers: list[Json] = template["spec"]["containers"]
    return next(each for each in containers if each["name"] == "job")


def _failure_policy(spec: JobSpec) -> Json:
    """The pod says by its exit status whether to go on, unless it is given no time to."""

    def on_exit(action: str, operator: str, *codes: int) -> Json:
        codes_of = {"containerName": "job", "operator": operator, "values": sorted(codes)}
        return {"action": action, "onExitCodes": codes_of}

    if spec.node_count > 1:  # Failing the Job would delete the first pod, and its log with it.
        failed = on_exit("FailJob", "In", contract.FAILED, contract.STOPPED)
        return {"rules": [failed, on_exit("Ignore", "In", contract.GAVE_WAY)]}
    disrupted = [{"type": "DisruptionTarget", "status": "True"}]
    again = spec.retries and Reason.PREEMPTED in spec.retry_on
    rules = [
        on_exit("FailJob", "In", contract.FAILED),
        {"action": "Count" if again else "FailJob", "onPodConditions": disrupted},
        on_exit("FailJob", "NotIn", contract.AGAIN),
    ]
    return {"rules": rules}


def job_of(record: Record, pod: Json, settings: Settings, parcels: Mapping[str, str]) -> Json:
    """Suspended, until its Secrets exist. `parcels` has those, by the names of their files."""
    pod, spec = copy.deepcopy(pod), record.spec
    labels = {**OURS, JOB: record.id, **({"farside/group": record.group} if record.group else {})}
    pod["metadata"].setdefault("labels", {}).update(labels)
    next(v for v in pod["spec"]["volumes"] if v["name"] == "parcels")["projected"]["sources"] = [
        {
            "secret": {
                "name": name,
                "items": [{"key": file, "path": file} for file in parcels if parcels[file] == name],
            }
        }
        for name in dict.fromkeys(parcels.values())
    ]
    if settings.get("queue"):
        labels[QUEUE] = settings["queue"]
    if spec.node_count > 1:
        pod["spec"]["subdomain"] = job_name(record.id)
    about = {"farside/name": record.name}
    job: Json = {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": {"labels": labels, "annotations": about},
        "spec": {
            "suspend": True,
            "podFailurePolicy": _failure_policy(spec),
            "template": pod,
        },
    }
    if store_of(settings):  # Otherwise it stays until a client has fetched its ending.
        job["spec"]["ttlSecondsAfterFinished"] = int(settings.get("ttl", TTL))
    job = for_attempt(job, record, 1, {})
    if spec.after or record.parallel:  # Suspension would not hold it, since Kueue lifts that.
        job["spec"].update(completions=spec.node_count, parallelism=0)
    return job


def service_of(job: str) -> Json:
    """Headless: it names each pod of a job on several nodes as soon as that has an address."""
    spec = {"clusterIP": "None", "selector": {JOB: job}, "publishNotReadyAddresses": True}
    about = {"name": job_name(job), "labels": {**OURS, JOB: job}}
    return {"apiVersion": "v1", "kind": "Service", "metadata": about, "spec": spec}


def for_attempt(job: Json, record: Record, first: int, overrides: Options) -> Json:
    """Make a Job that of the attempts from `first` on."""
    job["metadata"]["name"] = job_name(record.id, first)
    container, left = main_container(job["spec"]["template"]), record.spec.retries + 1 - first
    variables: list[Json] = [{"name": "FARSIDE_FIRST", "value": json.dumps([first, overrides])}]
    nodes = record.spec.node_count
    if record.spec.retries or nodes > 1:  # Only an index's pods are told how many went before them.
        job["spec"].update(completionMode="Indexed", completions=nodes, parallelism=nodes)
        job["spec"]["backoffLimitPerIndex"] = left
        path = f"metadata.annotations['{FAILURES}']"
        variables += [{"name": "FARSIDE_FAILURES", "valueFrom": {"fieldRef": {"fieldPath": path}}}]
    else:
        job["spec"]["backoffLimit"] = 0
    container["env"] = _merged(container.get("env", []), variables)
    if "memory" in overrides:
        more = Resources(memory=overrides["memory"])
        for part, asked in amounts((1, None), (more.memory, more.max_memory)).items():
            container["resources"].setdefault(part, {}).update(
                {n: asked[n] for n in asked.keys() - {"cpu"}}
            )
    return job
