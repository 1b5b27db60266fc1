"""Trees from git repositories, named as pip names them."""

from __future__ import annotations

import os
import re
import subprocess
import tempfile
from collections.abc import Callable
from urllib.parse import unquote, urlsplit

from farside.model.errors import TargetError
from farside.node.runner.processes import die_with_parent
from farside.state.build_once import key_of, once
from farside.state.files import remove_tree

_UNATTENDED = {
    "GIT_TERMINAL_PROMPT": "0",
    "GIT_ASKPASS": "",
    "SSH_ASKPASS_REQUIRE": "never",
    "GCM_INTERACTIVE": "never",
    "GIT_HTTP_LOW_SPEED_LIMIT": "1",
    "GIT_HTTP_LOW_SPEED_TIME": "60",
}
# A job submitted from a git hook has these, and they point at the user's own repository.
_ELSEWHERE = re.compile(r"GIT_(DIR|COMMON_DIR|WORK_TREE|INDEX_FILE|OBJECT_DIRECTORY)")


def fetch(source: str, cache: str, progress: Callable[[str], None]) -> str:
    parts = urlsplit(source[len("git+") :])
    path, revision = parts.path.rsplit("@", 1) if "@" in parts.path else (parts.path, "HEAD")
    url = f"{parts.scheme}://{parts.netloc}{path}"
    if parts.query or not re.fullmatch(r"(subdirectory=[^&]*)?", parts.fragment):
        raise TargetError("Write a repository as git+URL[@REVISION][#subdirectory=PATH].")
    commit = _resolve(url, unquote(revision))
    progress(f"commit {commit[:12]}")
    tree = once(f"{cache}/{key_of(url, commit)}", lambda to: _export(url, commit, to)) + "/tree"
    inner = unquote(parts.fragment.partition("=")[2])
    result = os.path.normpath(os.path.join(tree, inner))
    inside = f"{os.path.realpath(result)}/".startswith(f"{os.path.realpath(tree)}/")
    if not inside or not os.path.exists(result):
        raise TargetError(f"{url} has no {inner!r} at {revision}. Check #subdirectory=.")
    return result


def _resolve(url: str, revision: str) -> str:
    """The commit, whole or short, that a revision stands for now."""
    if re.fullmatch(r"[0-9a-fA-F]{40}|[0-9a-fA-F]{64}", revision):
        return revision.lower()
    names = [f"refs/heads/{revision}", f"refs/tags/{revision}^{{}}", f"refs/tags/{revision}"]
    names += [revision] if revision.startswith(("HEAD", "refs/")) else []
    words = _git("/", "ls-remote", "--", url, *names).split()
    refs = dict(zip(words[1::2], words[::2]))
    if found := [refs[name] for name in names if name in refs]:
        return found[0]
    if re.fullmatch(r"[0-9a-fA-F]{4,}", revision):
        return revision.lower()
    raise TargetError(f"{url} has no branch or tag {revision!r}. Check it, or push it first.")


def _export(url: str, commit: str, draft: str) -> None:
    os.mkdir(draft)
    work = tempfile.mkdtemp(dir=draft)  # A killed fetch's git may still write to its own.
    try:
        _git(work, "init", "-q", "--template=")
        _git(work, "remote", "add", "--", "origin", url)
        _git(work, "fetch", "-q", "--depth=1", "origin", commit)
    except TargetError:  # A short commit, or a server that does not give single ones.
        remove_tree(f"{work}/.git")
        _git(work, "clone", "-qn", "--template=", "--origin=origin", "--", url, ".")
    if not _git(work, "rev-parse", "--revs-only", f"{commit}^{{commit}}"):
        raise TargetError(f"{url} has no commit {commit}. Check it, or push it first.")
    _git(work, "checkout", "-q", "--detach", commit, "--")
    # Only a repository that is on this machine may name others that are.
    trust = ["-c", "protocol.file.allow=always"] if url.startswith("file:") else []
    _git(work, *trust, "submodule", "-q", "update", "--init", "--recursive")
    for folder, _, names in os.walk(work):
        remove_tree(f"{folder}/.git")
        for path in (f"{folder}/{name}" for name in names if name != ".git"):
            if not os.path.islink(path):
                os.chmod(path, 0o555 if os.stat(path).st_mode & 0o100 else 0o444)
    os.chmod(work, 0o755)
    os.rename(work, f"{draft}/tree")


def _git(folder: str, *arguments: str) -> str:
    environment = {k: v for k, v in os.environ.items() if not _ELSEWHERE.fullmatch(k)}
    try:
        done = subprocess.run(
            ["git", "-C", folder, *arguments],
            env={**environment, **_UNATTENDED},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            preexec_fn=die_with_parent,
        )
    except FileNotFoundError as error:
        raise TargetError("git is not on the PATH. Install it to fetch repositories.") from error
    if done.returncode:
        said = " ".join(done.stderr.strip().splitlines()[:2])
        raise TargetError(f"git failed ({said}). Check that `git clone` works without a prompt.")
    return done.stdout
