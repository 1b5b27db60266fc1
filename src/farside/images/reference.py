"""The names of images, read as Docker reads them."""

from __future__ import annotations

import re
from typing import NamedTuple

from farside.model.errors import SpecError

HUB = "docker.io"

_LABEL = r"[a-zA-Z0-9]+(?:-+[a-zA-Z0-9]+)*"
_HOST = rf"(?:{_LABEL}(?:\.{_LABEL})*|\[[0-9a-fA-F:]+\])(?::[0-9]{{1,5}})?"
_WORD = r"[a-z0-9]+(?:(?:\.|__?|-+)[a-z0-9]+)*"
_REST = rf"({_WORD}(?:/{_WORD})*)(?::(\w[\w.-]{{0,127}}))?(?:@(sha256:[0-9a-f]{{64}}))?"


class Reference(NamedTuple):
    host: str
    repository: str
    tag: str | None = None
    digest: str | None = None

    @classmethod
    def parse(cls, text: str) -> Reference:
        """A tag that was left out is None, not `latest`."""
        host, slash, rest = text.partition("/")
        if not (slash and re.search(r"[.:A-Z]|^localhost$", host)):
            host, rest = HUB, text
        match = re.fullmatch(_REST, rest, re.ASCII)
        if not match or not re.fullmatch(_HOST, host):
            raise SpecError(
                f"{text!r} is not the name of an image. Write it like python:3.12 or "
                "registry.example.org/team/name:tag, with the name in lower case."
            )
        repository, tag, digest = match.groups()
        if host in (HUB, f"index.{HUB}"):
            host, repository = HUB, repository if "/" in repository else f"library/{repository}"
        return cls(host, repository, tag, digest)

    def __str__(self) -> str:
        tag = f":{self.tag}" if self.tag else ""
        return f"{self.host}/{self.repository}{tag}" + (f"@{self.digest}" if self.digest else "")
