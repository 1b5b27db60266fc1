"""Logging in to registries, with what Docker has stored or with a cloud's own credentials."""

from __future__ import annotations

import base64
import contextlib
import ipaddress
import os
import re
import warnings
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import urlsplit

import docker.auth
import docker.errors

from farside.model.errors import TargetError, missing_extra

INSECURE = "FARSIDE_INSECURE_REGISTRIES"
ECR = re.compile(r"([0-9]{12})\.dkr\.ecr(?:-fips)?\.([a-z0-9-]+)\.amazonaws\.com(?:\.cn)?")
GAR = re.compile(r"([a-z0-9-]+)-docker\.pkg\.dev")
_FIELD = r'(\w+)=(?:"([^"]*)"|([^,\s]*))'


class Refused(TargetError):
    """Another login might be let in."""


class Login:
    """Who we are to one registry: what Docker has stored, or nobody, until that is refused."""

    def __init__(self, host: str, scopes: list[str], ask: Callable[..., dict[str, Any]]) -> None:
        """`ask` sends a request to a token server, and returns the answer or raises `Refused`."""
        self.authorization: str | None = None
        self._host, self._scopes, self._ask = host, scopes, ask
        self._hosted = bool(ECR.fullmatch(host) or GAR.fullmatch(host))
        self._sources = [_stored]
        self._challenge = ""
        self._hints: dict[object, str] = {}  # Why a login was not had or not shown.

    def answer(self, origin: str, challenge: str | None) -> None:
        """Renew `authorization`. With no challenge, the last one is answered again."""
        self._challenge = challenge or self._challenge
        try:
            self.authorization = self._authorize(origin)
        except Refused:
            if not self.turn_to_cloud():
                raise
            self.authorization = self._authorize(origin)

    def turn_to_cloud(self) -> bool:
        """Answer with the credentials of the host's cloud from now on. Whether that is a change."""
        if change := self._hosted and _issued not in self._sources:
            self._sources.insert(0, _issued)
        return change

    def cure(self) -> str:
        """The end of a refusal's message."""
        rights = " and your rights, or" if self._hosted else ", and"
        advice = f"check the name{rights} run `docker login {self._host}`."
        return " ".join([advice, *self._hints.values()])

    def _authorize(self, origin: str) -> str | None:
        # Several challenges may come in one header, each with a realm of its own.
        _, *bearer = re.split(r"(?i)(?:^|, *)bearer +", self._challenge, maxsplit=1)
        fields = {k.lower(): a or b for k, a, b in reversed(re.findall(_FIELD, "".join(bearer)))}
        realm = fields.get("realm")
        login = {}
        if exposed := [urlsplit(u).netloc for u in (origin, realm) if u and not confidential(u)]:
            self._hints[INSECURE] = f"To log in over plain HTTP, list {exposed[0]} in {INSECURE}."
        else:
            login = self._credentials()
        pair = f"{login.get('username')}:{login.get('password')}".encode()
        basic = f"Basic {base64.b64encode(pair).decode()}" if "password" in login else None
        if not realm:
            return basic
        query = {"service": fields.get("service"), "scope": self._scopes}
        if token := login.get("identitytoken"):
            grant = {"grant_type": "refresh_token", "refresh_token": token, "client_id": "farside"}
            answer = self._ask(
                "POST", realm, data=query | grant | {"scope": " ".join(self._scopes)}
            )
        else:
            answer = self._ask("GET", realm, basic, params=query)
        return f"Bearer {answer.get('token') or answer.get('access_token')}"

    def _credentials(self) -> dict[str, str]:
        for source in self._sources:
            try:
                return source(self._host)
            except TargetError as error:
                if not self._hosted:
                    raise
                self._hints[source] = str(error)
        return {}


@contextlib.contextmanager
def amazon(region: str | None = None) -> Iterator[Any]:
    """A client of ECR, from the AWS chain. Whatever goes wrong with it becomes a `TargetError`."""
    try:
        import boto3
    except ModuleNotFoundError:
        raise TargetError(missing_extra("images", "Using ECR")) from None
    botocore = boto3.session.botocore
    config = botocore.config.Config(connect_timeout=10, retries={"mode": "standard"})
    try:
        session = boto3.Session(region_name=region or os.getenv("AWS_REGION") or None)
        with contextlib.closing(session.client("ecr", config=config)) as client:
            yield client
    except botocore.exceptions.NoRegionError as error:
        raise TargetError("ECR needs a region; set AWS_REGION, or run `aws configure`.") from error
    except (botocore.exceptions.BotoCoreError, botocore.exceptions.ClientError) as error:
        raise TargetError(
            f"Cannot use ECR ({_why(error)}); "
            "check the credentials and their rights (`aws sts get-caller-identity`)."
        ) from error


@contextlib.contextmanager
def google() -> Iterator[tuple[Any, str | None]]:
    """A session with Google's default credentials, and their project. It fails as `amazon` does."""
    try:
        from google.auth import default, exceptions
        from google.auth.transport.requests import AuthorizedSession
    except ModuleNotFoundError:
        raise TargetError(missing_extra("images", "Using Artifact Registry")) from None
    try:
        credentials, project = default(["https://www.googleapis.com/auth/cloud-platform"])
        with AuthorizedSession(credentials) as session:  # type: ignore[no-untyped-call]
            yield session, project
    except exceptions.GoogleAuthError as error:
        raise TargetError(
            f"Cannot log in to Google ({_why(error)}); run `gcloud auth application-default "
            "login`, or set GOOGLE_APPLICATION_CREDENTIALS."
        ) from error
    except OSError as error:
        raise TargetError(f"Cannot reach Google ({_why(error)}); check the network.") from error


def local(url: str) -> bool:
    host = urlsplit(url).hostname or ""
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def confidential(url: str) -> bool:
    """Whether credentials may go there."""
    parts = urlsplit(url)
    listed = os.getenv(INSECURE, "").lower().replace(",", " ").split()
    named = parts.netloc.lower() in listed or parts.hostname in listed
    return parts.scheme == "https" or local(url) or named


def _issued(host: str) -> dict[str, str]:
    """A new username and password for a host of ECR or of Artifact Registry."""
    if ecr := ECR.fullmatch(host):
        with amazon(ecr[2]) as client:
            token = client.get_authorization_token()["authorizationData"][0]["authorizationToken"]
        username, _, password = base64.b64decode(token).decode().partition(":")
        return {"username": username, "password": password}
    with google() as (session, _):
        from google.auth.transport.requests import Request

        session.credentials.refresh(Request())
        return {"username": "oauth2accesstoken", "password": session.credentials.token}


def _stored(host: str) -> dict[str, str]:
    """A username and password, an identitytoken, or nothing, from Docker's or Podman's login."""
    settings = os.getenv("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    for path in (
        os.getenv("REGISTRY_AUTH_FILE", ""),
        f"{os.getenv('DOCKER_CONFIG') or os.path.expanduser('~/.docker')}/config.json",
        f"{os.getenv('XDG_RUNTIME_DIR') or settings}/containers/auth.json",
        f"{settings}/containers/auth.json",
    ):
        if not os.path.isfile(path):
            continue
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # It warns of a missing helper, and then raises.
                found = docker.auth.load_config(path).resolve_authconfig(host)
        except (docker.errors.DockerException, ValueError, KeyError, AttributeError) as error:
            raise TargetError(
                f"Cannot get the login for {host} ({_why(error.__cause__ or error)}); "
                f"mend {path} or the credential helper that it names."
            ) from error
        if found:
            return {key.lower(): value for key, value in found.items()}
    return {}


def _why(error: BaseException) -> str:
    return " ".join(str(error).split()).rstrip(".")
