"""What a pod, a Job and their events say, in farside's words."""

from __future__ import annotations

import datetime
import re
from collections.abc import Sequence
from typing import Union

from farside.backends.kubernetes.api import Json
from farside.backends.kubernetes.manifest import QUEUE
from farside.backends.kubernetes.node import contract
from farside.backends.kubernetes.quantities import parse_quantity
from farside.model import endings
from farside.model.presence import Waiting
from farside.model.resources import Resources
from farside.model.status import Status
from farside.model.units import count_of, format_size

Diagnosis = Union[Waiting, Status]

SCALE_UP = 30.0  # Seconds in which an autoscaler would have answered for a pod.
_PULLS = 6  # How often a registry's passing fault may recur, which takes about five minutes.
_STARTING = 300.0  # Seconds for which a container that cannot be created is waited for.
_MOUNTING = 15.0  # Seconds for a Secret that is being created to appear.
_NEVER_PULLED = (
    r"(?i)not found|manifest unknown|denied|unauthorized|forbidden|no match for platform|"
    r"does not exist|no such host"
)
_PASSING = (
    r"(?i)unschedulable|not-ready|unreachable|pressure|unbound|no nodes available|disrupt|"
    r"ToBeDeleted|uninitialized|startup"
)
_MISSING = r"not found|couldn't find key|non-existent"
_REFUSAL = r"is forbidden|is invalid|denied the request"
# A server that is busy, or has just started, refuses in the same form.
_NOT_NOW = (
    r"(?i)internal error|timeout|status unknown for quota|failed calling|try again|not yet ready|"
    r"cannot create resource"
)
_COMBINED = "(combined from similar events): "  # From the tenth in ten minutes.
_WAYS_OUT = {
    "PreemptionByScheduler": "its pod made way for one of higher priority",
    "EvictionByEvictionAPI": "its pod was evicted, as when a node is drained",
    "DeletionByTaintManager": "its node stopped answering, or was tainted",
    "DeletionByPodGC": "its node is gone",
}
SUSPENDED = endings.preempted("its Job was suspended, as when Kueue gives its place away")
DELETED = endings.preempted("its pod was deleted by someone else")


def _sentence(said: str, most: int = 500) -> str:
    return " ".join(said.split())[:most].rstrip(".")


def condition(thing: Json, kind: str, status: str = "True") -> Json | None:
    conditions = thing.get("status", {}).get("conditions", ())
    return next((c for c in conditions if (c["type"], c["status"]) == (kind, status)), None)


def state_of(pod: Json, container: str, kind: str) -> Json | None:
    """What is known of a container that is `waiting`, `running` or `terminated`."""
    status = pod["status"]
    every = (*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ()))
    return next((each["state"].get(kind) for each in every if each["name"] == container), None)


def is_over(pod: Json) -> bool:
    return pod["status"].get("phase") in ("Succeeded", "Failed") or bool(
        state_of(pod, "job", "terminated")
    )


def is_cut_off(pod: Json) -> bool:
    """Whether its node has stopped answering: the control plane then changes only this."""
    return bool(condition(pod, "Ready", "False") and condition(pod, "ContainersReady"))


def age_of(pod: Json, now: float) -> float:
    """Since its last change of condition."""
    times = [c.get("lastTransitionTime") or "" for c in pod["status"].get("conditions", ())]
    last = max([pod["metadata"]["creationTimestamp"], *times]).replace("Z", "+00:00")
    return now - datetime.datetime.fromisoformat(last).timestamp()


def _latest(events: Sequence[Json], *reasons: str) -> str:
    def when(event: Json) -> str:
        return str(event.get("lastTimestamp") or event.get("eventTime") or "")

    found = sorted((event for event in events if event.get("reason") in reasons), key=when)
    return _sentence(found[-1].get("message", "").removeprefix(_COMBINED), 2000) if found else ""


def of_pending(
    pod: Json, events: Sequence[Json], age: float, wanted: Resources, autoscaling: bool | None
) -> Diagnosis | None:
    """None if it is simply starting. `age` is for how long it has stood as it does."""
    if unplaced := condition(pod, "PodScheduled", "False"):
        return _unscheduled(
            _sentence(unplaced.get("message", "")), events, age, wanted, autoscaling
        )
    if not pod["spec"].get("nodeName"):
        return Waiting("Waiting for the scheduler.")
    for container in (*pod["spec"].get("initContainers", ()), *pod["spec"]["containers"]):
        waiting = state_of(pod, container["name"], "waiting") or {}
        reason, said = waiting.get("reason", ""), _sentence(waiting.get("message", ""))
        if "Image" in reason:
            return _not_pulled(container["image"], reason, said, events)
        if reason.startswith(("CreateContainer", "RunContainer")):
            lasting = re.search(f"{_MISSING}|runAsNonRoot|no such file", said) or age > _STARTING
            return _not_started(said) if lasting else Waiting(f"Its pod cannot start yet: {said}.")
    if state_of(pod, "fetch", "running"):
        return Waiting("Fetching its inputs.")
    if pulling := _latest(events, "Pulling", "Pulled"):  # Then its volumes are mounted by now.
        return Waiting(f"{pulling}.") if pulling.startswith("Pulling") else None
    if said := _latest(events, "FailedMount", "FailedAttachVolume", "FailedCreatePodSandBox"):
        missing = re.search(r'(secret|configmap) ".*" not found|non-existent', said)
        if missing and age > _MOUNTING * ("farside-" in said):
            return _not_started(said.rpartition(" : ")[2])
        return Waiting(f"Its pod cannot start yet: {said}.")
    return None


def _not_pulled(image: str, reason: str, said: str, events: Sequence[Json]) -> Diagnosis:
    failures = [event for event in events if "Failed to pull" in event.get("message", "")]
    said = _latest(failures, "Failed") or said
    cause = f"The image {image} could not be pulled: {said.rpartition(': ')[2]}"
    passing = reason in ("ErrImagePull", "ImagePullBackOff") and not re.search(_NEVER_PULLED, said)
    if passing and sum(event.get("count") or 1 for event in failures) < _PULLS:
        return Waiting(f"{cause}. Trying again.")
    return endings.not_set_up(f"{cause}. Check its name, and the target's `pull_secrets`.")


def _not_started(said: str) -> Status:
    if re.search(r"executable file not found|exec: .* no such file", said):
        return endings.not_set_up(
            "Its image has no python3, which a pod needs to run farside; choose another image, or "
            "name its Python in the target's `python`."
        )
    missing = re.search(_MISSING, said)
    cure = "; create it in the namespace, or correct its name" * bool(missing)
    return endings.not_set_up(f"Its pod could not start: {said}{cure}.")


def _unscheduled(
    said: str, events: Sequence[Json], age: float, wanted: Resources, autoscaling: bool | None
) -> Diagnosis:
    why, _, preemption = said.partition(" preemption: ")
    why = re.sub(r",? no new claims to deallocate,?", "", why).rstrip(". ")
    needs = [count_of(wanted.cpus or 1, "CPU"), f"{format_size(wanted.memory or 0)} of memory"]
    needs += [" or ".join(ask.describe() for ask in wanted.gpus)] * bool(wanted.gpus)
    asked = f"{', '.join(needs[:-1])} and {needs[-1]}"
    if missing := re.search(r'persistentvolumeclaim ".*?" not found', why):
        return _not_started(missing[0])
    if growing := _latest(events, "TriggeredScaleUp", "Nominated"):
        return Waiting(f"Waiting for a new node with {asked}: {growing}.")
    # Freeing a node would not help on any of them.
    futile = re.fullmatch(
        r"0/(\d+) nodes are available: \1 Preemption is not helpful.*", preemption
    )
    later = re.search(r"max .*(size|limit)|backoff", _latest(events, "NotTriggerScaleUp"))
    patience = SCALE_UP if autoscaling is None else float("inf") if autoscaling else 0
    cure = "Ask for less" if "Insufficient" in why else "Check `gpus`, `node_selector` and taints"
    if futile and not later and not re.search(_PASSING, why) and age >= patience:
        return endings.not_set_up(
            f"No node can ever take {asked} ({why}). {cure}; or if the cluster is slow to add "
            "nodes, set the target's `autoscaling`."
        )
    return Waiting(f"Waiting for a node with {asked}; the scheduler says {why}.")


def of_podless(job: Json, events: Sequence[Json]) -> Diagnosis:
    """For a Job that should have a pod by now."""
    if job["spec"].get("suspend"):
        queue = job["metadata"]["labels"].get(QUEUE)
        admission = f"Waiting to be admitted from the queue {queue}."
        return Waiting(admission if queue else "Its Job was suspended by someone else.")
    if not (said := _latest(events, "FailedCreate")):
        again = job.get("status", {}).get("failed")
        return Waiting(f"Waiting for Kubernetes to create {'another' if again else 'its'} pod.")
    lasting = re.search(_REFUSAL, said) and not re.search(_NOT_NOW, said)
    said = re.sub(r'^Error creating: (pods? ".*?" is forbidden: )?', "", said)
    if quota := re.match(r"exceeded quota: (.*?), requested: (.*), used: .*, limited: (.*)", said):
        asked, allowed = (
            dict(pair.split("=") for pair in part.split(",")) for part in quota.groups()[1:]
        )
        if all(parse_quantity(asked[name]) <= parse_quantity(allowed[name]) for name in asked):
            return Waiting(f"Waiting for room in the namespace's quota ({said}).")
        return endings.not_set_up(f"It asks for more than the namespace's whole quota ({said}).")
    if lasting:
        return endings.not_set_up(f"The cluster refuses its pod: {said}.")
    return Waiting(f"Its pod cannot be created yet: {said}.")


def of_dead(pod: Json, wanted: Resources) -> Status:
    """For a pod that has ended, or gone, without an ending of the job's own."""
    status, limit = pod["status"], wanted.memory_limit or wanted.memory or 0
    reason, said = status.get("reason", ""), _sentence(status.get("message", ""))
    disrupted = condition(pod, "DisruptionTarget") or {}
    main, init = (state_of(pod, name, "terminated") or {} for name in ("job", "fetch"))
    if reason == "DeadlineExceeded":
        return endings.out_of_time("Stopped at its pod's deadline, `activeDeadlineSeconds`.")
    if reason == "Evicted" and re.search(r"(?i)exceed(s|ed) .*limit|emptydir", said):
        return endings.lost(f"Evicted for the disk that it used ({said}); raise `disk`.")
    if disrupted or reason:
        how = _WAYS_OUT.get(disrupted.get("reason", ""))
        return endings.preempted(
            how or f"its node ended its pod ({said or _sentence(disrupted.get('message', reason))})"
        )
    if pod["metadata"].get("deletionTimestamp"):
        return DELETED
    if init.get("reason") == "OOMKilled":
        return endings.not_set_up("Fetching its inputs ran out of memory; raise `init_memory`.")
    if main.get("reason") == "OOMKilled":
        return endings.out_of_memory(limit, limit)
    dead = init if init.get("exitCode") else main
    if dead.get("reason") in ("StartError", "ContainerCannotRun"):
        return _not_started(_sentence(dead.get("message", "")))
    if dead.get("exitCode") in (contract.STOPPED, contract.AGAIN):
        return endings.preempted()
    last = _sentence(dead.get("message", "").strip().rpartition("\n")[2])
    if last.startswith(("The image has", "exec ")):
        return endings.not_set_up(f"Its pod could not start: {last}.")
    cause = f": {last}" if last and not last.startswith("{") else ""
    return endings.lost(f"Its pod ended with status {dead.get('exitCode')}, and no ending{cause}.")


def failure_of(job: Json) -> Json | None:
    return condition(job, "Failed") or condition(job, "FailureTarget") or condition(job, "Complete")


def of_deleter(job: Json | None) -> Status | None:
    """For a pod that was deleted: the ending, if that came through its Job."""
    if not job:
        return endings.lost(
            "Its Kubernetes Job is gone: it was deleted by someone else before it had an ending."
        )
    if (failure_of(job) or {}).get("reason") == "DeadlineExceeded":
        return endings.out_of_time("Stopped at its Job's deadline, `activeDeadlineSeconds`.")
    return SUSPENDED if job["spec"].get("suspend") else None


def of_vanished(job: Json | None) -> Status:
    """For an attempt whose pod is gone. Its Job may remember why."""
    if ending := of_deleter(job):
        return ending
    failure = failure_of(job or {}) or {}
    said = failure.get("message", "")
    if f"exit code {contract.STOPPED}" in said:
        return DELETED
    if failure.get("type") == "Complete" or f"exit code {contract.FAILED} " in said:
        return endings.lost(
            "It ended, but its pod was deleted before that was fetched; a `store` keeps it."
        )
    return endings.preempted(
        "its pod was evicted" + " or deleted" * ("DisruptionTarget" not in said)
    )
