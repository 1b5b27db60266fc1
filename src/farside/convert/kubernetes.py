"""A Kubernetes container, alone or in a manifest: a Pod, a Job, or whatever has a pod template."""

from __future__ import annotations

import re

from farside.backends.kubernetes.manifest import QUEUE
from farside.convert.container import take_container, take_retries, take_target
from farside.convert.document import Part
from farside.convert.job_file import Draft

_WAY_DOWN = ("spec", "jobTemplate", "template")
_OF_A_RANK = r"MASTER_(ADDR|PORT)|(NODE_|LOCAL_)?RANK|WORLD_SIZE|TF_CONFIG|PET_(MASTER|N[NO])\w+"
_OF_A_CONTAINER = ("image", "resources")


def _levels(document: Part) -> list[Part]:
    """From the document down to what has the containers."""
    below = next((document[key] for key in _WAY_DOWN if key in document), None)
    return [document, *([] if below is None or "containers" in document else _levels(below))]


def fits(document: Part) -> bool:
    alone = "kind" not in document and any(key in document for key in _OF_A_CONTAINER)
    return alone or "container" in document or "containers" in _levels(document)[-1]


def _job(draft: Draft, spec: Part) -> None:
    take_retries(draft, spec["backoffLimit"])
    if not spec["backoffLimit"]:
        draft.note("A Job is retried 6 times by default; for that, set `retries` and `retry_on`.")
    if deadline := spec["activeDeadlineSeconds"]:
        draft.take("timeout", deadline)
        draft.leave(deadline, "timeout counts each attempt's running time, not the whole Job's.")
    count, together = spec["completions"], spec["parallelism"]
    several = count and not count.says("1") and count.value == together.value
    if several and spec["completionMode"].says("Indexed"):
        draft.take("nodes", count)
        draft.leave(together, "write $NODE_RANK for JOB_COMPLETION_INDEX, in the command too.")
        env = draft.options.get("env", {})
        for name in [name for name in env if re.fullmatch(_OF_A_RANK, name)]:
            del env[name]
            draft.note(f"{name}: left out; farside sets it.")
    together.says("1")
    spec["completionMode"].says("NonIndexed")
    spec["suspend"].says("false")
    draft.setting("ttl", spec["ttlSecondsAfterFinished"].text(), spec["ttlSecondsAfterFinished"])


def convert(document: Part) -> Draft:
    levels, kind = _levels(document), document["kind"].text()
    pod, metadata = levels[-1], document["metadata"]
    if "containers" in pod:
        if not (containers := pod["containers"].items()):
            raise pod["containers"].wrong("is empty; it needs the container to run")
        container = containers[0]
    else:
        container = document.inside("container")
    draft = Draft(f"a Kubernetes {kind if kind.isalpha() else 'container'}")
    document["apiVersion"].skip()
    take_container(draft, container, pod, pod["volumes"])
    for other in pod["containers"].items()[1:]:
        draft.leave(other, "left out; a job has one container, and the first was taken.")
    draft.take("timeout", pod["activeDeadlineSeconds"])
    if kind in ("Job", "CronJob") and len(levels) > 2:
        _job(draft, levels[-3])
    draft.take("name", metadata["name"] or metadata["generateName"])
    for key, label in metadata["labels"].entries().items():
        if key == QUEUE:
            draft.setting("queue", label.text(), label)
        else:
            draft.set("labels", {key: label.text()}, label)
    take_target(draft, metadata["namespace"])
    return draft
