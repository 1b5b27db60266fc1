"""The registry API: reaching a repository, and moving manifests and blobs."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
from collections.abc import Callable, Iterator
from http import HTTPStatus
from typing import Any
from urllib.parse import urljoin, urlsplit

import requests
import urllib3

from farside.images.auth import AccessDenied, Login
from farside.images.plain_http import INSECURE, is_loopback, may_connect
from farside.images.reference import HUB, Reference
from farside.images.retry import TransientError, retried
from farside.model.debug_log import debug
from farside.model.errors import TargetError
from farside.model.units import MIB, format_duration, format_progress
from farside.model.wrong_clock import clock_outage

Json = dict[str, Any]
Body = Callable[[], contextlib.AbstractContextManager[Any]]  # Opened anew for each try.

# The media types of manifests.
OCI = "application/vnd.oci.image.manifest.v1+json"
DOCKER = "application/vnd.docker.distribution.manifest.v2+json"
_MANIFESTS_AND_INDEXES = (
    f"{OCI}, {DOCKER}, application/vnd.oci.image.index.v1+json, "
    "application/vnd.docker.distribution.manifest.list.v2+json"
)

_LOGIN_REFUSED = (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN)  # ECR's 403 may mean "expired".
_DENIED = (*_LOGIN_REFUSED, HTTPStatus.METHOD_NOT_ALLOWED)
_BUSY = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)
_MOST_REQUESTS = 10  # For one call, with its redirects and logins.
_PROBE_TIMEOUT = 15
_CONNECT_TIMEOUT = 30
_READ_TIMEOUT = 300


def digest_of(data: bytes) -> str:
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


def body_of(data: bytes) -> Body:
    """A request's body that is in memory."""
    return functools.partial(contextlib.nullcontext, data)


def _no_body() -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext()


def _ignore_progress(done: str) -> None:
    pass


class BlobStream:
    """A blob on its way, which tells its progress and is checked against its digest at the end."""

    def __init__(self, file: Any, blob: Json, on_progress: Callable[[str], object]) -> None:
        """`blob` is the entry that a manifest has for it."""
        self._file = file
        self._blob = blob
        self._on_progress = on_progress
        self._hashed = hashlib.sha256()
        self._bytes_read = 0

    def __len__(self) -> int:
        return int(self._blob["size"])

    def read(self, size: int = MIB) -> bytes:
        digest = self._blob["digest"]
        try:
            data: bytes = self._file.read(size)
        except urllib3.exceptions.HTTPError as error:
            raise TransientError(f"The download of {digest} broke off; try again.") from error
        self._hashed.update(data)
        is_at_end = size != 0 and not data
        if is_at_end and digest != f"sha256:{self._hashed.hexdigest()}":
            raise TargetError(f"The blob {digest} is damaged: its bytes have another digest.")
        total = self._bytes_read + len(data)
        if total // MIB > self._bytes_read // MIB:  # Once for each MiB.
            self._on_progress(format_progress(total, len(self)))
        self._bytes_read = total
        return data


class Registry:
    """A client of one repository. It logs in when asked to, and again when a token runs out."""

    def __init__(self, name: Reference, *, push: bool = False, source: str | None = None) -> None:
        """`source` is another repository of the same registry, from which to `mount`."""
        self._name = name
        self._is_for_push = push
        self._source = source
        self._session = requests.Session()
        self._session.headers["Accept-Encoding"] = "identity"
        actions = "pull,push" if push else "pull"
        scopes = [f"repository:{name.repository}:{actions}"]
        if source:
            scopes.append(f"repository:{source}:pull")
        self._login = Login(name.host, scopes, self._request_token)

    @retried
    def manifest(self, version: str) -> tuple[Json, str]:
        """The manifest or index of a tag or a digest, and its digest."""
        headers = {"Accept": _MANIFESTS_AND_INDEXES}
        reply = self._call("GET", f"manifests/{version}", missing_ok=True, headers=headers)
        if reply.status_code == HTTPStatus.NOT_FOUND:
            raise TargetError(f"There is no image {self._name}; check its name and tag.")
        digest = digest_of(reply.content)
        is_by_digest = ":" in version
        if is_by_digest and version != digest:
            raise TargetError(f"{self._name.host} sent another manifest than {version}.")
        return self._parse_json(reply.content), digest

    @retried
    def digest(self, version: str) -> str | None:
        """The digest of a tag's manifest, if the registry tells it without sending that."""
        headers = {"Accept": _MANIFESTS_AND_INDEXES}
        reply = self._call("HEAD", f"manifests/{version}", missing_ok=True, headers=headers)
        return reply.headers.get("Docker-Content-Digest") if reply.ok else None

    @retried
    def config(self, blob: Json) -> Json:
        """Download an image's config."""
        chunks = []
        with self.download(blob, _ignore_progress) as stream:
            while chunk := stream.read():
                chunks.append(chunk)
        return self._parse_json(b"".join(chunks))

    @contextlib.contextmanager
    def download(self, blob: Json, on_progress: Callable[[str], object]) -> Iterator[BlobStream]:
        """Open a blob. Whatever reads it should be `retried`."""
        with self._call("GET", f"blobs/{blob['digest']}", stream=True) as reply:
            yield BlobStream(reply.raw, blob, on_progress)

    @retried
    def has(self, blob: Json) -> bool:
        return self._call("HEAD", f"blobs/{blob['digest']}", missing_ok=True).ok

    def mount(self, blob: Json) -> bool:
        """Ask the registry to share a blob of the source repository. Returns whether it did."""
        query = {"mount": blob["digest"], "from": self._source}
        with contextlib.suppress(TargetError):
            reply = self._call("POST", "blobs/uploads/", params=query)
            if reply.status_code == HTTPStatus.CREATED:
                return True
            self._call("DELETE", _location(reply))  # It opened an upload instead.
        return False

    @retried
    def try_upload(self) -> None:
        """Open an upload and cancel it, to raise what a real one would."""
        reply = self._call("POST", "blobs/uploads/")
        with contextlib.suppress(TargetError):
            self._call("DELETE", _location(reply))

    @retried
    def upload(self, blob: Json, body: Body) -> None:
        location = _location(self._call("POST", "blobs/uploads/"))
        separator = "&" if "?" in location else "?"
        url = f"{location}{separator}digest={blob['digest']}"
        self._call("PUT", url, body, headers={"Content-Type": "application/octet-stream"})

    @retried
    def publish(self, tag: str, manifest: bytes, media_type: str) -> None:
        """Store a manifest under a tag."""
        headers = {"Content-Type": media_type}
        self._call("PUT", f"manifests/{tag}", body_of(manifest), headers=headers)

    @functools.cached_property
    def _origin(self) -> str:
        """The registry's scheme and host: HTTPS, or else plain HTTP where that is allowed."""
        host = f"registry-1.{HUB}" if self._name.host == HUB else self._name.host
        try:
            self._send("GET", f"https://{host}/v2/", timeout=_PROBE_TIMEOUT)
            return f"https://{host}"
        except TransientError as error:
            cause = error.__cause__
            if outage := clock_outage(host, str(cause)):
                raise outage from cause
            if "CERTIFICATE_VERIFY_FAILED" in str(cause):
                raise TargetError(
                    f"The certificate of {host} is not trusted; "
                    "set REQUESTS_CA_BUNDLE to a file with that of its authority."
                ) from cause
            lacks_tls = isinstance(cause, requests.exceptions.SSLError)
            is_port_closed = type(cause) is requests.ConnectionError  # 443 is, but 80 may not be.
            if lacks_tls or (is_port_closed and may_connect(f"http://{host}")):
                with contextlib.suppress(TransientError):
                    self._send("GET", f"http://{host}/v2/", timeout=_PROBE_TIMEOUT)
                    return f"http://{host}"
            raise TargetError(str(error)) from cause

    def _call(
        self,
        method: str,
        path: str,
        body: Body = _no_body,
        *,
        missing_ok: bool = False,
        **options: Any,
    ) -> requests.Response:
        """Make a request of the repository, following redirects and logging in as needed.

        Raises unless the reply is a success, or with `missing_ok` a 404.
        """
        url = urljoin(f"{self._origin}/v2/{self._name.repository}/", path)
        has_logged_in = False
        for _ in range(_MOST_REQUESTS):
            # A redirect may lead to another host, which must not be shown the login.
            is_to_registry = _origin_of(url) == _origin_of(self._origin)
            authorization = self._login.authorization if is_to_registry else None
            with body() as data:
                reply = self._send(method, url, authorization, data=data, **options)
            if reply.is_redirect:
                url = _location(reply)
            elif is_to_registry and self._choose_login(reply.status_code, has_logged_in):
                self._login.answer(self._origin, reply.headers.get("WWW-Authenticate"))
                has_logged_in = True
            else:
                break
            reply.close()

        is_success = reply.status_code < HTTPStatus.MULTIPLE_CHOICES
        if is_success or (missing_ok and reply.status_code == HTTPStatus.NOT_FOUND):
            return reply
        raise self._error_for(reply)

    def _choose_login(self, status: int, has_logged_in: bool) -> bool:
        """Pick a login to try after a reply: the present one, then the cloud's. False if none."""
        if status == HTTPStatus.UNAUTHORIZED and not has_logged_in:
            return True
        return status in _LOGIN_REFUSED and self._login.switch_to_cloud()

    def _send(
        self, method: str, url: str, authorization: str | None = None, **options: Any
    ) -> requests.Response:
        """Send one request, and return its reply whatever the status."""
        try:
            host = urlsplit(url).netloc
        except ValueError as error:
            raise TargetError(f"{url} is not an address; check the registry's name.") from error
        if not may_connect(url):
            raise TargetError(f"{host} does not offer HTTPS; to do without, list it in {INSECURE}.")

        def sign(request: requests.PreparedRequest) -> requests.PreparedRequest:
            if authorization:
                request.headers["Authorization"] = authorization
            return request

        debug(f"{method} {urlsplit(url).hostname}{urlsplit(url).path}")
        options.setdefault("timeout", (_CONNECT_TIMEOUT, _READ_TIMEOUT))
        if is_loopback(url):
            options["proxies"] = {"no_proxy": urlsplit(url).hostname}
        try:  # Without an `auth` of ours, requests would take a password from .netrc.
            return self._session.request(method, url, auth=sign, allow_redirects=False, **options)
        except OSError as error:
            raise TransientError(
                f"Cannot reach {host} ({_root_cause(error)}); check the name and the network."
            ) from error

    def _request_token(
        self, method: str, url: str, authorization: str | None = None, **options: Any
    ) -> Json:
        reply = self._send(method, url, authorization, **options)
        if reply.status_code != HTTPStatus.OK:
            raise self._error_for(reply)
        return self._parse_json(reply.content)

    def _error_for(self, reply: requests.Response) -> TargetError:
        """The error to raise for a reply that is no success."""
        status = reply.status_code
        if status in _BUSY or status >= HTTPStatus.INTERNAL_SERVER_ERROR:
            return self._transient_error_for(reply)
        action = "push to" if self._is_for_push else "pull of"
        refusal = f"{self._name.host} refused a {action} {self._name.repository}"
        if status in _DENIED:
            return AccessDenied(f"{refusal} ({_describe(reply)}); {self._login.advice()}")
        return TargetError(f"{refusal} ({_describe(reply)}).")

    def _transient_error_for(self, reply: requests.Response) -> TransientError:
        host = self._name.host
        header = reply.headers.get("Retry-After", "")
        retry_after = int(header) if header.isdecimal() else 0
        when = f"in {format_duration(retry_after)}" if retry_after else "later"
        advice = f"try again {when}"
        if reply.status_code == HTTPStatus.TOO_MANY_REQUESTS and host == HUB:
            advice += ", or run `docker login` for a higher limit"
        error = TransientError(f"{host} is not serving requests ({_describe(reply)}); {advice}.")
        error.retry_after = retry_after
        return error

    def _parse_json(self, data: bytes) -> Json:
        with contextlib.suppress(ValueError):
            value = json.loads(data)
            if isinstance(value, dict):
                return value
        raise TargetError(f"{self._name.host} does not answer as a registry does; check the name.")


def _describe(reply: requests.Response) -> str:
    """A reply's status, with the registry's own message if it has sent one."""
    try:
        message = reply.json()["errors"][0]["message"]
    except (ValueError, LookupError, TypeError, OSError):
        message = reply.reason
    return f"{reply.status_code}: {message}"


def _location(reply: requests.Response) -> str:
    return urljoin(reply.url, reply.headers.get("Location", ""))


def _origin_of(url: str) -> str:
    """A URL's scheme and host, in a form that can be compared."""
    parts = urlsplit(url)
    default_port = ":443" if parts.scheme == "https" else ":80"
    return f"{parts.scheme}://{parts.netloc.lower().removesuffix(default_port)}"


def _root_cause(error: BaseException) -> str:
    """The message of the innermost error in a chain."""
    while deeper := error.__cause__ or error.__context__:
        error = deeper
    return str(getattr(error, "strerror", None) or error)
