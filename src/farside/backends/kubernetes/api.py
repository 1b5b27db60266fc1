"""Sends requests to one namespace of an API server, and repeats those that may yet succeed."""

from __future__ import annotations

import json
import math
import os
import re
import time
import urllib.parse
from collections.abc import Collection, Iterator
from email.utils import parsedate_to_datetime
from functools import cache, cached_property
from http import HTTPStatus
from typing import Any, NamedTuple

from farside.backends.kubernetes.login import Login
from farside.model.backoff import pause_after
from farside.model.debug_log import debug
from farside.model.errors import TargetError, Unreachable
from farside.model.wrong_clock import clock_outage

Json = dict[str, Any]

PAGE_SIZE = 500

_VALUES_PER_SELECTOR = 200
_CHUNK_SIZE = 2**16
_RETRIES = 5
_MOST_THROTTLED = 30  # How often one request may be told to come back later.
_LONGEST_RETRY_AFTER = 10  # Seconds.
_SERVER_STARTUP = 30  # Seconds for which a server that was down may still lack its roles.
_QUICKEST_RESTART = 1  # Seconds.
_VERSION = "/version"  # Every cluster's own roles let anyone read this.
_NO_ANSWER = 0  # In the place of an HTTP status.


class Refused(TargetError):
    """The server has refused a request. `status` is that of HTTP."""

    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(message)
        self.status = status


class Listing(NamedTuple):
    """All the pages of a list, and the version from which to watch for changes to it."""

    items: list[Json]
    version: str


class _Failure(NamedTuple):
    """How one try at a request went wrong."""

    status: int
    message: str
    retry_after: str = ""  # The header.
    date: str | None = None  # The header, if the credentials were refused.

    def throttling_pause(self) -> int:
        if not self.retry_after.isdigit():
            return 1
        return min(_LONGEST_RETRY_AFTER, int(self.retry_after))


class Api:
    """A client for one namespace. Its arguments are those of `Login`.

    A path that does not start with a slash is that of a resource in the namespace.
    """

    def __init__(self, kubeconfig: str | None, place: str) -> None:
        self.login = Login(kubeconfig, place)
        self.kubeconfig = kubeconfig
        self.context = self.login.context
        self.namespace = self.login.namespace
        self.name = f"{self.context or 'this cluster'}/{self.namespace}"
        self._last_down = -math.inf  # When the server last gave no answer.
        self._last_allowed = -math.inf  # When it last did as it was asked.
        self._clock_offset = time.time() - time.monotonic()

    # Sending a request.

    def url(self, path: str, **query: Any) -> str:
        """The URL of a path. A parameter that is None is left out."""
        if not path.startswith("/"):
            resource = path.partition("/")[0]
            group = "apis/batch/v1" if resource == "jobs" else "api/v1"
            path = f"/{group}/namespaces/{self.namespace}/{path}"
        parameters = {name: value for name, value in query.items() if value is not None}
        query_string = urllib.parse.urlencode(parameters, doseq=True)
        return f"{self.login.configuration.host}{path}?{query_string}"

    def _send(self, method: str, path: str, body: object, query: Json) -> Any:
        """Send a request, and return the reply with its body unread.

        Every request is safe to repeat, so a busy or restarting server is asked again.
        """
        data = None if body is None else json.dumps(body).encode()
        log_in_again = False
        has_awaited_roles = path == _VERSION
        times_throttled = 0
        pauses = _retry_pauses()
        while True:
            outcome = self._send_once(method, path, data, query, log_in_again=log_in_again)
            if not isinstance(outcome, _Failure):
                return outcome
            failure = outcome
            debug(f"{self.name}: {method} {path} failed: {failure.status or 'no answer'}")

            may_have_expired = failure.status == HTTPStatus.UNAUTHORIZED or "SSL" in failure.message
            if may_have_expired and not log_in_again:
                log_in_again = True
                continue
            if failure.date and (outage := clock_outage(self.name, "", failure.date)):
                raise outage
            if not has_awaited_roles and self.may_lack_roles(failure.status):
                self.await_roles()
                has_awaited_roles = True
                continue
            if failure.status == HTTPStatus.TOO_MANY_REQUESTS:
                times_throttled += 1
                if times_throttled < _MOST_THROTTLED:
                    time.sleep(failure.throttling_pause())
                    continue
            if self._is_final(failure, path):
                raise self.refusal(failure.status, failure.message)
            if not pauses:
                raise Unreachable(f"The cluster {self.name} cannot be reached: {failure.message}.")
            time.sleep(pauses.pop(0))

    def _send_once(
        self, method: str, path: str, data: bytes | None, query: Json, *, log_in_again: bool
    ) -> Any:
        """urllib3's reply if that is a success, or else a `_Failure`."""
        import urllib3

        content_type = "application/json"
        if method == "PATCH":
            content_type = "application/strategic-merge-patch+json"
        debug(f"{self.name}: {method} {path}")
        try:
            # This comes first, since a new login replaces the pool and its client certificate.
            headers = self.login.auth_headers(log_in_again=log_in_again)
            reply = self.login.pool.request(
                method,
                self.url(path, **query),
                body=data,
                headers={**headers, "content-type": content_type},
                timeout=urllib3.Timeout(connect=5, read=45),
                preload_content=False,
            )
            if date := reply.headers.get("date"):
                self._clock_offset = parsedate_to_datetime(date).timestamp() - time.monotonic()
            if reply.status < HTTPStatus.MULTIPLE_CHOICES:
                self._last_allowed = time.monotonic()
                return reply
            retry_after = reply.headers.get("retry-after", "")
            failure = _Failure(reply.status, _error_message(reply.data), retry_after)
            is_login_refused = reply.status == HTTPStatus.UNAUTHORIZED
            return failure._replace(date=date) if is_login_refused else failure
        except (urllib3.exceptions.HTTPError, OSError) as error:
            self._last_down = time.monotonic()
            cause = _root_cause(error)
            if outage := clock_outage(self.name, cause):
                raise outage from None
            if "CERTIFICATE_VERIFY_FAILED" in cause:
                message = f"{self.name} is not whom the kubeconfig trusts: {cause}."
                raise TargetError(message) from None
            return _Failure(_NO_ANSWER, cause)

    def _is_final(self, failure: _Failure, path: str) -> bool:
        """Whether another try would only get the same answer."""
        if failure.status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
            # A server that has just started denies all, until it has its roles.
            was_just_down = time.monotonic() <= self._last_down + _SERVER_STARTUP
            says_it_is_starting = "not yet ready" in failure.message
            denies_its_version = f'cannot get path "{_VERSION}"' in failure.message
            return not (was_just_down or says_it_is_starting or denies_its_version)
        if failure.status == HTTPStatus.INTERNAL_SERVER_ERROR:
            return path.endswith("/log")  # The fault is then the node's, and not the server's.
        if failure.status in (_NO_ANSWER, HTTPStatus.TOO_MANY_REQUESTS):
            return False
        return failure.status < HTTPStatus.INTERNAL_SERVER_ERROR

    def may_lack_roles(self, status: int) -> bool:
        """Whether a refusal may come from a server that has restarted unnoticed."""
        may_have_restarted = time.monotonic() > self._last_allowed + _QUICKEST_RESTART
        return status == HTTPStatus.FORBIDDEN and may_have_restarted

    def await_roles(self) -> None:
        """Wait until the server has loaded its roles. Raises `Unreachable` if that takes long."""
        self.request("GET", _VERSION)

    def refusal(self, status: int, server_message: str) -> Refused:
        """The error for a refusal, with what the user can do about it."""
        if right := re.search(r'cannot (\w+) resource "(.*?)"', server_message):
            verb, resource = right.groups()
            message = (
                f"You may not {verb} {resource} in {self.name}; "
                "`farside doctor TARGET` prints the Role to ask for"
            )
        elif status == HTTPStatus.UNAUTHORIZED:
            message = f"{self.name} refused your credentials; log in to the cluster again"
        else:
            message = f"Kubernetes refused: {server_message}"
        return Refused(f"{message.rstrip('.')}.", status)

    def lines(
        self, path: str, method: str = "GET", body: object = None, **query: Any
    ) -> Iterator[bytes]:
        """The lines of an answer, as they come.

        Raises `Unreachable` if it breaks off or falls silent.
        """
        import urllib3

        reply = self._send(method, path, body, query)
        unfinished: list[bytes] = []  # The pieces of a line whose end has yet to come.
        try:
            for chunk in reply.stream(_CHUNK_SIZE):
                *finished, rest = chunk.split(b"\n")
                if finished:
                    finished[0] = b"".join([*unfinished, finished[0]])
                    unfinished = []
                    yield from finished
                unfinished.append(rest)
            if last_line := b"".join(unfinished):
                yield last_line
        except (urllib3.exceptions.HTTPError, OSError) as error:
            cause = _root_cause(error)
            raise Unreachable(f"The cluster {self.name} broke off: {cause}.") from error
        finally:
            if reply.connection:
                reply.close()

    def request(self, method: str, path: str, body: object = None, **query: Any) -> Json:
        """Send a request whose answer is one object."""
        try:
            return dict(json.loads(b"\n".join(self.lines(path, method, body, **query))))
        except ValueError:
            raise Unreachable(f"Something other than {self.name} answers at its address.") from None

    def _request_or_none(
        self, expected: HTTPStatus, method: str, path: str, body: object = None, **query: Any
    ) -> Json | None:
        """Send a request. None if it is refused with the `expected` status."""
        try:
            return self.request(method, path, body, **query)
        except Refused as refusal:
            if refusal.status != expected:
                raise
        return None

    # The server.

    def now(self) -> float:
        """The time by the server's clock, to the second. This computer's may be wrong."""
        return time.monotonic() + self._clock_offset

    @cached_property
    def version(self) -> str:
        """The server's version, such as v1.31.4-eks-2d5f260."""
        return str(self.request("GET", _VERSION)["gitVersion"])

    # Its objects.

    def create(self, resource: str, body: Json) -> Json:
        """Create an object, or find the one that an earlier try created."""
        for pause in _retry_pauses():
            created = self._request_or_none(
                HTTPStatus.CONFLICT, "POST", resource, body, fieldValidation="Strict"
            )
            if created:
                return created
            if existing := self.read(f"{resource}/{body['metadata']['name']}"):
                return existing
            time.sleep(pause)  # A quota that two requests meet at once answers with a conflict too.
        return self.request("POST", resource, body, fieldValidation="Strict")

    def read(self, path: str) -> Json | None:
        """An object, or None if there is none. An empty patch needs no right to `get`."""
        return self.patch(path, {})

    def patch(self, path: str, changes: Json) -> Json | None:
        """Change an object, and return it as it then is. None if there is none."""
        return self._request_or_none(HTTPStatus.NOT_FOUND, "PATCH", path, changes)

    def delete(self, path: str) -> None:
        """Delete an object, and in the background all that it owns. Succeeds if it is gone."""
        options = {"propagationPolicy": "Background"}
        self._request_or_none(HTTPStatus.NOT_FOUND, "DELETE", path, options)

    def delete_as_seen(self, path: str, seen: Json) -> Json | None:
        """Delete an object, unless it has changed since it was `seen`: then return it as it is."""
        preconditions = {"resourceVersion": seen["metadata"]["resourceVersion"]}
        options = {"propagationPolicy": "Background", "preconditions": preconditions}
        try:
            self._request_or_none(HTTPStatus.NOT_FOUND, "DELETE", path, options)
        except Refused as refusal:
            if refusal.status != HTTPStatus.CONFLICT:
                raise
            return self.read(path)
        return None

    def listing(self, path: str, **query: Any) -> Listing:
        items: list[Json] = []
        token = None
        while True:
            paging: Json = {"limit": PAGE_SIZE, "continue": token}
            page = self._request_or_none(HTTPStatus.GONE, "GET", path, **query, **paging)
            if page is None:  # The token has expired, so the list begins again.
                items = []
                token = None
                continue
            items += page["items"] or ()
            token = page["metadata"].get("continue")
            if not token:
                return Listing(items, page["metadata"]["resourceVersion"])

    def list_all(self, path: str, **query: Any) -> list[Json]:
        return self.listing(path, **query).items

    def list_if_allowed(self, path: str, **query: Any) -> list[Json] | None:
        """The objects, or None if the user may not list them."""
        try:
            return self.list_all(path, **query)
        except Refused as refusal:
            if refusal.status != HTTPStatus.FORBIDDEN:
                raise
        return None

    def select(self, resource: str, label: str, values: Collection[str]) -> list[Json]:
        """The objects whose label has one of some values."""
        ordered = sorted(values)
        found = []
        for start in range(0, len(ordered), _VALUES_PER_SELECTOR):
            batch = ",".join(ordered[start : start + _VALUES_PER_SELECTOR])
            found += self.list_all(resource, labelSelector=f"{label} in ({batch})")
        return found


def _retry_pauses() -> list[float]:
    """The pauses between the tries at a request, eight seconds in all.

    They are counted, with no deadline, since one try that hangs would use that up.
    """
    pauses: list[float] = []
    for _ in range(_RETRIES):
        pauses.append(pause_after(sum(pauses), shortest=0.1, longest=4, share=2))
    return pauses


def _error_message(body: bytes) -> str:
    """The message in the server's answer, or else the beginning of whatever has answered."""
    try:
        return str(json.loads(body)["message"])
    except (ValueError, KeyError, TypeError):
        return " ".join(body.decode(errors="replace").split())[:300]


def _root_cause(error: BaseException) -> str:
    while inner := error.__cause__ or error.__context__:
        error = inner
    return str(getattr(error, "strerror", None) or error)


@cache
def _api_of_process(kubeconfig: str | None, place: str, pid: int) -> Api:
    return Api(kubeconfig, place)


def api_at(kubeconfig: str | None, place: str) -> Api:
    """This process's client for a namespace."""
    return _api_of_process(kubeconfig, place, os.getpid())
