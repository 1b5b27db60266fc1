"""What a Google project needs once: a bucket, and the least role. The user's own is left alone."""

from functools import partial
from typing import Any

from farside.backends.cloud.providers.base import WORKER, Step

_PROJECTS, _ACCOUNTS = "cloudresourcemanager.projects", "iam.projects.serviceAccounts"
_RIGHTS = {"includedPermissions": ["compute.instances.delete", "secretmanager.versions.access"]}
_PRIVATE = {"uniformBucketLevelAccess": {"enabled": True}, "publicAccessPrevention": "enforced"}


def missing(cloud: Any, store: str) -> list[Step]:
    def create(what: str, method: str, **sent: Any) -> None:
        steps.append(Step(f"Create {what}", sent, partial(cloud.call, method, 409, **sent)))

    def grant(what: str, bucket: str, role: str, *either: str) -> None:
        rule = {"title": "farside", "expression": " || ".join(f"resource.name{e}" for e in either)}
        binding = {"role": role, "members": [f"serviceAccount:{cloud.account}"], "condition": rule}
        if binding not in _policy(cloud, bucket)["bindings"]:
            steps.append(Step(f"Let it {what}", binding, partial(_grant, cloud, bucket, binding)))

    project, steps = f"projects/{cloud.project}", list[Step]()
    number = cloud.call(f"{_PROJECTS}.get", projectId=cloud.project)["projectNumber"]
    bucket, _, prefix = f"{store.partition('://')[2].rstrip('/')}/".partition("/")
    if store.startswith("gs://") and not cloud.call("storage.buckets.get", 404, bucket=bucket):
        body = {"name": bucket, "location": cloud.regions[0], "iamConfiguration": _PRIVATE}
        create(f"gs://{bucket}", "storage.buckets.insert", project=cloud.project, body=body)
    if not cloud.account.startswith(f"{WORKER}@"):
        return steps
    if not cloud.call(f"{_ACCOUNTS}.get", 404, name=f"{project}/serviceAccounts/{cloud.account}"):
        create(cloud.account, f"{_ACCOUNTS}.create", name=project, body={"accountId": WORKER})
    if not cloud.call("iam.projects.roles.get", 404, name=(role := f"{project}/roles/farside")):
        body = {"roleId": "farside", "role": _RIGHTS}
        create(role, "iam.projects.roles.create", parent=project, body=body)
    secrets = f'.startsWith("projects/{number}/secrets/farside-")'
    machines = '.extract("/instances/{name}").startsWith("farside-")'
    grant("read farside's secrets and delete its machines", "", role, secrets, machines)
    if store.startswith("gs://"):
        name = f"projects/_/buckets/{bucket}"  # Listing is a right on the bucket itself.
        either = f' == "{name}"', f'.startsWith("{name}/objects/{prefix}")'
        grant(f"use {store}", bucket, "roles/storage.objectUser", *either)
    return steps


def _policy(cloud: Any, bucket: str) -> dict[str, Any]:
    """A bucket's, or else the project's, in the version that has conditions."""
    if bucket:
        asked: dict[str, Any] = {"bucket": bucket, "optionsRequestedPolicyVersion": 3}
        return {"bindings": [], **cloud.call("storage.buckets.getIamPolicy", 404, **asked)}
    asked = {"resource": cloud.project, "body": {"options": {"requestedPolicyVersion": 3}}}
    return {"bindings": [], **cloud.call(f"{_PROJECTS}.getIamPolicy", **asked)}


def _grant(cloud: Any, bucket: str, binding: dict[str, Any]) -> None:
    old = _policy(cloud, bucket)  # Its etag keeps this from undoing another's change.
    new = {**old, "version": 3, "bindings": [*filter(binding.__ne__, old["bindings"]), binding]}
    if bucket:
        cloud.call("storage.buckets.setIamPolicy", bucket=bucket, body=new)
    else:
        cloud.call(f"{_PROJECTS}.setIamPolicy", resource=cloud.project, body={"policy": new})
