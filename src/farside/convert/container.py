"""A Kubernetes container, and the settings of its pod."""

from __future__ import annotations

import json
import re
import shlex
from typing import Any

from farside.config.yaml_file import Bare
from farside.convert.document import Part
from farside.convert.job_file import Draft
from farside.convert.resources import take_resources, take_size
from farside.model.status import Reason

# Each kind of volume: its scheme in `mounts`, and the key that names it.
_VOLUMES = {
    "persistentVolumeClaim": ("pvc://", "claimName"),
    "secret": ("secret://", "secretName"),
    "configMap": ("configmap://", "name"),
    "hostPath": ("", "path"),
}
_SOURCES = {"secret": "secret://", "configMap": "configmap://"}
_PATCHED = ("tolerations", "affinity", "runtimeClassName", "schedulerName", "hostAliases")


class _Variables:
    """Kubernetes fills in `$(NAME)` from the variables so far, and reads `$$` as `$`."""

    def __init__(self, draft: Draft, container: Part) -> None:
        self._draft, self._open_ended = draft, bool(container["envFrom"])
        self._values: dict[str, str | None] = {}  # None for one that only the cluster knows.
        sources = [
            scheme + each[f"{kind}Ref"]["name"].text()
            for each in container["envFrom"].items()
            for kind, scheme in _SOURCES.items()
            if each[f"{kind}Ref"] and not each["prefix"]
        ]
        for each in container["env"].items():
            name, origin = each["name"].text(), each["valueFrom"]
            self._values[name] = None if origin else self.filled(each["value"])
            found = [
                f"{name}={scheme}{key['name'].text()}/{key['key'].text()}"
                for kind, scheme in _SOURCES.items()
                if (key := origin[f"{kind}KeyRef"])
            ]
            if not origin:
                draft.set("env", {name: self._values[name]}, each)
            elif not found:
                draft.leave(each, f"{name} is left out; only Secrets and ConfigMaps can be read.")
            sources += found
        draft.setting("env_from", ",".join(sources), container["envFrom"] or container["env"])

    def filled(self, part: Part) -> str:
        def fill(found: re.Match[str]) -> str:
            if (name := found[1]) is None:
                return "$"
            if (value := self._values.get(name)) is not None:
                return value
            if name in self._values or (self._open_ended and re.fullmatch(r"[A-Z_0-9]+", name)):
                self._draft.leave(part, f"{found[0]} is not filled in; read it in the program.")
            return found[0]

        return re.sub(r"\$\$|\$\(([^)]*)\)", fill, part.text())


def _split(line: str) -> list[str]:
    try:
        return shlex.split(line)
    except ValueError:
        raise ValueError("has an open quote; write it as a list of words") from None


def _command(draft: Draft, container: Part, variables: _Variables) -> None:
    """Polyaxon also takes one string for either list."""
    command, args = container["command"], container["args"]
    if command.is_plain:
        words = [Part(word, command.path) for word in command.parsed(_split)]
    else:
        words = command.items()
    words += [args] * bool(args) if args.is_plain else args.items()
    draft.command = list(map(variables.filled, words))
    if not command:
        draft.leave(args, "an image's entry point is not run; if it has one, put it in front.")


def _mounts(draft: Draft, container: Part, volumes: Part) -> None:
    named = {str(volume["name"].value): volume for volume in volumes.items()}
    for mount in container["volumeMounts"].items():
        volume, path = named.get(str(mount["name"].value), Part(None)), mount["mountPath"].text()
        kind = next((kind for kind in _VOLUMES if volume[kind]), None)
        if path == "/dev/shm" and volume["emptyDir"]["medium"].says("Memory"):
            take_size(draft, "shm", volume["emptyDir"]["sizeLimit"])
        elif kind and not mount["subPathExpr"]:
            scheme, key = _VOLUMES[kind]
            source = f"{scheme}{volume[kind][key].text()}/{mount['subPath'].text()}"
            locked = [each["readOnly"].text().lower() for each in (mount, volume[kind])]
            draft.set(
                "mounts", {path: source.removesuffix("/") + ":ro" * ("true" in locked)}, mount
            )
        else:
            draft.leave(mount, f"left out, so nothing is mounted at {path}.")
            continue
        mount["name"].skip()
        volume["name"].skip()


def _typed(part: Part) -> Any:
    if isinstance(part.value, dict):
        return {key: _typed(each) for key, each in part.entries().items()}
    if isinstance(part.value, list):
        return list(map(_typed, part.items()))
    part.skip()
    exact = isinstance(part.value, Bare) and re.fullmatch(
        r"true|false|0|-?[1-9]\d{,18}", part.value
    )
    return json.loads(part.value) if exact else part.value


def _placing(draft: Draft, container: Part, pod: Part) -> None:
    selector, logins = pod["nodeSelector"], pod["imagePullSecrets"]
    pairs = (f"{key}={part.text()}" for key, part in selector.entries().items())
    draft.setting("node_selector", ",".join(pairs), selector)
    names = ((each if each.is_plain else each["name"]).text() for each in logins.items())
    draft.setting("pull_secrets", ",".join(names), logins)
    for name, part in {
        "pull_policy": container["imagePullPolicy"],
        "service_account": pod["serviceAccountName"],
        "priority_class": pod["priorityClassName"],
        "grace": pod["terminationGracePeriodSeconds"],
        "user": container["securityContext"]["runAsUser"] or pod["securityContext"]["runAsUser"],
    }.items():
        draft.setting(name, part.text(), part)
    if patch := {key: _typed(pod[key]) for key in _PATCHED if pod[key]}:
        draft.setting("pod", json.dumps(patch), pod)
    pod["restartPolicy"].says("Never")


def take_container(draft: Draft, container: Part, pod: Part, volumes: Part) -> None:
    """`pod` has a pod's own settings, such as `nodeSelector`."""
    draft.take("name", container["name"])
    draft.take("image", container["image"])
    _command(draft, container, _Variables(draft, container))
    take_resources(draft, container["resources"], pod["nodeSelector"])
    _mounts(draft, container, volumes)
    _placing(draft, container, pod)
    for port in container["ports"].items():
        if not port["protocol"] or port["protocol"].says("TCP"):
            draft.set("ports", [port["containerPort"].text()], port)
    draft.leave(container["workingDir"], "left out; a job runs in a copy of your project.")


def take_retries(draft: Draft, count: Part) -> None:
    """Kubernetes tries again after any failure but its deadline."""
    if count and not count.says("0"):
        draft.take("retries", count)
        reasons = [each.value for each in Reason if each not in (Reason.TIMEOUT, Reason.SETUP)]
        draft.set("retry_on", reasons, count)


def take_target(draft: Draft, namespace: Part) -> None:
    """Any target will do, unless the job names something of a cluster's."""
    mounted = any("://" in source for source in draft.options.get("mounts", {}).values())
    if namespace:
        draft.set("on", f"k8s:///{namespace.text()}", namespace)
    elif mounted or draft.options.keys() & {"kubernetes", "tpus", "connections"}:
        draft.set("on", "k8s", namespace)
