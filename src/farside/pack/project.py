"""Finds the project that a folder belongs to, and lists its files."""

from __future__ import annotations

import os
import re
import subprocess
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from farside.model.frozen import MOST_CONFIGS, is_config_or_script
from farside.state.files import read_bytes
from farside.state.stat_cache import Memo

_MOST_JSON = 100  # In one folder. More are a data set.
_ENVIRONMENT_MARKS = ("pyvenv.cfg", "conda-meta")
_IN_AN_ENVIRONMENT = ("bin/", "etc/jupyter/", "include/", "lib/", "lib64", "share/", "pyvenv.cfg")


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


def find_declarations(folder: str, root: str) -> list[str]:
    """The files that may name a project's packages, from `folder` up to `root`, best first."""
    locks = "uv.lock", "pylock.toml", "poetry.lock", "pdm.lock", "Pipfile.lock"
    paths = (f"{folder}/{name}" for name in (*locks, "pyproject.toml", "requirements.txt"))
    above = find_declarations(os.path.dirname(folder), root) if folder != root else []
    return [*filter(os.path.isfile, paths), *above]


class Rules:
    """The ignore files that bear on one folder, nearest first, each with the folder it is in."""

    def __init__(self, *files: tuple[str, Any]) -> None:
        self._files = files

    def with_file(self, prefix: str, path: str) -> Rules:
        from pathspec import GitIgnoreSpec

        with open(path, encoding="utf-8-sig", errors="replace") as file:
            return Rules((prefix, GitIgnoreSpec.from_lines(file)), *self._files)

    def ignore(self, path: str) -> bool:
        """A folder's path ends in a slash."""
        verdicts = (spec.check_file(path[len(base) :]).include for base, spec in self._files)
        return next((verdict for verdict in verdicts if verdict is not None), False)


def _ask_git(root: str) -> str | None:
    command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    environment = {n: v for n, v in os.environ.items() if n not in ("GIT_DIR", "GIT_INDEX_FILE")}
    try:
        reply = subprocess.run(command, cwd=root, env=environment, capture_output=True, check=True)
    except (OSError, subprocess.CalledProcessError):  # No git, or a tree that it does not trust.
        return None
    return os.fsdecode(reply.stdout)


def _walk(folder: str, prefix: str, rules: Rules) -> Iterator[str]:
    """The files that git would add and the folders that it looks in, by .gitignore files alone."""
    try:
        entries = {entry.name: entry for entry in os.scandir(folder)}
    except OSError:
        return
    if prefix and not entries.keys().isdisjoint(_ENVIRONMENT_MARKS):
        return
    if ".gitignore" in entries:
        rules = rules.with_file(prefix, entries[".gitignore"].path)
    yield prefix
    for name, entry in entries.items():
        path = prefix + name + ("/" if entry.is_dir(follow_symlinks=False) else "")
        if name != ".git" and not rules.ignore(path):
            yield from _walk(entry.path, path, rules) if path.endswith("/") else [path]


def unignored_folders(root: str) -> list[str]:
    """A folder and those below it that no .gitignore excludes, less environments."""
    folders = (path for path in _walk(root, "", Rules()) if _is_folder(path))
    return [os.path.normpath(f"{root}/{path}") for path in folders]


def _is_folder(path: str) -> bool:
    """Of a path that `_walk` yields. The top folder's is empty."""
    return not path or path.endswith("/")


def listing(root: str) -> str:
    """The files that git would add, each followed by NUL. Nested repositories are looked into."""
    names = _ask_git(root) if nearest(root, ".git") else None
    if not names:
        files = (path for path in _walk(root, "", Rules()) if not _is_folder(path))
        return "".join(f"{name}\0" for name in files)
    # git lists a nested repository as one entry that ends in a slash, and a submodule as a file.
    for name in names.split("\0") if "/\0" in names or ".gitmodules\0" in names else ():
        inner = name.rstrip("/")
        if (
            name
            and os.path.exists(f"{root}/{inner}/.git")
            and not os.path.islink(f"{root}/{inner}")
        ):
            names += "".join(
                f"{inner}/{each}\0" for each in listing(f"{root}/{inner}").split("\0")[:-1]
            )
    return names


def own_files(root: str, listed: str) -> list[str]:
    """The names in a listing, less virtual environments and bytecode."""
    names = list(dict.fromkeys(listed.split("\0")[:-1]))  # A file in conflict is listed thrice.
    marks = r"\0([^\0]*/)(?:pyvenv\.cfg\0|conda-meta/)|\0([^\0]*?/(?:site-packages|__pycache__)/)"
    suspect = any(word in listed for word in (*_ENVIRONMENT_MARKS, "site-packages", "__pycache__"))
    found = re.findall(marks, "\0" + listed.replace("\0", "\0\0")) if suspect else ()
    foreign = {environment or folder for environment, folder in found}
    if os.path.exists(f"{root}/pyvenv.cfg"):  # It was made right in the project's folder.
        foreign.update(_IN_AN_ENVIRONMENT)
    prefixes = (*foreign, "__pycache__/")
    return [name for name in names if not name.startswith(prefixes)]


def configs_among(root: str, names: Iterable[str]) -> list[str]:
    """The names of configs and scripts, less those that seem to be data. The shallowest win."""
    found = [
        name
        for name in names
        if "/." not in f"/{name}" and (is_config_or_script(name) or _is_script(f"{root}/{name}"))
    ]
    counts = Counter(os.path.dirname(name) for name in found if name.endswith(".json"))
    found = [
        name
        for name in found
        if not name.endswith(".json") or counts[os.path.dirname(name)] <= _MOST_JSON
    ]
    found.sort(key=lambda name: (name.count("/"), name.endswith(".json"), name))
    return found[:MOST_CONFIGS]


def _is_script(path: str) -> bool:
    """Whether a file with no suffix is a program in some language, by its #! line."""
    if "." in os.path.basename(path) or not os.access(path, os.X_OK) or not os.path.isfile(path):
        return False
    return os.access(path, os.R_OK) and read_bytes(path, size=2) == b"#!"


def _deciding_paths(root: str, names: list[str]) -> list[str]:
    """The folders and ignore files whose change could change a project's list of files."""
    folders = {""}
    for folder in {os.path.dirname(name) for name in names}:
        while folder not in folders:
            folders.add(folder)
            folder = os.path.dirname(folder)
    ignores = [name for name in names if name.endswith(".gitignore")]
    return [f"{root}/{name}" for name in (*folders, *ignores)]


def _frozen_files(root: str) -> tuple[list[str], list[str]]:
    names = own_files(root, listing(root))
    frozen = [*(name for name in names if name.endswith(".py")), *configs_among(root, names)]
    return [f"{root}/{name}" for name in frozen], _deciding_paths(root, names)


frozen_files = Memo(_frozen_files)  # A project's code, configs and scripts.


def python_files(root: str) -> list[str]:
    return [path for path in frozen_files(root) if path.endswith(".py")]
