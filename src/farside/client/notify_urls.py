"""At submit: from what `notify` names to URLs that Apprise accepts, and that nothing shows."""

from __future__ import annotations

import contextlib
import getpass
import logging
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from importlib.util import find_spec

from farside.client.targets import config_path
from farside.config.documents import read_toml
from farside.model.errors import SpecError, missing_extra, suggest
from farside.model.notification import WITHHELD, Recipients, Withheld
from farside.model.text import items
from farside.state.files import read_bytes


def _entries() -> dict[str, list[str]]:
    table = read_toml(config_path()).get("notify", {})
    if isinstance(table, dict):
        entries = {name: items(value) for name, value in table.items()}
        if all(isinstance(url, str) for urls in entries.values() for url in urls):
            return entries
    raise SpecError(f'{config_path()}: [notify] must have lines such as team = "slack://...".')


def _urls(name: str, environment: Mapping[str, str]) -> list[str]:
    if isinstance(name, Withheld):
        return [name.url]
    if name.endswith(WITHHELD):
        raise SpecError(
            f"notify: the URL {name} stayed in the process that was given it; give it again here, "
            "or name a variable or an entry of config.toml."
        )
    entries = _entries()
    if urls := entries.get(name) or environment.get(name, "").split():
        return urls
    raise SpecError(
        f"notify: {name} is neither a variable that is set here nor an entry under [notify] in "
        f"{config_path()}. " + (suggest(name, entries) if entries else "Set one to an Apprise URL.")
    )


@contextlib.contextmanager
def _silenced() -> Iterator[None]:
    """Apprise would log a URL that it cannot read."""
    log = logging.getLogger("apprise")
    before, log.disabled = log.disabled, True
    try:
        yield
    finally:
        log.disabled = before


@lru_cache(maxsize=64)
def _fault(url: str) -> str | None:
    import apprise

    with _silenced():
        service = apprise.Apprise.instantiate(url)
    if service is None and url.startswith(("http://", "https://")):
        return "is of no service that Apprise knows; for a plain webhook, write jsons:// or json://"
    if service is None:
        return "is not one that Apprise can read; check its scheme and its parts"
    return None if service.enabled else "needs a package that Apprise lacks here; install that"


def _blank_in_process_list(urls: Sequence[str]) -> None:
    """On Linux. Python has its own copy of the arguments."""
    shown = blanked = read_bytes("/proc/self/cmdline")
    for url in map(os.fsencode, urls):
        blanked = blanked.replace(url, (url.partition(b"://")[0] + b"://").ljust(len(url), b"."))
    if blanked != shown:
        with contextlib.suppress(OSError, IndexError), open("/proc/self/mem", "r+b", 0) as memory:
            memory.seek(int(read_bytes("/proc/self/stat").rpartition(b")")[2].split()[45]))
            memory.write(blanked)


def _owner() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # A container's user may have no name.
        return f"user {os.getuid()}"


def find_recipients(names: Sequence[str], environment: Mapping[str, str]) -> Recipients:
    labels: dict[str, str] = {}
    for name in names:
        for url in _urls(name, environment):
            labels.setdefault(url, str(name))
    _blank_in_process_list(list(labels))
    if not (sys.modules.get("apprise") or find_spec("apprise")):
        raise SpecError(missing_extra("notify", "`notify`"))
    for url, label in labels.items():
        if fault := _fault(url):
            which = label if label.endswith(WITHHELD) else f"in {label}"
            raise SpecError(f"notify: the URL {which} {fault}.")
    return {"owner": _owner(), "urls": [(label, url) for url, label in labels.items()]}


def without_urls(words: Sequence[str], recipients: Recipients) -> list[str]:
    """For a script's own arguments, which are stored with its function."""
    for _, url in recipients["urls"]:
        words = [word.replace(url, url.partition("://")[0] + WITHHELD) for word in words]
    return list(words)


def for_rerun(names: Sequence[str]) -> list[str]:
    """Names are looked up afresh. A URL that was given as such is gone."""
    from farside.client.console import say

    for name in (gone := dict.fromkeys(name for name in names if name.endswith(WITHHELD))):
        say(f"the URL {name} was not kept, so it is not notified; give `notify` again")
    return [name for name in names if name not in gone]
