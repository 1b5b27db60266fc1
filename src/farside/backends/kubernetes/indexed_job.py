"""The pods of a job on several nodes: an Indexed Job, of which the first pod speaks for all."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import replace

from farside.backends.kubernetes import diagnosis
from farside.backends.kubernetes.api import Json
from farside.backends.kubernetes.diagnosis import Diagnosis, is_over, state_of
from farside.backends.kubernetes.node import contract
from farside.model import endings
from farside.model.presence import Waiting
from farside.model.status import Status
from farside.state.files import json_lines

_INDEX = "batch.kubernetes.io/job-completion-index"


def node_of(pod: Json) -> int:
    return int(pod["metadata"].get("annotations", {}).get(_INDEX, 0))


def _exit(pod: Json) -> Json:
    return state_of(pod, "job", "terminated") or {}


def gave_way(pod: Json) -> bool:
    """Such a pod has used up no attempt, and the cluster makes another."""
    return _exit(pod).get("exitCode") == contract.GAVE_WAY


def is_spent(job: Json, node: int) -> bool:
    """Whether the Job will make no more pods for a node."""
    status = job.get("status", {})
    listed = f"{status.get('completedIndexes', '')},{status.get('failedIndexes', '')}"
    spans = re.findall(r"(\d+)(?:-(\d+))?", listed)
    return any(int(low) <= node <= int(high or low) for low, high in spans)


def _absent(node: int, ending: Status) -> Status:
    return replace(ending, message=f"Node {node} could not take part. {ending.message}")


def _of_node(node: int, found: Diagnosis) -> Diagnosis:
    if isinstance(found, Waiting):
        return Waiting(f"Node {node}: {found.why}")
    return _absent(node, found)


def failure_among(pods: Sequence[Json]) -> Status | None:
    """The last words of a pod other than the first that could not be set up."""
    for pod in pods:
        if node_of(pod) and _exit(pod).get("exitCode") == contract.FAILED:
            said = json_lines(_exit(pod).get("message", "").encode())
            events = (e for told in said for each in told.get("events", {}).values() for e in each)
            endings_told = (
                Status.from_json(event["status"]) for event in events if "status" in event
            )
            return _absent(node_of(pod), next(endings_told, endings.not_set_up("Its pod failed.")))
    return None


def of_others(
    nodes: int,
    pods: Sequence[Json],
    job: Callable[[], Json | None],
    of_pending: Callable[[Json], Diagnosis | None],
    events: Callable[[Json], Sequence[Json]],
) -> Diagnosis | None:
    """What the first pod waits for. An ending goes before any reason to wait."""
    live, found = {node_of(pod): pod for pod in pods if not (is_over(pod) or pod.get("gone"))}, []
    for node, pod in sorted(live.items()):
        if node and not state_of(pod, "job", "running") and (finding := of_pending(pod)):
            found.append(_of_node(node, finding))
    if (missing := [n for n in range(1, nodes) if n not in live]) and (known := job()):
        spent = [node for node in missing if is_spent(known, node)]
        found += [_of_node(node, endings.lost("Its pods have all ended.")) for node in spent]
        found.append(_of_node(missing[0], diagnosis.of_podless(known, events(known))))
    return min(found, key=lambda finding: isinstance(finding, Waiting), default=None)
