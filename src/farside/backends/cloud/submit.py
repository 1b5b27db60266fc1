"""Checks that a cloud can run a job, and stores all that the job's machine will need."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from farside.backends.api import Say
from farside.backends.cloud.discovery import register
from farside.backends.cloud.launch_request import runtime_bundle_in_store, store_runtime_bundle
from farside.backends.cloud.node.bucket_queue import JobSecrets, WorkItem
from farside.backends.cloud.providers.base import Provider
from farside.backends.cloud.reconciler import DRAFT
from farside.backends.cloud.settings import CloudSettings
from farside.backends.cloud.user_data import has_login, public_indexes
from farside.backends.host.agent_backend import check_gpu_options
from farside.backends.host.local import refuse_container_options
from farside.backends.sync.node.artifacts import ArtifactUploader, artifacts_of, verified
from farside.model import policy
from farside.model.environment import IndexOptions
from farside.model.errors import Unsatisfiable
from farside.model.record import Record
from farside.model.spec import JobSpec
from farside.node.runner.launch import SubmitContext, outer_environment
from farside.node.staging.uv import usual_index
from farside.pack.indexes import user_indexes
from farside.state.files import write_whole

_USUAL_UMASK = 0o022


def _refusal(option: str, reason: str) -> Unsatisfiable:
    return Unsatisfiable(f"`{option}` cannot be honoured: {reason}.")


def check_options(spec: JobSpec, provider: Provider) -> None:
    """Refuse, by name, an option that no machine of a provider's can honour."""
    check_gpu_options(spec)
    if spec.tpus:
        raise _refusal("tpus", "farside rents none; use on='k8s'")
    if spec.connections:
        raise _refusal(
            "connections", "a rented machine reaches buckets by its role; drop it, or use `secrets`"
        )
    if spec.ports:
        raise _refusal(
            "ports", "farside opens no port on a rented machine, and cannot forward one; drop it"
        )
    if spec.debug:
        raise _refusal("debug", "no debugger can reach a rented machine; drop it")
    if spec.node_count > 1:
        raise _refusal("nodes", "a job has one rented machine; ask for a larger one")
    if not spec.image:
        refuse_container_options(spec, "shm")
    if not provider.has_secret_store:
        _check_needs_no_secret(spec, provider.title)


def _check_needs_no_secret(spec: JobSpec, cloud: str) -> None:
    if spec.secrets:
        raise _refusal("secrets", f"{cloud} has no secret store; drop it")
    if spec.notify:
        raise _refusal("notify", f"{cloud} has no secret store for its URLs; drop it")
    if _any_has_login(_indexes_of(outer_environment())):
        raise Unsatisfiable(
            f"The URL of one of your package indexes has a login, and {cloud} has no secret store "
            "for that; use an index that needs none."
        )


def _indexes_of(environment: Mapping[str, str]) -> IndexOptions:
    return [*usual_index(), *user_indexes(environment)]


def _any_has_login(indexes: IndexOptions) -> bool:
    return any(has_login(url) for _, url in indexes)


def bare_work_item(
    job: Record, settings: CloudSettings, environment: Mapping[str, str]
) -> WorkItem:
    """A job's first attempt without its files, which is enough to plan its machine."""
    indexes = _indexes_of(environment)
    has_secrets = job.spec.secrets or job.spec.notify or _any_has_login(indexes)
    notice = settings.provider.spot_notice if job.spec.spot else math.inf
    return WorkItem(
        record=job.to_json(),
        stored_artifacts=(),
        sent={},
        indexes=public_indexes(indexes),
        secret=job.id if has_secrets else None,
        umask=_USUAL_UMASK,
        terminals={},
        grace=policy.grace(job.spec, settings.values.get("grace"), notice),
    )


def store_drafts(
    jobs: Sequence[Record], settings: CloudSettings, submit_context: SubmitContext, progress: Say
) -> None:
    """Put farside and the jobs' files in the bucket, and their secrets in the cloud's store.

    Each job's folder gets the draft of its work item. Nothing is queued.
    """
    home = settings.home
    bucket = settings.bucket
    environment = submit_context.environment
    artifacts = artifacts_of(home, jobs, progress)
    store_runtime_bundle(bucket)
    uploader = ArtifactUploader(bucket, progress)
    shared_artifacts = uploader.upload(verified(home, artifacts.shared))
    template = bare_work_item(jobs[0], settings, environment)
    secrets = JobSecrets(
        variables={name: environment[name] for name in jobs[0].spec.secrets},
        indexes=_indexes_of(environment),
        recipients=submit_context.recipients,
    )
    for job in jobs:
        work_item = template._replace(
            record=job.to_json(),
            stored_artifacts=[*shared_artifacts, *uploader.upload_own(home, job)],
            sent=artifacts.sent,
            secret=job.id if template.secret else None,
            umask=submit_context.umask,
            terminals=submit_context.terminals,
        )
        uploader.record_needs(job.id, work_item.stored_artifacts, runtime_bundle_in_store())
        register(job, settings, has_secret=bool(work_item.secret))
        home.mark_remote(job.id)
        # The draft comes first, so that `release` finds the secret of a submit that is cut off.
        write_whole(home.job(job.id) / DRAFT, [work_item.to_bytes()])
        if work_item.secret:
            settings.provider.put_secret(work_item.secret, secrets.to_text())
