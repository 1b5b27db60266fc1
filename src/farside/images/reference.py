"""The names of images, read as Docker reads them."""

from __future__ import annotations

import re
from typing import NamedTuple

from farside.model.errors import SpecError

HUB = "docker.io"

_LABEL = r"[a-zA-Z0-9]+(?:-+[a-zA-Z0-9]+)*"
_HOST = rf"(?:{_LABEL}(?:\.{_LABEL})*|\[[0-9a-fA-F:]+\])(?::[0-9]{{1,5}})?"
_WORD = r"[a-z0-9]+(?:(?:\.|__?|-+)[a-z0-9]+)*"
_AFTER_HOST = (
    rf"(?P<repository>{_WORD}(?:/{_WORD})*)"
    r"(?::(?P<tag>\w[\w.-]{0,127}))?"
    r"(?:@(?P<digest>sha256:[0-9a-f]{64}))?"
)
_SHORT_ID_LENGTH = 12


class Reference(NamedTuple):
    """An image's name in its parts: `host/repository:tag@digest`."""

    host: str
    repository: str
    tag: str | None = None
    digest: str | None = None

    @classmethod
    def parse(cls, text: str) -> Reference:
        """Read a name such as `python:3.12`. A tag that was left out is None, not `latest`."""
        host, rest = _split_host(text)
        parts = re.fullmatch(_AFTER_HOST, rest, re.ASCII)
        if not parts or not re.fullmatch(_HOST, host):
            raise SpecError(
                f"{text!r} is not the name of an image. Write it like python:3.12 or "
                "registry.example.org/team/name:tag, with the name in lower case."
            )
        repository = parts["repository"]
        if host == f"index.{HUB}":
            host = HUB
        if host == HUB and "/" not in repository:
            repository = f"library/{repository}"
        return cls(host, repository, parts["tag"], parts["digest"])

    def __str__(self) -> str:
        text = f"{self.host}/{self.repository}"
        if self.tag:
            text += f":{self.tag}"
        if self.digest:
            text += f"@{self.digest}"
        return text


def _split_host(text: str) -> tuple[str, str]:
    """A name's host and the rest. Unless its first part looks like a host, it is Docker Hub's."""
    first, slash, rest = text.partition("/")
    if slash and re.search(r"[.:A-Z]|^localhost$", first):
        return first, rest
    return HUB, text


def short_id(digest: str) -> str:
    """The first digits of a digest, as Docker shows them."""
    return digest.removeprefix("sha256:")[:_SHORT_ID_LENGTH]
