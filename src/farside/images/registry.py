"""The registry API: reaching a repository, and moving manifests and blobs."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import ipaddress
import json
import time
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar
from urllib.parse import urljoin, urlsplit

import requests
import urllib3

from farside.images.auth import INSECURE, Login, Refused, confidential, local
from farside.images.reference import HUB, Reference
from farside.model.errors import TargetError
from farside.model.units import MIB, format_duration, format_progress

Json = dict[str, Any]
Body = Callable[[], contextlib.AbstractContextManager[Any]]  # Opened anew for each try.
P = ParamSpec("P")
T = TypeVar("T")

OCI = "application/vnd.oci.image.manifest.v1+json"
DOCKER = "application/vnd.docker.distribution.manifest.v2+json"
_ACCEPT = (
    f"{OCI}, {DOCKER}, application/vnd.oci.image.index.v1+json, "
    "application/vnd.docker.distribution.manifest.list.v2+json"
)
_DENIED = (401, 403, 405)
_LONGEST_PAUSE = 60


class _Passing(TargetError):
    """A failure that may not happen again."""

    pause = 0  # The seconds that the registry asked for.


def retried(action: Callable[P, T]) -> Callable[P, T]:
    """Start over after a lost connection, 408, 429 or 5xx. Half an upload cannot be resumed."""

    def attempts(*args: P.args, **options: P.kwargs) -> T:
        pauses = [4, 1, 0.25]
        while True:
            try:
                return action(*args, **options)
            except _Passing as error:
                if not pauses or error.pause > _LONGEST_PAUSE:
                    raise TargetError(str(error)) from error.__cause__
                time.sleep(max(pauses.pop(), error.pause))

    return attempts


def digest_of(data: bytes) -> str:
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


class Stream:
    """A blob on its way, which tells its progress and is checked against its digest at the end."""

    def __init__(self, file: Any, blob: Json, progress: Callable[[str], object]) -> None:
        self._file, self._blob, self._progress = file, blob, progress
        self._hashed, self._done = hashlib.sha256(), 0

    def __len__(self) -> int:
        return int(self._blob["size"])

    def read(self, size: int = MIB) -> bytes:
        digest = self._blob["digest"]
        try:
            data: bytes = self._file.read(size)
        except urllib3.exceptions.HTTPError as error:
            raise _Passing(f"The download of {digest} broke off; try again.") from error
        self._hashed.update(data)
        if size and not data and digest != f"sha256:{self._hashed.hexdigest()}":
            raise TargetError(f"The blob {digest} is damaged: its bytes have another digest.")
        if self._done % MIB + len(data) >= MIB:
            self._progress(format_progress(self._done + len(data), len(self)))
        self._done += len(data)
        return data


class Registry:
    """One repository. It logs in when the registry asks, and again when a token runs out."""

    def __init__(self, name: Reference, *, push: bool = False, source: str | None = None) -> None:
        """`source` is another repository of the same registry, from which to `mount`."""
        self._name, self._push, self._source = name, push, source
        self._session = requests.Session()
        self._session.headers["Accept-Encoding"] = "identity"
        scopes = [f"repository:{name.repository}:{'pull,push' if push else 'pull'}"]
        scopes += [f"repository:{source}:pull"] if source else []
        self._login = Login(name.host, scopes, self._ask_for_token)

    @retried
    def manifest(self, version: str) -> tuple[Json, str]:
        """The manifest or index of a tag or a digest, and its digest."""
        reply = self._call("GET", f"manifests/{version}", also=404, headers={"Accept": _ACCEPT})
        if reply.status_code == 404:
            raise TargetError(f"There is no image {self._name}; check its name and tag.")
        if ":" in version and version != digest_of(reply.content):
            raise TargetError(f"{self._name.host} sent another manifest than {version}.")
        return self._json(reply.content), digest_of(reply.content)

    @retried
    def config(self, blob: Json) -> Json:
        with self.download(blob, str) as stream:
            return self._json(b"".join(iter(stream.read, b"")))

    @contextlib.contextmanager
    def download(self, blob: Json, progress: Callable[[str], object]) -> Iterator[Stream]:
        """Whatever reads this should be `retried`."""
        with self._call("GET", f"blobs/{blob['digest']}", stream=True) as reply:
            yield Stream(reply.raw, blob, progress)

    @retried
    def has(self, blob: Json) -> bool:
        return self._call("HEAD", f"blobs/{blob['digest']}", also=404).ok

    def mount(self, blob: Json) -> bool:
        """Whether the registry agreed to share the blob with the source repository."""
        query = {"mount": blob["digest"], "from": self._source}
        with contextlib.suppress(TargetError):
            reply = self._call("POST", "blobs/uploads/", params=query)
            if reply.status_code == 201:
                return True
            self._call("DELETE", _location(reply))  # It opened an upload instead.
        return False

    @retried
    def try_upload(self) -> None:
        reply = self._call("POST", "blobs/uploads/")
        with contextlib.suppress(TargetError):
            self._call("DELETE", _location(reply))

    @retried
    def upload(self, blob: Json, body: Body) -> None:
        place = _location(self._call("POST", "blobs/uploads/"))
        place += f"{'&' if '?' in place else '?'}digest={blob['digest']}"
        self._call("PUT", place, body, headers={"Content-Type": "application/octet-stream"})

    @retried
    def publish(self, tag: str, manifest: bytes, kind: str) -> None:
        body = functools.partial(contextlib.nullcontext, manifest)
        self._call("PUT", f"manifests/{tag}", body, headers={"Content-Type": kind})

    @functools.cached_property
    def _origin(self) -> str:
        host = f"registry-1.{HUB}" if self._name.host == HUB else self._name.host
        try:
            self._send("GET", f"https://{host}/v2/", timeout=15)
            return f"https://{host}"
        except _Passing as error:
            cause = error.__cause__
            if "CERTIFICATE_VERIFY_FAILED" in str(cause):
                raise TargetError(
                    f"The certificate of {host} is not trusted; "
                    "set REQUESTS_CA_BUNDLE to a file with that of its authority."
                ) from cause
            no_tls = isinstance(cause, requests.exceptions.SSLError)
            shut = type(cause) is requests.ConnectionError  # Port 443 is, but 80 may not be.
            if no_tls or (shut and _allowed(f"http://{host}")):
                with contextlib.suppress(_Passing):
                    self._send("GET", f"http://{host}/v2/", timeout=15)
                    return f"http://{host}"
            raise TargetError(str(error)) from cause

    def _call(
        self,
        method: str,
        path: str,
        body: Body = contextlib.nullcontext,
        also: int | None = None,
        **options: Any,
    ) -> requests.Response:
        """A reply that is a success or has the status `also`."""
        url = urljoin(f"{self._origin}/v2/{self._name.repository}/", path)
        logged_in = False
        for _ in range(10):
            at_home = _place(url) == _place(self._origin)
            with body() as data:
                authorization = self._login.authorization if at_home else None
                reply = self._send(method, url, authorization, data=data, **options)
            refused = at_home and reply.status_code in (401, 403)  # ECR's 403 may mean "expired".
            asked = refused and reply.status_code == 401 and not logged_in
            if reply.is_redirect:
                url = _location(reply)
            elif asked or (refused and self._login.turn_to_cloud()):
                self._login.answer(self._origin, reply.headers.get("WWW-Authenticate"))
                logged_in = True
            else:
                break
            reply.close()
        if reply.status_code >= 300 and reply.status_code != also:
            raise self._failure(reply)
        return reply

    def _send(
        self, method: str, url: str, authorization: str | None = None, **options: Any
    ) -> requests.Response:
        try:
            host = urlsplit(url).netloc
        except ValueError as error:
            raise TargetError(f"{url} is not an address; check the registry's name.") from error
        if not _allowed(url):
            raise TargetError(f"{host} does not offer HTTPS; to do without, list it in {INSECURE}.")

        def sign(request: requests.PreparedRequest) -> requests.PreparedRequest:
            if authorization:
                request.headers["Authorization"] = authorization
            return request

        options.setdefault("timeout", (30, 300))
        if local(url):
            options["proxies"] = {"no_proxy": urlsplit(url).hostname}
        try:  # Without an `auth` of ours, requests would take a password from .netrc.
            return self._session.request(method, url, auth=sign, allow_redirects=False, **options)
        except OSError as error:
            raise _Passing(
                f"Cannot reach {host} ({_root_cause(error)}); check the name and the network."
            ) from error

    def _ask_for_token(self, *request: Any, **options: Any) -> Json:
        if (reply := self._send(*request, **options)).status_code != 200:
            raise self._failure(reply)
        return self._json(reply.content)

    def _failure(self, reply: requests.Response) -> TargetError:
        host, repository, *_ = self._name
        status, said = reply.status_code, reply.reason
        with contextlib.suppress(ValueError, LookupError, TypeError, OSError):
            said = reply.json()["errors"][0]["message"]
        if status in (408, 429) or status >= 500:
            after = reply.headers.get("Retry-After", "")
            pause = int(after) if after.isdecimal() else 0
            cure = f"try again {f'in {format_duration(pause)}' if pause else 'later'}"
            if status == 429 and host == HUB:
                cure += ", or run `docker login` for a higher limit"
            passing = _Passing(f"{host} is not serving requests ({status}: {said}); {cure}.")
            passing.pause = pause
            return passing
        refused = f"{host} refused a {'push to' if self._push else 'pull of'} {repository}"
        if status in _DENIED:
            return Refused(f"{refused} ({status}: {said}); {self._login.cure()}")
        return TargetError(f"{refused} ({status}: {said}).")

    def _json(self, data: bytes) -> Json:
        with contextlib.suppress(ValueError):
            if isinstance(value := json.loads(data), dict):
                return value
        raise TargetError(f"{self._name.host} does not answer as a registry does; check the name.")


def _location(reply: requests.Response) -> str:
    return urljoin(reply.url, reply.headers.get("Location", ""))


def _place(url: str) -> tuple[str, str]:
    scheme, host, *_ = urlsplit(url)
    return scheme, host.lower().removesuffix(":443" if scheme == "https" else ":80")


def _allowed(url: str) -> bool:
    """Whether anything at all may go there."""
    with contextlib.suppress(ValueError):
        if ipaddress.ip_address(urlsplit(url).hostname or "").is_private:
            return True
    return confidential(url)


def _root_cause(error: BaseException) -> str:
    while deeper := error.__cause__ or error.__context__:
        error = deeper
    return str(getattr(error, "strerror", None) or error)
