"""Serves the page to this machine, and its answers to those who have the token.

The token is no cookie, since a browser would send that to every other port of this machine too.
"""

from __future__ import annotations

import contextlib
import hmac
import itertools
import json
import os
import re
import secrets
import socketserver
from collections.abc import Iterator
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from importlib.resources import files
from urllib.parse import parse_qsl, quote, urlencode

from farside.model.errors import Error, SpecError
from farside.state.home import Home
from farside.state.job_index import DAMAGED
from farside.ui.api import Answer, Answers

_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'"
)
_HEADERS = {
    "Content-Security-Policy": _POLICY,
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}
# With any port, since a tunnel may begin at another.
_LOOPBACK = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d+)?")


class _Refusal(Exception):
    def __init__(self, status: HTTPStatus, why: str) -> None:
        super().__init__(why)
        self.status = status


class Server(socketserver.ThreadingTCPServer):
    """Not `http.server`'s own, which looks up this machine's name as it starts."""

    allow_reuse_address = daemon_threads = True
    request_queue_size = 64

    def __init__(self, home: Home, port: int) -> None:
        self.token = secrets.token_urlsafe(24)
        self.answers = Answers(home)
        self.static = {
            f"/{file.name}": (kind, file.read_bytes())
            for file in (files("farside.ui") / "static").iterdir()
            if (kind := _TYPES.get(os.path.splitext(file.name)[1]))
        }
        self.static["/"] = self.static.pop("/index.html")
        try:
            super().__init__(("127.0.0.1", port), _Request)
        except OSError as problem:
            cure = "Choose another with --port, or leave that out for any free one."
            raise SpecError(f"Port {port} cannot be used: {problem.strerror}. {cure}") from None

    @property
    def address(self) -> str:
        """A browser sends nothing that follows the `#`."""
        return f"http://127.0.0.1:{self.server_address[1]}/#token={self.token}"

    def key(self, job: str, name: str) -> str:
        """A link cannot carry a header, so it has a key that is good for its one file."""
        return hmac.new(self.token.encode(), json.dumps([job, name]).encode(), "sha256").hexdigest()

    def link(self, job: str, name: str = "") -> str:
        """To an output, or with no name to the log."""
        query = {"job": job, "name": name, "key": self.key(job, name)}
        return f"/download?{urlencode(query, errors='surrogateescape')}"


def _count(query: dict[str, str], name: str) -> int:
    if not re.fullmatch(r"[0-9]{1,15}", text := query.get(name, "0")):
        raise SpecError(f"{name}: {text!r} is not a whole number.")
    return int(text)


class _Request(BaseHTTPRequestHandler):
    server: Server
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    timeout = 300

    def log_message(self, format: str, *args: object) -> None:
        pass

    def handle(self) -> None:
        with contextlib.suppress(ConnectionError):  # The page has moved on.
            super().handle()

    def do_GET(self) -> None:
        path, _, rest = self.path.partition("?")
        try:
            self._route(path, dict(parse_qsl(rest, errors="surrogateescape")))
        except _Refusal as refusal:
            self._fail(refusal.status, str(refusal))
        except FileNotFoundError as problem:
            self._fail(HTTPStatus.NOT_FOUND, str(problem))
        except SpecError as problem:
            self._fail(HTTPStatus.BAD_REQUEST, str(problem))
        except Error as problem:
            self._fail(HTTPStatus.BAD_GATEWAY, str(problem))
        except DAMAGED as problem:
            self._fail(HTTPStatus.INTERNAL_SERVER_ERROR, f"This cannot be read ({problem!r}).")

    def do_POST(self) -> None:
        self.close_connection = True  # A body, which is never read, would pass for a request.
        self.do_GET()

    def _route(self, path: str, query: dict[str, str]) -> None:
        # Another site's name may have been made to stand for this machine.
        if not _LOOPBACK.fullmatch(host := self.headers.get("Host", "")):
            raise _Refusal(HTTPStatus.FORBIDDEN, "Open this page as 127.0.0.1 or localhost.")
        if self.command == "GET" and path in self.server.static:  # These hold nothing of a job.
            self._send(HTTPStatus.OK, *self.server.static[path])
            return
        ours = self.headers.get("Origin", f"http://{host}") == f"http://{host}"
        if not ours or self.headers.get("Sec-Fetch-Site", "none") not in ("none", "same-origin"):
            raise _Refusal(HTTPStatus.FORBIDDEN, "Requests from other sites are refused.")
        if (self.command, path) == ("GET", "/download"):
            job, name, answers = query.get("job", ""), query.get("name", ""), self.server.answers
            self._demand(self.server.key(job, name), query.get("key", ""))
            pieces = answers.output(job, name) if name else answers.whole_log(job)
            self._attach(os.path.basename(name) or f"{job}.log", pieces)
        else:
            self._demand(f"Bearer {self.server.token}", self.headers.get("Authorization", ""))
            self._send_json(HTTPStatus.OK, self._answer(f"{self.command} {path}", query))

    @staticmethod
    def _demand(secret: str, given: str) -> None:
        if not hmac.compare_digest(secret.encode(), given.encode(errors="replace")):
            cure = "Open the whole address that `farside ui` printed; each run has a new token."
            raise _Refusal(HTTPStatus.UNAUTHORIZED, cure)

    def _answer(self, route: str, query: dict[str, str]) -> Answer:
        answers, job = self.server.answers, query.get("job", "")
        if route == "GET /api/jobs":
            return answers.jobs(query.get("state", ""), query.get("q", ""), _count(query, "page"))
        if route == "GET /api/job":
            return {**answers.job(job), "log": self.server.link(job)}
        if route == "GET /api/log":
            rank = _count(query, "rank") if "rank" in query else None
            return answers.log(job, _count(query, "offset"), rank)
        if route == "GET /api/plots":
            return answers.plots(job)
        if route == "GET /api/trials":
            return answers.trials(job)
        if route == "GET /api/outputs":
            found = answers.outputs(job)
            for file in found["files"]:
                file["link"] = self.server.link(job, file["name"])
            return found
        if route == "POST /api/cancel":
            return answers.cancel(job)
        raise FileNotFoundError(f"There is no {route}.")

    def _begin(self, status: HTTPStatus, headers: dict[str, str]) -> None:
        self.send_response(status)
        closing = {"Connection": "close"} if self.close_connection else {}
        for name, value in {**_HEADERS, **headers, **closing}.items():
            self.send_header(name, value)
        self.end_headers()

    def _send(self, status: HTTPStatus, kind: str, body: bytes) -> None:
        about = {"Content-Type": f"{kind}; charset=utf-8", "Content-Length": str(len(body))}
        self._begin(status, about)
        self.wfile.write(body)

    def _send_json(self, status: HTTPStatus, answer: Answer) -> None:
        self._send(status, "application/json", json.dumps(answer, allow_nan=False).encode())

    def _fail(self, status: HTTPStatus, why: str) -> None:
        self.close_connection = True
        self._send_json(status, {"error": why})

    def _attach(self, name: str, pieces: Iterator[bytes]) -> None:
        """In chunks, so that a browser can tell a download that broke off from a whole one."""
        first = next(pieces, b"")  # Most failures come now, while they can still be told.
        headers = {
            "Content-Type": "application/octet-stream",
            "Content-Disposition": f"attachment; filename*=UTF-8''{quote(name, errors='replace')}",
            "Transfer-Encoding": "chunked",
        }
        self._begin(HTTPStatus.OK, headers)
        try:
            for data in filter(None, itertools.chain([first], pieces)):
                self.wfile.write(b"%x\r\n%b\r\n" % (len(data), data))
            self.wfile.write(b"0\r\n\r\n")
        except (Error, OSError):
            self.close_connection = True
