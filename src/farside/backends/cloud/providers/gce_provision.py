"""What a Google project needs once: a bucket, and the least role. The user's own is left alone."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from farside.backends.cloud.providers.base import ProvisionStep
from farside.backends.cloud.providers.google_api import ALREADY_EXISTS, NOT_FOUND, GoogleApi
from farside.backends.cloud.providers.translation import WORKER_ROLE, split_store

_PROJECTS = "cloudresourcemanager.projects"
_ACCOUNTS = "iam.projects.serviceAccounts"
_ROLES = "iam.projects.roles"
_RIGHTS = {"includedPermissions": ["compute.instances.delete", "secretmanager.versions.access"]}
_PRIVATE = {"uniformBucketLevelAccess": {"enabled": True}, "publicAccessPrevention": "enforced"}
_POLICY_VERSION = 3  # The one that has conditions.


def missing(api: GoogleApi, region: str, store: str, service_account: str) -> list[ProvisionStep]:
    """The steps that have yet to be taken, in order."""
    project = _GoogleProject(api, store, service_account)
    steps = list(project.bucket_steps(region))
    if service_account.startswith(f"{WORKER_ROLE}@"):
        steps += project.account_steps()
        steps += project.grant_steps()
    return steps


class _GoogleProject:
    """Finds what a project lacks for one store."""

    def __init__(self, api: GoogleApi, store: str, service_account: str) -> None:
        self._api = api
        self._store = store
        self._bucket, self._prefix = split_store(store)
        self._is_in_gcs = store.startswith("gs://")
        self._service_account = service_account
        self._path = f"projects/{api.project}"
        self._role = f"{self._path}/roles/farside"
        self._number = api.call(f"{_PROJECTS}.get", projectId=api.project)["projectNumber"]

    def _exists(self, method: str, **parameters: Any) -> bool:
        return bool(self._api.call(method, tolerate=[NOT_FOUND], **parameters))

    def _creation(self, what: str, method: str, **parameters: Any) -> ProvisionStep:
        apply = partial(self._api.call, method, tolerate=[ALREADY_EXISTS], **parameters)
        return ProvisionStep(f"Create {what}", parameters, apply)

    def bucket_steps(self, region: str) -> Iterator[ProvisionStep]:
        if self._is_in_gcs and not self._exists("storage.buckets.get", bucket=self._bucket):
            yield self._creation(
                f"gs://{self._bucket}",
                "storage.buckets.insert",
                project=self._api.project,
                body={"name": self._bucket, "location": region, "iamConfiguration": _PRIVATE},
            )

    def account_steps(self) -> Iterator[ProvisionStep]:
        account_path = f"{self._path}/serviceAccounts/{self._service_account}"
        if not self._exists(f"{_ACCOUNTS}.get", name=account_path):
            yield self._creation(
                self._service_account,
                f"{_ACCOUNTS}.create",
                name=self._path,
                body={"accountId": WORKER_ROLE},
            )
        if not self._exists(f"{_ROLES}.get", name=self._role):
            yield self._creation(
                self._role,
                f"{_ROLES}.create",
                parent=self._path,
                body={"roleId": "farside", "role": _RIGHTS},
            )

    def grant_steps(self) -> Iterator[ProvisionStep]:
        our_secrets = f'resource.name.startsWith("projects/{self._number}/secrets/farside-")'
        our_machines = 'resource.name.extract("/instances/{name}").startsWith("farside-")'
        yield from self._grant(
            "read farside's secrets and delete its machines",
            self._role,
            where=[our_secrets, our_machines],
        )
        if self._is_in_gcs:
            bucket_path = f"projects/_/buckets/{self._bucket}"
            the_bucket = f'resource.name == "{bucket_path}"'  # Listing is a right on that itself.
            our_objects = f'resource.name.startsWith("{bucket_path}/objects/{self._prefix}")'
            yield from self._grant(
                f"use {self._store}",
                "roles/storage.objectUser",
                where=[the_bucket, our_objects],
                bucket=self._bucket,
            )

    def _grant(
        self, purpose: str, role: str, *, where: Sequence[str], bucket: str | None = None
    ) -> Iterator[ProvisionStep]:
        """The step, if needed, that gives the account a role `where` any condition holds."""
        binding = {
            "role": role,
            "members": [f"serviceAccount:{self._service_account}"],
            "condition": {"title": "farside", "expression": " || ".join(where)},
        }
        if binding not in self._policy(bucket)["bindings"]:
            apply = partial(self._add_binding, bucket, binding)
            yield ProvisionStep(f"Let it {purpose}", binding, apply)

    def _policy(self, bucket: str | None) -> dict[str, Any]:
        """The IAM policy of a bucket, or else of the project."""
        if bucket:
            policy = self._api.call(
                "storage.buckets.getIamPolicy",
                tolerate=[NOT_FOUND],
                bucket=bucket,
                optionsRequestedPolicyVersion=_POLICY_VERSION,
            )
        else:
            policy = self._api.call(
                f"{_PROJECTS}.getIamPolicy",
                resource=self._api.project,
                body={"options": {"requestedPolicyVersion": _POLICY_VERSION}},
            )
        return {"bindings": [], **policy}

    def _add_binding(self, bucket: str | None, binding: dict[str, Any]) -> None:
        old = self._policy(bucket)  # Its etag keeps this from undoing another's change.
        others = [each for each in old["bindings"] if each != binding]
        new = {**old, "version": _POLICY_VERSION, "bindings": [*others, binding]}
        if bucket:
            self._api.call("storage.buckets.setIamPolicy", bucket=bucket, body=new)
        else:
            self._api.call(
                f"{_PROJECTS}.setIamPolicy", resource=self._api.project, body={"policy": new}
            )
