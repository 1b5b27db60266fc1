"""Files from web servers. They are kept by content, with a note of what each URL gave last."""

from __future__ import annotations

import base64
import hashlib
import http.client
import netrc
import os
import re
import socket
import ssl
import string
import time
from collections.abc import Callable
from typing import Any
from urllib.error import HTTPError, URLError
from urllib.parse import SplitResult, quote, unquote, urlsplit
from urllib.request import BaseHandler, Request, build_opener

from farside.model.errors import TargetError
from farside.model.units import MIB, format_progress
from farside.state.build_once import alone_at, key_of, once
from farside.state.files import read_json, write_json

TIMEOUT = 60
PAUSES = (0, 1, 3, 9)  # Before each try.
_VALIDATORS = {"ETag": "If-None-Match", "Last-Modified": "If-Modified-Since"}
_BROKEN = (URLError, http.client.HTTPException, ConnectionError, socket.timeout, ssl.SSLError)


def fetch(source: str, cache: str, progress: Callable[[str], None]) -> str:
    url = urlsplit(quote(source, string.punctuation))
    if not re.fullmatch(r"(sha256=[0-9a-fA-F]{64})?", url.fragment):
        raise TargetError("Only sha256= and 64 hex digits may follow #. In a name, write %23.")
    pin = url.fragment[-64:].lower()
    name = re.sub(r"[\0-\x1f/\\]", "_", unquote(url.path.rpartition("/")[2]))
    name = name.encode()[-255:].decode(errors="ignore") if name.strip(".") else "download"

    def kept(digest: str) -> str:
        return f"{cache}/{key_of(digest, name)}/{name}"

    base = f"{cache}/{key_of(pin or source)}"
    # Where the file belongs is known only when it is here, so `once` alone would fetch it twice.
    with alone_at(base) as part:
        if pin and os.path.exists(kept(pin)):
            return kept(pin)
        note = read_json(f"{base}.json") if os.path.exists(f"{base}.json") else {}
        if pin or (note and not os.path.exists(kept(note["sha256"]))):
            note = {}
        note = _download(url, note, part, progress)
        if pin and note["sha256"] != pin:
            raise TargetError(
                f"The download's SHA-256 is {note['sha256']}, not {pin}. "
                "Check the URL, or change #sha256= if the file was meant to change."
            )
        once(os.path.dirname(kept(note["sha256"])), lambda to: _keep(part, to, name))
        write_json(f"{base}.json", note)
    return kept(note["sha256"])


def _keep(part: str, folder: str, name: str) -> None:
    os.mkdir(folder)
    os.chmod(part, 0o444)
    os.rename(part, f"{folder}/{name}")


def _download(
    url: SplitResult, note: dict[str, Any], part: str, progress: Callable[[str], None]
) -> dict[str, Any]:
    """Write `part` and return its note, or return `note` if that is still true."""
    bare = url._replace(netloc=url.netloc.rpartition("@")[2], fragment="")
    opener = build_opener(_Headers(bare, _login(url), note))
    cure = "Check the URL and the network."
    for pause in PAUSES:
        time.sleep(pause)
        try:
            with opener.open(bare.geturl(), timeout=TIMEOUT) as reply:
                digest = _save(reply, part, progress)
            ask = {ask: reply.headers[h] for h, ask in _VALIDATORS.items() if h in reply.headers}
            return {"sha256": digest, "place": _place(reply.url), "ask": ask}
        except HTTPError as error:
            error.close()
            if error.code == 304 and note:
                return note
            cause = f"HTTP {error.code} {http.client.responses.get(error.code, '')}".strip()
            if error.code in (401, 403):
                cure = "Put a login in ~/.netrc, or renew the link if it has expired."
            if error.code < 500 and error.code not in (408, 429):
                break
        except _BROKEN as error:
            cause = str(getattr(error, "reason", error))
    raise TargetError(f"{_place(bare.geturl())} could not be fetched ({cause}). {cure}")


def _save(reply: http.client.HTTPResponse, part: str, progress: Callable[[str], None]) -> str:
    digest, total = hashlib.sha256(), getattr(reply, "length", None)
    with open(part, "wb") as file:
        while chunk := reply.read1(MIB):
            file.write(chunk)
            digest.update(chunk)
            progress(format_progress(file.tell(), total))
        if total and file.tell() < total:
            raise ConnectionError(f"it ended after {format_progress(file.tell(), total)}")
    return digest.hexdigest()


def _place(url: str) -> str:
    return url.partition("?")[0]


def _login(url: SplitResult) -> str | None:
    if url.username:
        return unquote(f"{url.username}:{url.password or ''}")
    path = os.path.expanduser(os.environ.get("NETRC", "~/.netrc"))
    try:
        found = netrc.netrc(path).authenticators(url.hostname or "")
    except OSError:
        return None
    except (netrc.NetrcParseError, UnicodeError):  # Their text can quote a password.
        raise TargetError(f"{path} is not a valid netrc file. Mend or remove it.") from None
    return f"{found[0]}:{found[2]}" if found else None


class _Headers(BaseHandler):
    """At each redirect, gives the login only to its server and validators only to their file."""

    def __init__(self, url: SplitResult, login: str | None, note: dict[str, Any]) -> None:
        self.origins = {url[:2], ("https", url.netloc)}
        self.login, self.note = login, note

    def http_request(self, request: Request) -> Request:
        headers = {"User-Agent": "farside"}  # Many servers refuse urllib's.
        if _place(request.full_url) == self.note.get("place"):
            headers.update(self.note["ask"])
        if self.login and urlsplit(request.full_url)[:2] in self.origins:
            headers["Authorization"] = f"Basic {base64.b64encode(self.login.encode()).decode()}"
        for name, value in headers.items():
            request.add_unredirected_header(name, value)
        return request

    https_request = http_request
