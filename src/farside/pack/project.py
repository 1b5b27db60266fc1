"""Finds the project that a folder belongs to, and lists its files."""

from __future__ import annotations

import os
import subprocess
from collections.abc import Iterator
from typing import Any

from farside.pack.stamps import Memo

_ENVIRONMENT_MARKS = ("pyvenv.cfg", "conda-meta")
_NEVER = (".git", "__pycache__", "node_modules", "site-packages")


def nearest(folder: str, name: str) -> str | None:
    """The closest folder, from this one upwards, that holds `name`."""
    while not os.path.exists(os.path.join(folder, name)):
        if folder == os.path.dirname(folder):
            return None
        folder = os.path.dirname(folder)
    return folder


def find_project(folder: str) -> str | None:
    """The enclosing git work tree, else the nearest folder with a pyproject.toml.

    A home folder is no project, even if its dotfiles are kept in git.
    """
    home = os.path.realpath(os.path.expanduser("~"))
    roots = (nearest(folder, mark) for mark in (".git", "pyproject.toml"))
    return next((root for root in roots if root not in (None, home, "/")), None)


def _ask_git(root: str) -> list[str] | None:
    command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    environment = {n: v for n, v in os.environ.items() if n not in ("GIT_DIR", "GIT_INDEX_FILE")}
    try:
        reply = subprocess.run(command, cwd=root, env=environment, capture_output=True, check=True)
    except (OSError, subprocess.CalledProcessError):  # No git, or a tree that it does not trust.
        return None
    return os.fsdecode(reply.stdout).split("\0")[:-1]


def _walk(folder: str, prefix: str, rules: list[tuple[str, Any]]) -> Iterator[str]:
    """The files that git would add, worked out from the .gitignore files alone."""
    try:
        entries = {entry.name: entry for entry in os.scandir(folder)}
    except OSError:
        return
    if prefix and not entries.keys().isdisjoint(_ENVIRONMENT_MARKS):
        return
    if ".gitignore" in entries:
        from pathspec import GitIgnoreSpec

        with open(entries[".gitignore"], encoding="utf-8-sig", errors="replace") as file:
            rules = [(prefix, GitIgnoreSpec.from_lines(file)), *rules]
    for name, entry in entries.items():
        path = prefix + name + ("/" if entry.is_dir(follow_symlinks=False) else "")
        verdicts = (spec.check_file(path[len(base) :]).include for base, spec in rules)
        if name in _NEVER or next((v for v in verdicts if v is not None), False):
            continue
        yield from _walk(entry.path, path, rules) if path.endswith("/") else [path]


def _without_environments(names: list[str]) -> list[str]:
    marked = (name.partition(f"/{mark}") for name in names for mark in _ENVIRONMENT_MARKS)
    environments = tuple({f"{folder}/" for folder, found, _ in marked if found})
    return [name for name in names if not name.startswith(environments)]


def _list(root: str) -> tuple[list[str], list[str]]:
    """The Python files, and the folders and ignore files that decide which those are."""
    names = _ask_git(root) if os.path.exists(f"{root}/.git") else None
    names = _without_environments(list(_walk(root, "", [])) if names is None else names)
    folders = {""}
    for folder in {os.path.dirname(name) for name in names}:
        while folder not in folders:
            folders.add(folder)
            folder = os.path.dirname(folder)
    python = [f"{root}/{name}" for name in names if name.endswith(".py")]
    ignores = [name for name in names if name.endswith(".gitignore")]
    watched = [f"{root}/{name}" for name in (*folders, *ignores)]
    # git lists a nested repository as one entry that ends in a slash, and a submodule as a file.
    for name in names if ".gitmodules" in names else (n for n in names if n.endswith("/")):
        inner = f"{root}/{name.rstrip('/')}"
        if os.path.exists(f"{inner}/.git") and not os.path.islink(inner):
            more = _list(inner)
            python, watched = python + more[0], watched + more[1]
    return python, watched


python_files = Memo(_list)
