"""Describes an input of this machine for sending. Its files are read where they are."""

from __future__ import annotations

import hashlib
import json
import marshal
import os
import stat
import time
from collections.abc import Callable, Collection

from farside.model.units import MIB, format_progress
from farside.node.workdir.baseline import walk
from farside.state import blobs
from farside.state.files import (
    Stamp,
    files_under,
    inner_link,
    is_settled,
    read_bytes,
    size_of,
    stamp,
    write_whole,
)
from farside.state.home import Home

# By path, a file's stamp and the digest that it had then. Plain tuples, for `marshal`.
_Digests = dict[str, tuple[Stamp, str]]


def describe(
    home: Home, path: str, progress: Callable[[str], object]
) -> tuple[str, dict[str, str]]:
    """Store the listing of an input's files as a blob.

    Returns the listing's digest, and by digest the paths of those files and of the listing.
    """
    began = time.time_ns()
    links = _inner_links(path)
    stamps = {}
    for file in files_under(path, follow=True):
        if _is_through(file, links):
            continue
        if file_stamp := stamp(file):
            stamps[file] = file_stamp

    cache = f"{home.blobs}/data-{blobs.digest_of(os.fsencode(path))}"
    digests = _still_valid(_read_cache(cache), stamps)
    changed = {file: size_of(stamps[file]) for file in stamps if file not in digests}
    digests.update(_read_digests(changed, lambda so_far: progress(f"Reading {path}: {so_far}.")))
    blob = blobs.put(home, _listing(path, digests, links))
    if changed:
        known = {
            file: (stamps[file], digests[file])
            for file in stamps
            if is_settled(stamps[file], began)
        }
        write_whole(cache, [marshal.dumps(known)])

    paths = {digests[file]: file for file in stamps}
    paths[blob] = f"{home.blobs}/{blob}"
    return blob, paths


def _read_cache(path: str) -> _Digests:
    try:
        known: _Digests = marshal.loads(read_bytes(path))
    except (EOFError, ValueError, TypeError):  # It is missing or damaged.
        return {}
    return known


def _still_valid(known: _Digests, stamps: dict[str, Stamp]) -> dict[str, str]:
    """The known digests of the files that still have the same stamps, by path."""
    return {file: digest for file, (then, digest) in known.items() if stamps.get(file) == then}


def _read_digests(sizes: dict[str, int], progress: Callable[[str], object]) -> dict[str, str]:
    """Read the files that `sizes` has, and return their digests by path."""
    digests = {}
    done = 0
    total = sum(sizes.values())
    for file in sizes:
        digest = hashlib.sha256()
        with open(file, "rb") as stream:
            while chunk := stream.read(MIB):
                digest.update(chunk)
                done += len(chunk)
                progress(format_progress(done, total))
        digests[file] = digest.hexdigest()
    return digests


def _listing(top: str, digests: dict[str, str], links: dict[str, str]) -> bytes:
    """An input's name, files and links as JSON. Their paths begin with that name."""
    parent, name = os.path.split(top)
    files = {
        os.path.relpath(file, parent): [digest, os.access(file, os.X_OK)]
        for file, digest in digests.items()
    }
    listing = {"name": name, "files": files}
    if links:
        listing["links"] = {os.path.relpath(link, parent): text for link, text in links.items()}
    return json.dumps(listing, sort_keys=True).encode()


def _inner_links(top: str) -> dict[str, str]:
    """The texts of the links that stay within a folder, by path."""
    links = {}
    for path, found in walk(top):
        if not stat.S_ISLNK(found.st_mode):
            continue
        if text := inner_link(top + path, top):
            links[top + path] = text
    return links


def _is_through(path: str, links: Collection[str]) -> bool:
    """Whether a path is one of some links, or lies below one."""
    while links and path and path not in links:
        path = path.rpartition("/")[0]
    return path in links
