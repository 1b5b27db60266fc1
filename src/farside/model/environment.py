"""The packages that a job is to have."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

Index = Sequence[Sequence[str]]  # pip's options on where packages come from: (name, value) pairs.
Sources = Mapping[str, Sequence[Sequence[str]]]  # By package, the fields of each `Source`.


class Source(NamedTuple):
    """An index that a project has chosen for one package."""

    url: str
    format: str = "simple"  # Or "flat", for a page or folder of files.
    marker: str = ""  # On which machines the choice holds; if empty, on all.


class Environment(NamedTuple):
    """Stored as a blob. Equal ones on the same Python are built once."""

    required: Sequence[str] = ()
    optional: Sequence[str] = ()  # Left out, with a note, if they cannot be installed.
    constraints: Sequence[str] = ()
    preferred: Sequence[str] = ()  # Versions to take where the rest leaves a choice.
    wheels: Mapping[str, str] = {}  # Blobs by file name, for what no index has.
    indexes: Index = ()  # From the project's files; the user's own settings are never stored.
    gpu: bool = False
    origin: str = ""  # The name of the file that declared them.
    sources: Sources = {}
    overrides: Sequence[str] = ()  # They take the place of what other packages ask for.
    hashes: Mapping[str, Sequence[str]] = {}  # By `name==version`, those that its files may have.


def canonical(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def name_of(requirement: str) -> str:
    """The package that a requirement names, or nothing for a bare URL."""
    named = re.match(r"\s*([A-Za-z0-9][\w.-]*)(?![\w.+-]*://)", requirement)
    return canonical(named[1]) if named else ""


def pin_of(requirement: str) -> str:
    """`name==version`, if a requirement is for one version; else nothing."""
    version = re.match(r"[^;@]*?==\s*([\w.+!-]+)\s*(;|$)", requirement)
    return f"{name_of(requirement)}=={version[1]}" if version else ""
