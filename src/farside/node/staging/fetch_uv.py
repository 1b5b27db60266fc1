"""Gets uv, and through it libraries, on a machine that has a Python and nothing else.

A boot script of at most 16 KiB carries it, so it is terse and imports no farside.
"""

from __future__ import annotations

import html
import os
import platform
import re
import shutil
import tempfile
import urllib.parse
import urllib.request
import zipfile
from collections.abc import Iterator, Sequence


def _pages(index: Sequence[Sequence[str]]) -> list[str]:
    def given(option: str) -> list[str]:
        return [value for name, value in index if name == option]

    pages = given("find-links")
    if not given("no-index"):
        default = given("index-url")[-1:] or given("usual-index")
        for url in default + given("uv-index") + given("extra-index-url"):
            pages.append(f"{url.rstrip('/')}/uv/")
    return [url for url in pages if url.startswith("http")]


def _wheels(page: str, opener: urllib.request.OpenerDirector) -> Iterator[tuple[list[int], str]]:
    libc = "manylinux" if platform.libc_ver()[0] == "glibc" else "musllinux"
    name = rf"(?:^|/)uv-([\d.]+)-py3-none-[^/]*{libc}[\d_]*_{platform.machine()}[^/]*\.whl"
    with opener.open(page, timeout=30) as reply:
        text = reply.read().decode()
    for link in re.findall(r'<a (?![^>]*data-yanked)[^>]*href="(.*?)"', text):
        if found := re.search(name, link):
            version = list(map(int, found[1].split(".")))
            yield version, urllib.parse.urljoin(reply.url, html.unescape(link))


def fetch_uv(index: Sequence[Sequence[str]], path: str) -> None:
    """Put the newest uv of the first source that has one at `path`. Raises `OSError`."""
    problem = "no index is set"
    for page in _pages(index):
        full = urllib.parse.urlsplit(page)
        bare = full._replace(netloc=full.netloc.rpartition("@")[2])
        logins = urllib.request.HTTPPasswordMgrWithPriorAuth()
        if full.username:
            user, password = map(urllib.parse.unquote, (full.username, full.password or ""))
            logins.add_password(None, bare.netloc, user, password, is_authenticated=True)
        opener = urllib.request.build_opener(urllib.request.HTTPBasicAuthHandler(logins))
        try:
            _, url = max(_wheels(bare.geturl(), opener))
            with opener.open(url, timeout=30) as reply, tempfile.TemporaryFile() as wheel:
                shutil.copyfileobj(reply, wheel)
                archive = zipfile.ZipFile(wheel)
                program = next(name for name in archive.namelist() if name.endswith("scripts/uv"))
                with open(path, "wb") as file:
                    shutil.copyfileobj(archive.open(program), file)
            return os.chmod(path, 0o755)
        except (OSError, ValueError) as error:
            problem = f"{bare.netloc}: {error if isinstance(error, OSError) else 'it has no uv'}"
    raise OSError(problem)
