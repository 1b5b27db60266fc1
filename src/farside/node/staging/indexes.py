"""Tells uv where packages come from, and how to reach those places."""

from __future__ import annotations

import json
import os
import re
import urllib.parse
from collections.abc import Iterator

from farside.model.environment import Index, Source, Sources

_PASSED_ON = r"(?i)(https?|all|no)_proxy|UV_(HTTP_\w+|CONCURRENT_\w+|NATIVE_TLS|PRERELEASE|OFFLINE)"
_CPU_ONLY = r"/whl/(\w+/)?cpu\b"  # PyTorch's builds without CUDA.


class Indexes:
    """Variables, not arguments: a URL may hold a password."""

    def __init__(self, index: Index, gpu: bool, sources: Sources | None = None) -> None:
        def suits(url: str) -> bool:
            return not (gpu and re.search(_CPU_ONLY, url))

        self.pairs = [(name, _expanded(value)) for name, value in index if suits(value)]
        self._sources = [
            (package, Source(_expanded(url), *rest))
            for package, given in (sources or {}).items()
            for url, *rest in given
            if suits(url)
        ]
        urls = dict.fromkeys(source.url for _, source in self._sources)
        self._names = {url: f"source{number}" for number, url in enumerate(urls)}

    def tables(self) -> str:
        """The tables of a pyproject.toml that tie packages to their indexes. They have no login."""
        by_package: dict[str, list[str]] = {}
        indexes = {}
        for package, source in self._sources:
            name, url = self._names[source.url], re.sub(r"//[^/]*@", "//", _as_url(source.url))
            marker = f", marker = {toml_text(source.marker)}" if source.marker else ""
            by_package.setdefault(package, []).append(f'{{index = "{name}"{marker}}}')
            indexes[name] = (
                f'[[tool.uv.index]]\nname = "{name}"\nurl = {toml_text(url)}\n'
                f"format = {toml_text(source.format)}\nexplicit = true\n"
            )
        lines = (f"{toml_text(name)} = [{', '.join(each)}]\n" for name, each in by_package.items())
        return "".join(["[tool.uv.sources]\n", *lines, *indexes.values()])

    def _logins(self) -> Iterator[tuple[str, str]]:
        for url, name in self._names.items():
            parts = urllib.parse.urlsplit(url)
            for field, value in {"USERNAME": parts.username, "PASSWORD": parts.password}.items():
                if value:
                    yield f"UV_INDEX_{name.upper()}_{field}", urllib.parse.unquote(value)

    def _all(self, name: str) -> list[str]:
        values = (value for each, value in self.pairs if each == name)
        return [v for v in dict.fromkeys(values) if os.path.exists(_local_path(v) or "/")]

    def _further(self) -> list[str]:
        """The indexes that come before the default. With uv's own, the first to have a name wins.

        A project that names its own is uv's, and uv reads none of pip's.
        """
        of_project = self._all("project-index")
        of_pip = [] if of_project else self._all("extra-index-url")
        return [*of_project, *self._all("uv-index"), *of_pip]

    def flags(self) -> list[str]:
        return ["--no-index"] * bool(self._all("no-index")) + ["--pre"] * bool(self._all("pre"))

    def variables(self) -> dict[str, str]:
        ours = {
            "UV_DEFAULT_INDEX": self._all("index-url")[-1:],
            "UV_INDEX": [" ".join(map(_as_url, self._further()))],
            "UV_EXCLUDE_NEWER": self._all("exclude-newer")[-1:],
            "UV_RESOLUTION": self._all("resolution")[-1:],
            "UV_PRERELEASE": self._all("prerelease")[-1:],
            "UV_FIND_LINKS": [",".join(map(_as_url, self._all("find-links")))],
            "UV_INSECURE_HOST": [" ".join(self._all("trusted-host"))],
            "UV_INDEX_STRATEGY": self._all("index-strategy")[-1:],
            "SSL_CERT_FILE": self._all("cert")[-1:],
            "NETRC": self._all("netrc")[-1:],
        }
        passed = {
            name: value for name, value in os.environ.items() if re.fullmatch(_PASSED_ON, name)
        }
        passed.update(self._logins())
        return {**passed, **{name: value[0] for name, value in ours.items() if any(value)}}

    def paths(self) -> Iterator[str]:
        """The files and folders of this machine that uv will read."""
        for name, value in [*self.pairs, *(("index-url", url) for url in self._names)]:
            if (path := _local_path(value)) and os.path.exists(path):
                # An index of links keeps its files beside itself.
                beside = "index" in name and os.path.basename(path) == "simple"
                yield os.path.dirname(path) if beside and path.count("/") > 2 else path


def toml_text(value: object) -> str:
    """A string, or a list of strings, as TOML writes it."""
    return json.dumps(value, ensure_ascii=False)


def _expanded(url: str) -> str:
    """Fill in each `${NAME}`, which keeps a password out of a requirements file."""

    def value_of(reference: re.Match[str]) -> str:
        value = os.environ.get(reference[1], "")
        return urllib.parse.quote(value, safe="") if reference[1].startswith("UV_INDEX_") else value

    return re.sub(r"\$\{(\w+)\}", value_of, url)


def _local_path(value: str) -> str | None:
    if value.startswith("file:"):
        value = urllib.parse.unquote(urllib.parse.urlsplit(value).path)
    return os.path.normpath(value) if value.startswith("/") else None


def _as_url(value: str) -> str:
    return f"file://{urllib.parse.quote(value)}" if value.startswith("/") else value
