"""The URLs of targets that are reached over SSH, and of their jobs."""

from __future__ import annotations

import urllib.parse
from collections.abc import Mapping
from typing import NamedTuple

from farside.backends.settings import Parsers
from farside.model.text import text

FAR_HOME = "~/.local/state/farside"
# What it takes to reach a job again, and so is kept in its URL.
CONNECTION_SETTINGS: Parsers = {"ssh_config": text, "home": text, "python": text}


class SplitUrl(NamedTuple):
    host: str
    path: str
    settings: dict[str, object]  # The target's, with any that the URL holds.


def split_url(url: str, settings: Mapping[str, object]) -> SplitUrl:
    address, _, query = url.partition("://")[2].partition("?")
    host, _, path = address.partition("/")
    return SplitUrl(host, path, {**dict(urllib.parse.parse_qsl(query)), **settings})


def job_url(scheme: str, host: str, settings: Mapping[str, object]) -> str:
    kept = {name: settings[name] for name in CONNECTION_SETTINGS if name in settings}
    query = urllib.parse.urlencode(kept, safe="/~")
    return f"{scheme}://{host}?{query}" if query else f"{scheme}://{host}"
