"""Finds the credentials that lie in a project's folder, so that they do not travel with it."""

from __future__ import annotations

import os
import subprocess
from collections.abc import Collection

from farside.model.credentials import LARGEST_FILE, has_credential_contents, has_credential_name
from farside.state.files import read_bytes


def is_credential_file(path: str, size: int) -> bool:
    """Whether a file looks like a credential, by its name or, if it is small, by its contents."""
    if has_credential_name(path):
        return True
    if size > LARGEST_FILE or not os.access(path, os.R_OK):
        return False
    text = read_bytes(path).decode("utf-8-sig", errors="replace")
    return has_credential_contents(path, text)


def untracked(root: str, names: Collection[str]) -> list[str]:
    """Return the names that git does not track. Whoever commits a key means to share it."""
    if not names:
        return []
    command = ["git", "ls-files", "-z", "--recurse-submodules"]
    try:
        listed = subprocess.run(command, cwd=root, capture_output=True).stdout
    except OSError:  # There is no git.
        listed = b""
    tracked = os.fsdecode(listed).split("\0")
    return sorted(set(names).difference(tracked))
