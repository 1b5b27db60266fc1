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
from farside.state.build_once import once
from farside.state.files import read_json, remove_tree, write_json

MTIME = 315532800  # 1980, the earliest time that a zip file can hold.


class Layer(NamedTuple):
    path: str
    digest: str
    size: int
    diff_id: str  # The digest before compression.
    title: str


def make_layer(cache: str, key: str, title: str, fill: Callable[[str], None]) -> Layer:
    """The layer under `key`. If there is none, `fill` gets a folder that stands for `/`."""

    def make(draft: str) -> None:
        root, path = f"{draft}/root", f"{draft}/layer.tar.gz"
        umask = os.umask(0o022)  # So that a folder is world-writable only on purpose.
        try:
            os.makedirs(root)
            fill(root)
        finally:
            os.umask(umask)
        with (
            open(path, "wb") as file,
            gzip.GzipFile("", "wb", compresslevel=1, fileobj=file, mtime=0) as packed,
            tarfile.open(fileobj=packed, mode="w", encoding="utf-8") as archive,
        ):
            _add(archive, root, "")
        remove_tree(root)
        with open(path, "rb") as blob, gzip.open(path) as unpacked:
            facts = _digest(blob), os.path.getsize(path), _digest(unpacked)
        write_json(f"{draft}/facts.json", facts)

    folder = once(f"{cache}/{key}", make)
    digest, size, diff_id = read_json(f"{folder}/facts.json")
    return Layer(f"{folder}/layer.tar.gz", digest, size, diff_id, title)


def _add(archive: tarfile.TarFile, root: str, folder: str) -> None:
    for name in sorted(os.listdir(f"{root}/{folder}"), key=os.fsencode):
        entry = tarfile.TarInfo(folder + name)
        path = f"{root}/{entry.name}"
        mode = os.lstat(path).st_mode
        entry.mtime = MTIME
        if name.startswith(".wh."):
            raise SpecError(f"In an image, /{entry.name} would mark a deletion; rename it.")
        if stat.S_ISLNK(mode):
            entry.type, entry.mode, entry.linkname = tarfile.SYMTYPE, 0o777, os.readlink(path)
            archive.addfile(entry)
        elif stat.S_ISDIR(mode):
            entry.type, entry.mode = tarfile.DIRTYPE, 0o777 if mode & stat.S_IWOTH else 0o755
            archive.addfile(entry)
            _add(archive, root, f"{entry.name}/")
        elif stat.S_ISREG(mode):
            entry.size, entry.mode = os.path.getsize(path), 0o755 if mode & 0o111 else 0o644
            with open(path, "rb") as file:
                archive.addfile(entry, file)
        else:
            raise SpecError(f"/{entry.name} is not a file, a folder or a link; leave it out.")


def _digest(file: io.BufferedIOBase) -> str:
    hashed = hashlib.sha256()
    while chunk := file.read(2**20):
        hashed.update(chunk)
    return f"sha256:{hashed.hexdigest()}"
