"""Describes an input of this machine for sending. Its files are read where they are."""

from __future__ import annotations

import contextlib
import hashlib
import json
import marshal
import os
import stat
import time
from collections.abc import Callable, Collection

from farside.model.units import format_progress
from farside.node.workdir.baseline import walk
from farside.state import blobs
from farside.state.files import (
    Stamp,
    files_under,
    inner_link,
    read_bytes,
    settled,
    stamp,
    write_whole,
)
from farside.state.home import Home


def describe(
    home: Home, path: str, progress: Callable[[str], object]
) -> tuple[str, dict[str, str]]:
    """The digest of its list of files, and by digest the paths of those files and that list."""
    began, memory = time.time_ns(), f"{home.blobs}/data-{blobs.digest_of(os.fsencode(path))}"
    known: dict[str, tuple[Stamp, str]] = {}
    with contextlib.suppress(EOFError, ValueError, TypeError):
        known = marshal.loads(read_bytes(memory))
    links = _inner_links(path)
    files = (file for file in files_under(path, follow=True) if not _is_through(file, links))
    marks = {file: mark for file in files if (mark := stamp(file))}
    changed = [file for file, mark in marks.items() if known.get(file, [None])[0] != mark]
    done, total = 0, sum(marks[file][2] for file in changed)
    for file in changed:
        digest = hashlib.sha256()
        with open(file, "rb") as stream:
            while chunk := stream.read(2**20):
                digest.update(chunk)
                progress(f"Reading {path}: {format_progress(done := done + len(chunk), total)}.")
        known[file] = marks[file], digest.hexdigest()
    above = os.path.dirname(path)
    listed = {os.path.relpath(f, above): [known[f][1], os.access(f, os.X_OK)] for f in marks}
    manifest = {"name": os.path.basename(path), "files": listed}
    if links:
        manifest["links"] = {os.path.relpath(link, above): text for link, text in links.items()}
    blob = blobs.put(home, json.dumps(manifest, sort_keys=True).encode())
    if changed:
        write_whole(
            memory, [marshal.dumps({f: known[f] for f in marks if settled(marks[f], began)})]
        )
    return blob, {**{known[file][1]: file for file in marks}, blob: f"{home.blobs}/{blob}"}


def _inner_links(top: str) -> dict[str, str]:
    """The texts of the links that stay within a folder, by path."""
    links = (top + path for path, found in walk(top) if stat.S_ISLNK(found.st_mode))
    return {link: text for link in links if (text := inner_link(link, top))}


def _is_through(path: str, links: Collection[str]) -> bool:
    while links and path and path not in links:
        path = path.rpartition("/")[0]
    return path in links
