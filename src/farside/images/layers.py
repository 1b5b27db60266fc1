"""Layers of an image, in which the same files always give the same bytes."""

from __future__ import annotations

import gzip
import hashlib
import io
import os
import stat
import tarfile
from collections.abc import Callable
from typing import NamedTuple

from farside.model.errors import SpecError
from farside.model.units import MIB
from farside.state.build_once import once
from farside.state.files import read_json, remove_tree, write_json

_MTIME = 315532800  # 1980, the earliest time that a zip file can hold.
_ANY_EXECUTE_BIT = 0o111


class Layer(NamedTuple):
    """A gzipped tar archive on this machine."""

    path: str
    digest: str
    size: int
    diff_id: str  # The digest before compression.
    title: str


def make_layer(cache: str, key: str, title: str, fill: Callable[[str], None]) -> Layer:
    """The layer under `key`. If there is none, `fill` gets a folder that stands for `/`."""

    def make(draft: str) -> None:
        root = f"{draft}/root"
        path = f"{draft}/layer.tar.gz"
        umask = os.umask(0o022)  # So that a folder is world-writable only on purpose.
        try:
            os.makedirs(root)
            fill(root)
        finally:
            os.umask(umask)
        _write_archive(path, root)
        remove_tree(root)
        with open(path, "rb") as compressed, gzip.open(path) as uncompressed:
            digest = _digest(compressed)
            diff_id = _digest(uncompressed)
        write_json(f"{draft}/facts.json", [digest, os.path.getsize(path), diff_id])

    folder = once(f"{cache}/{key}", make)
    digest, size, diff_id = read_json(f"{folder}/facts.json")
    return Layer(f"{folder}/layer.tar.gz", digest=digest, size=size, diff_id=diff_id, title=title)


def _write_archive(path: str, root: str) -> None:
    with (
        open(path, "wb") as file,
        gzip.GzipFile("", "wb", compresslevel=1, fileobj=file, mtime=0) as compressed,
        tarfile.open(fileobj=compressed, mode="w", encoding="utf-8") as archive,
    ):
        _add_folder(archive, root, "")


def _add_folder(archive: tarfile.TarFile, root: str, prefix: str) -> None:
    """Add all that is below `root/prefix`, with no owner, time or mode of this machine's."""
    for name in sorted(os.listdir(f"{root}/{prefix}"), key=os.fsencode):
        entry = tarfile.TarInfo(prefix + name)
        entry.mtime = _MTIME
        path = f"{root}/{entry.name}"
        mode = os.lstat(path).st_mode
        if name.startswith(".wh."):
            raise SpecError(f"In an image, /{entry.name} would mark a deletion; rename it.")
        if stat.S_ISLNK(mode):
            entry.type = tarfile.SYMTYPE
            entry.mode = 0o777
            entry.linkname = os.readlink(path)
            archive.addfile(entry)
        elif stat.S_ISDIR(mode):
            entry.type = tarfile.DIRTYPE
            entry.mode = 0o777 if mode & stat.S_IWOTH else 0o755
            archive.addfile(entry)
            _add_folder(archive, root, f"{entry.name}/")
        elif stat.S_ISREG(mode):
            entry.size = os.path.getsize(path)
            entry.mode = 0o755 if mode & _ANY_EXECUTE_BIT else 0o644
            with open(path, "rb") as file:
                archive.addfile(entry, file)
        else:
            raise SpecError(f"/{entry.name} is not a file, a folder or a link; leave it out.")


def _digest(file: io.BufferedIOBase) -> str:
    hashed = hashlib.sha256()
    while chunk := file.read(MIB):
        hashed.update(chunk)
    return f"sha256:{hashed.hexdigest()}"
