"""The user's own settings for pip and uv on where packages come from, as one list."""

from __future__ import annotations

import os
import re
import urllib.parse
from collections.abc import Iterator, Mapping
from typing import Any

from farside.config.documents import read_toml
from farside.node.staging.pip_config import config_folders, pip_indexes

Pairs = Iterator[tuple[str, str]]

_UV_VARIABLES = {
    "UV_INDEX_URL": "index-url",
    "UV_DEFAULT_INDEX": "index-url",
    "UV_EXTRA_INDEX_URL": "extra-index-url",
    "UV_INDEX": "uv-index",
    "UV_FIND_LINKS": "find-links",
    "UV_INSECURE_HOST": "trusted-host",
    "UV_INDEX_STRATEGY": "index-strategy",
    "SSL_CERT_FILE": "cert",
}


def url_of(index: Mapping[str, Any], folder: str) -> str:
    """That of one of uv's indexes. Its login is left to the variables of whoever builds."""
    url = urllib.parse.urlsplit(index["url"])
    if not url.scheme:
        return os.path.normpath(os.path.join(folder, index["url"]))
    variable = "UV_INDEX_" + re.sub(r"\W", "_", index.get("name", "")).upper()
    if f"{variable}_PASSWORD" in os.environ:
        url = url._replace(netloc=f"${{{variable}_USERNAME}}:${{{variable}_PASSWORD}}@{url.netloc}")
    return str(url.geturl())


def from_uv_table(table: Mapping[str, Any], folder: str, extra: str = "project-index") -> Pairs:
    """From uv.toml or `[tool.uv]`, in a file of `folder`. `extra` names its further indexes."""
    for name in ("exclude-newer", "resolution", "prerelease"):
        if name in table:
            yield name, str(table[name])
    for source in (table, table.get("pip", {})):
        for name in (
            "index-url",
            "extra-index-url",
            "find-links",
            "allow-insecure-host",
            "no-index",
        ):
            values = source.get(name) or []
            for value in values if isinstance(values, list) else [values]:
                yield name.replace("allow-insecure", "trusted"), str(value)
    for index in table.get("index", ()):
        if index.get("explicit") and not index.get("default"):
            continue  # It serves only the packages that name it as their source.
        kind = "index-url" if index.get("default") else extra
        yield "find-links" if index.get("format") == "flat" else kind, url_of(index, folder)
    # An index that is not explicit is trusted over the default one, for every package that it has.
    if any(not (i.get("explicit") or i.get("default")) for i in table.get("index", ())):
        yield "index-strategy", table.get("index-strategy", "first-index")


def user_indexes(environment: Mapping[str, str]) -> list[tuple[str, str]]:
    """Later ones win. They may hold passwords, so they go only in a job's queue entry."""
    pairs = pip_indexes(environment)
    files = [f"{folder}/uv/uv.toml" for folder in config_folders(environment)]
    for path in filter(None, [*files, environment.get("UV_CONFIG_FILE")]):
        pairs += from_uv_table(read_toml(path), os.path.dirname(os.path.abspath(path)), "uv-index")
    if environment.get("UV_INDEX") or environment.get("UV_EXTRA_INDEX_URL"):
        pairs.append(("index-strategy", "first-index"))
    for variable, name in _UV_VARIABLES.items():
        values = re.findall(r"[^\s,]+", environment.get(variable, ""))
        pairs += [(name, re.sub(r"^[\w-]+=", "", value)) for value in values]
    return [*pairs, ("netrc", environment.get("NETRC") or os.path.expanduser("~/.netrc"))]
