"""Where a `registry` setting leads. In ECR and Artifact Registry, the repository is created."""

from __future__ import annotations

import contextlib
import os
import re
import time
from collections.abc import Iterator
from http import HTTPStatus
from typing import Any

from farside.images.auth import ECR_HOST, GAR_HOST, ecr_client, google_session
from farside.images.reference import Reference
from farside.model.errors import SpecError, TargetError

_DEFAULT_NAME = "farside"
# `ecr`, `ecr:NAME`, `gar` or `gar:LOCATION`. In ecr:5000/train, that is a host and its port.
_SHORT_FORM = r"(?P<cloud>ecr|gar)(?::(?![0-9]+/)(?P<detail>.+))?"

_GAR_ENDPOINT = "https://artifactregistry.googleapis.com"
_GAR_ENDPOINT_VARIABLE = "CLOUDSDK_API_ENDPOINT_OVERRIDES_ARTIFACTREGISTRY"
# The project example.org:lab is written example.org/lab.
_GAR_PATH = r"(?P<project>[^/]*\.[^/]*/[^/]+|[^/.]+)/(?P<repository>[^/]+)/.+"
_GAR_TIMEOUT = 120  # Seconds for Google to create a repository.
_GAR_POLL_INTERVAL = 0.5
_ALREADY_EXISTS = 6  # The code of an operation's error.


def ensure_repository(setting: str) -> Reference:
    """The repository that a setting names, ready to be pushed to. Safe to repeat.

    Failing to create it is an error only if it is known to be missing: whoever may push, perhaps
    with a login of Docker's alone, need not have the right to do anything else.
    """
    reference = Reference.parse(_full_name(setting))
    if ecr := ECR_HOST.fullmatch(reference.host):
        _create_in_ecr(reference, account=ecr["account"], region=ecr["region"])
    elif gar := GAR_HOST.fullmatch(reference.host):
        _create_in_gar(reference, location=gar["location"])
    return reference


def _full_name(setting: str) -> str:
    """A setting as HOST/NAME. A short form stands for a repository of the user's own account."""
    if short := re.fullmatch(_SHORT_FORM, setting):
        if short["cloud"] == "ecr":
            return _own_ecr_name(name=short["detail"] or _DEFAULT_NAME)
        return _own_gar_name(location=short["detail"])
    if "/" not in setting:
        raise SpecError(f"registry: write a host and a name, such as {setting}/train.")
    return setting


def _own_ecr_name(name: str) -> str:
    with ecr_client() as client:
        endpoint = client.get_authorization_token()["authorizationData"][0]["proxyEndpoint"]
    return f"{endpoint.removeprefix('https://')}/{name}"


def _own_gar_name(location: str | None) -> str:
    location = location or os.getenv("CLOUDSDK_ARTIFACTS_LOCATION") or "us"
    host = f"{location}-docker.pkg.dev"
    if not GAR_HOST.fullmatch(host):
        raise SpecError(f"registry: {location!r} is not a location; write one like gar:us-east1.")
    with google_session() as (_, project):
        if not project:
            raise TargetError("Google's credentials name no project; set GOOGLE_CLOUD_PROJECT.")
        return f"{host}/{project.replace(':', '/')}/{_DEFAULT_NAME}/{_DEFAULT_NAME}"


class _Creation:
    """What an attempt to create a repository has learned so far."""

    is_known_missing = False


@contextlib.contextmanager
def _creating(reference: Reference) -> Iterator[_Creation]:
    """Ignore a failure, unless the block has found that the repository is missing."""
    creation = _Creation()
    try:
        yield creation
    except TargetError as error:
        if creation.is_known_missing:
            raise TargetError(
                f"The repository of {reference} could not be created. {error}"
            ) from error


def _create_in_ecr(reference: Reference, account: str, region: str) -> None:
    name = reference.repository
    with _creating(reference) as creation, ecr_client(region) as client:
        errors = client.exceptions
        try:
            client.describe_repositories(registryId=account, repositoryNames=[name])
        except errors.ClientError as error:
            creation.is_known_missing = isinstance(error, errors.RepositoryNotFoundException)
            with contextlib.suppress(errors.RepositoryAlreadyExistsException):
                client.create_repository(registryId=account, repositoryName=name)


def _create_in_gar(reference: Reference, location: str) -> None:
    parts = re.fullmatch(_GAR_PATH, reference.repository)
    if not parts:
        raise SpecError(
            f"registry: write {reference.host}/PROJECT/REPOSITORY/NAME, with all three parts."
        )
    project = parts["project"].replace("/", ":")
    name = parts["repository"]
    endpoint = os.getenv(_GAR_ENDPOINT_VARIABLE) or _GAR_ENDPOINT
    api = f"{endpoint.rstrip('/')}/v1"
    repositories = f"{api}/projects/{project}/locations/{location}/repositories"

    with _creating(reference) as creation, google_session() as (session, _):
        reply = session.get(f"{repositories}/{name}")
        if reply.ok:
            return
        creation.is_known_missing = reply.status_code == HTTPStatus.NOT_FOUND
        reply = session.post(repositories, params={"repositoryId": name}, json={"format": "DOCKER"})
        if reply.status_code == HTTPStatus.CONFLICT:  # It is there after all.
            return
        if reply.ok:
            creation.is_known_missing = True
        _wait_for_operation(session, api, reply)


def _wait_for_operation(session: Any, api: str, reply: Any) -> None:
    """Poll the operation that Google has sent in `reply`, until it is done."""
    deadline = time.monotonic() + _GAR_TIMEOUT
    operation = _operation_in(reply)
    while not operation.get("done"):
        if time.monotonic() > deadline:
            raise TargetError(f"Google has not finished in {_GAR_TIMEOUT} seconds; try again.")
        time.sleep(_GAR_POLL_INTERVAL)
        operation = _operation_in(session.get(f"{api}/{operation['name']}"))


def _operation_in(reply: Any) -> dict[str, Any]:
    """The operation that a reply describes. Raises if the request or the operation has failed."""
    try:
        operation: dict[str, Any] = reply.json()
    except ValueError:
        operation = {"error": {"message": f"{reply.status_code} {reply.reason}"}}
    error = operation.get("error")
    if error and error.get("code") != _ALREADY_EXISTS:
        raise TargetError(
            f"Google refused ({str(error.get('message')).rstrip('.')}); "
            "have it made with `gcloud artifacts repositories create`."
        )
    return operation
