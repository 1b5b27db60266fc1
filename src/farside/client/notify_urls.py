"""Turns what `notify` names into URLs at submit, checks them, and keeps them out of sight."""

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

# The place of `arg_start` in /proc/self/stat, among the fields after the program's name.
_ARGUMENTS_ADDRESS_FIELD = 45


def _config_entries() -> dict[str, list[str]]:
    """The URLs under [notify] in config.toml, by their names."""
    table = read_toml(config_path()).get("notify", {})
    if isinstance(table, dict):
        entries = {name: items(value) for name, value in table.items()}
        if all(isinstance(url, str) for urls in entries.values() for url in urls):
            return entries
    raise SpecError(f'{config_path()}: [notify] must have lines such as team = "slack://...".')


def _urls(name: str, environment: Mapping[str, str]) -> list[str]:
    """The URLs for one item of `notify`: a URL itself, an entry of config.toml, or a variable."""
    if isinstance(name, Withheld):
        return [name.url]
    if name.endswith(WITHHELD):
        raise SpecError(
            f"notify: the URL {name} stayed in the process that was given it; give it again here, "
            "or name a variable or an entry of config.toml."
        )
    entries = _config_entries()
    urls = entries.get(name) or environment.get(name, "").split()
    if urls:
        return urls
    advice = suggest(name, entries) if entries else "Set one to an Apprise URL."
    raise SpecError(
        f"notify: {name} is neither a variable that is set here nor an entry under [notify] in "
        f"{config_path()}. {advice}"
    )


@contextlib.contextmanager
def _apprise_silenced() -> Iterator[None]:
    """Turn off Apprise's log, in which it would show a URL that it cannot read."""
    log = logging.getLogger("apprise")
    was_disabled = log.disabled
    log.disabled = True
    try:
        yield
    finally:
        log.disabled = was_disabled


@lru_cache(maxsize=64)
def _fault(url: str) -> str | None:
    """What is wrong with a URL, as the rest of a sentence about it. None if nothing is."""
    import apprise

    with _apprise_silenced():
        service = apprise.Apprise.instantiate(url)
    if service is None and url.startswith(("http://", "https://")):
        return "is of no service that Apprise knows; for a plain webhook, write jsons:// or json://"
    if service is None:
        return "is not one that Apprise can read; check its scheme and its parts"
    return None if service.enabled else "needs a package that Apprise lacks here; install that"


def _blank_in_process_list(urls: Sequence[str]) -> None:
    """Overwrite some URLs in this process's arguments as `ps` shows them, on Linux.

    That does no harm, since Python has its own copy of the arguments.
    """
    shown = read_bytes("/proc/self/cmdline")
    blanked = shown
    for url in map(os.fsencode, urls):
        scheme = url.partition(b"://")[0] + b"://"
        blanked = blanked.replace(url, scheme.ljust(len(url), b"."))
    if blanked == shown:
        return
    with (
        contextlib.suppress(OSError, IndexError),
        open("/proc/self/mem", "r+b", buffering=0) as memory,
    ):
        fields = read_bytes("/proc/self/stat").rpartition(b")")[2].split()
        memory.seek(int(fields[_ARGUMENTS_ADDRESS_FIELD]))
        memory.write(blanked)


def _owner() -> str:
    """What a notification calls the user who submitted the job."""
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # A container's user may have no name.
        return f"user {os.getuid()}"


def find_recipients(names: Sequence[str], environment: Mapping[str, str]) -> Recipients:
    """The URLs that `notify` names. Raises `SpecError`, which shows none, if one is wrong."""
    labels: dict[str, str] = {}  # By URL, what may be shown in its place.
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
    """A script's own arguments with the URLs withheld, since they are stored with its function."""
    for _, url in recipients["urls"]:
        withheld = url.partition("://")[0] + WITHHELD
        words = [word.replace(url, withheld) for word in words]
    return list(words)


def for_rerun(names: Sequence[str]) -> list[str]:
    """The `notify` of a job that is run again.

    Names are looked up afresh. A URL that was given as such is gone, and the user is told.
    """
    from farside.client.console import say

    gone = dict.fromkeys(name for name in names if name.endswith(WITHHELD))
    for name in gone:
        say(f"the URL {name} was not kept, so it is not notified; give `notify` again")
    return [name for name in names if name not in gone]
