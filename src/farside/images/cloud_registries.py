"""Where a `registry` setting leads. In ECR and Artifact Registry, the repository is created."""

from __future__ import annotations

import contextlib
import os
import re
import time
from collections.abc import Iterator
from typing import Any

from farside.images.auth import ECR, GAR, amazon, google
from farside.images.reference import Reference
from farside.model.errors import SpecError, TargetError

NAME = "farside"
PATIENCE = 120  # Seconds for Google to create a repository.
_SHORT = r"(ecr|gar)(?::(?![0-9]+/)(.+))?"  # In ecr:5000/train, that is a host and its port.
_ENDPOINT = "CLOUDSDK_API_ENDPOINT_OVERRIDES_ARTIFACTREGISTRY"
_ALREADY_EXISTS = 6


def repository(setting: str) -> Reference:
    """A place that can be pushed to now. Safe to repeat.

    Failing to create it is an error only if it is known to be missing: whoever may push, perhaps
    with a login of Docker's alone, need not have the right to do anything else.
    """
    if short := re.fullmatch(_SHORT, setting):
        setting = _own_ecr(short[2] or NAME) if short[1] == "ecr" else _own_gar(short[2])
    elif "/" not in setting:
        raise SpecError(f"registry: write a host and a name, such as {setting}/train.")
    to = Reference.parse(setting)
    if ecr := ECR.fullmatch(to.host):
        _create_ecr(to, *ecr.groups())
    elif gar := GAR.fullmatch(to.host):
        _create_gar(to, gar[1])
    return to


def _own_ecr(name: str) -> str:
    with amazon() as client:
        endpoint = client.get_authorization_token()["authorizationData"][0]["proxyEndpoint"]
    return f"{endpoint.removeprefix('https://')}/{name}"


def _own_gar(location: str | None) -> str:
    location = location or os.getenv("CLOUDSDK_ARTIFACTS_LOCATION") or "us"
    if not GAR.fullmatch(host := f"{location}-docker.pkg.dev"):
        raise SpecError(f"registry: {location!r} is not a location; write one like gar:us-east1.")
    with google() as (_, project):
        if not project:
            raise TargetError("Google's credentials name no project; set GOOGLE_CLOUD_PROJECT.")
        return f"{host}/{project.replace(':', '/')}/{NAME}/{NAME}"


class _Attempt:
    missing = False


@contextlib.contextmanager
def _creating(to: Reference) -> Iterator[_Attempt]:
    attempt = _Attempt()
    try:
        yield attempt
    except TargetError as error:
        if attempt.missing:
            raise TargetError(f"The repository of {to} could not be created. {error}") from error


def _create_ecr(to: Reference, account: str, region: str) -> None:
    with _creating(to) as attempt, amazon(region) as client:
        try:
            client.describe_repositories(registryId=account, repositoryNames=[to.repository])
        except client.exceptions.ClientError as error:
            attempt.missing = isinstance(error, client.exceptions.RepositoryNotFoundException)
            with contextlib.suppress(client.exceptions.RepositoryAlreadyExistsException):
                client.create_repository(registryId=account, repositoryName=to.repository)


def _create_gar(to: Reference, location: str) -> None:
    # The project example.org:lab is written example.org/lab.
    if not (parts := re.fullmatch(r"([^/]*\.[^/]*/[^/]+|[^/.]+)/([^/]+)/.+", to.repository)):
        raise SpecError(f"registry: write {to.host}/PROJECT/REPOSITORY/NAME, with all three parts.")
    project, name = parts[1].replace("/", ":"), parts[2]
    api = (os.getenv(_ENDPOINT) or "https://artifactregistry.googleapis.com").rstrip("/") + "/v1"
    place = f"{api}/projects/{project}/locations/{location}/repositories"
    with _creating(to) as attempt, google() as (session, _):
        if (reply := session.get(f"{place}/{name}")).ok:
            return
        attempt.missing = reply.status_code == 404
        reply = session.post(place, params={"repositoryId": name}, json={"format": "DOCKER"})
        if reply.status_code == 409:
            return
        attempt.missing |= reply.ok
        deadline = time.monotonic() + PATIENCE
        while not (operation := _operation(reply)).get("done"):
            if time.monotonic() > deadline:
                raise TargetError(f"Google has not finished in {PATIENCE} seconds; try again.")
            time.sleep(0.5)
            reply = session.get(f"{api}/{operation['name']}")


def _operation(reply: Any) -> dict[str, Any]:
    """Raises if the request or the operation has failed."""
    answer: dict[str, Any] = {"error": {"message": f"{reply.status_code} {reply.reason}"}}
    with contextlib.suppress(ValueError):
        answer = reply.json()
    if (error := answer.get("error")) and error.get("code") != _ALREADY_EXISTS:
        raise TargetError(
            f"Google refused ({str(error.get('message')).rstrip('.')}); "
            "have it made with `gcloud artifacts repositories create`."
        )
    return answer
