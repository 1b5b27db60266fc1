"""The kinds of garbage, and which names in a state folder are farside's own."""

from __future__ import annotations

import contextlib
import os
import re

from farside.state.files import within
from farside.state.home import SCRATCH_LINK, Home

# The kinds of garbage. All but the last two are also folders of the home.
BLOBS = "blobs"
ENVIRONMENTS = "environments"
RUNTIME_BUNDLES = "kits"
INPUTS = "inputs"
LAYERS = "layers"
IMAGES = "images"
DRAFTS = "drafts"
RECORDS = "records"

INDEX = "index.jsonl"
TRASH = "trash-"
TREE_CACHE = "tree-"  # Begins the name of a blob that remembers a project's last snapshot.

# The names that farside gives. A state folder may also have its user's `inputs` or `jobs/20240101`.
JOB_ID = r"\d[0-9a-z]{6}[a-z]"
OWN_NAME = rf"\.?((tree-|data-|python-)?[0-9a-f]{{16,64}}|(job|checkpoint)-{JOB_ID})(\..+)?"


def names_in(home: Home, folder: str, pattern: str = OWN_NAME) -> list[str]:
    """The names in a folder of the home that match a pattern.

    Empty for a folder that is, or lies behind, a link: what is there may be anybody's. The link to
    the home's own folder on scratch is the exception.
    """
    path = f"{home.path}/{folder}"
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        path_without_links = f"{os.path.realpath(home.path)}/{folder}".rstrip("/")
        if within(folder, SCRATCH_LINK):
            path_without_links = home.bulk + folder.removeprefix(SCRATCH_LINK)
        if os.path.realpath(path) == path_without_links:
            return sorted(name for name in os.listdir(path) if re.fullmatch(pattern, name))
    return []
