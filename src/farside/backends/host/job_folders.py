"""Reads jobs whose folders are on this machine, for a client that is here or elsewhere."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, BinaryIO

from farside.state.home import Home

if TYPE_CHECKING:
    from farside.node.workdir.manifest import Manifest
    from farside.node.workdir.stream import FilePart, FileRequest


class JobFolders:
    """The reading half of a backend. Its imports wait, since most clients read only a result."""

    _home: Home

    def open(self, job: str, name: str, offset: int = 0) -> BinaryIO:
        file = open(self._home.job(job) / name, "rb")  # noqa: SIM115
        if offset:
            file.seek(offset)
        return file

    def files(self, job: str) -> Manifest:
        from farside.node.workdir.scan import list_files

        return list_files(self._home.job(job))

    def read_parts(self, job: str, requests: Sequence[FileRequest]) -> list[FilePart]:
        """One batch of `fetch`, for a client on another machine."""
        from farside.node.workdir.scan import path_of
        from farside.node.workdir.stream import read_parts

        return read_parts(partial(path_of, self._home.job(job)), requests)

    def fetch(self, job: str, requests: Sequence[FileRequest]) -> Iterator[FilePart]:
        from farside.node.workdir.stream import stream_parts

        return stream_parts(partial(self.read_parts, job), requests)
