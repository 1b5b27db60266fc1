"""This machine's settings for pip on where packages come from."""

from __future__ import annotations

import configparser
import os
import sys
from collections.abc import Mapping

from farside.model.errors import SpecError

_OPTIONS = ("index-url", "extra-index-url", "find-links", "trusted-host", "no-index", "cert")


def config_folders(environment: Mapping[str, str]) -> list[str]:
    """The folders in which tools look for their settings. The user's own is the last."""
    shared = environment.get("XDG_CONFIG_DIRS", "/etc/xdg").split(":")
    own = environment.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    return [*shared, "/etc", own]


def _config_files(environment: Mapping[str, str]) -> list[str]:
    """The files that pip would read. A later one overrides those before it."""
    chosen = environment.get("PIP_CONFIG_FILE")
    if chosen == os.devnull:  # This tells pip to read none at all.
        return []
    *shared, own = config_folders(environment)
    folders = [f"{folder}/pip" for folder in shared]
    folders += ["/etc", "~/.pip", f"{own}/pip", "~/Library/Application Support/pip", sys.prefix]
    files = [os.path.expanduser(f"{folder}/pip.conf") for folder in folders]
    if chosen:
        files.append(chosen)
    return files


def _read_settings(path: str) -> dict[str, str]:
    """The settings of one file that hold for `pip install`. A missing file has none."""
    parser = configparser.RawConfigParser(strict=False)
    try:
        parser.read(path, "utf-8-sig")
    except (configparser.Error, UnicodeError):
        raise SpecError(f"{path} is not a valid pip configuration; mend it.") from None
    settings = {}
    for section in ("global", "install"):
        if parser.has_section(section):
            for name, value in parser.items(section):
                settings[name.replace("_", "-")] = value
    return settings


def _values_of(option: str, text: str) -> list[str]:
    """The values in the text of a setting."""
    if option == "cert":  # A path, which may hold spaces.
        return [text] if text else []
    if option == "no-index" and text.lower() not in ("1", "true", "yes", "on"):
        return []
    return text.split()


def pip_indexes(environment: Mapping[str, str]) -> list[tuple[str, str]]:
    """pip's settings on indexes, from its files and variables, as pairs of an option and value."""
    settings = {}
    for path in _config_files(environment):
        settings.update(_read_settings(path))
    pairs = [("index-strategy", "unsafe-best-match")]  # pip takes the best version of any index.
    for option in _OPTIONS:
        variable = f"PIP_{option.upper().replace('-', '_')}"
        text = environment.get(variable) or settings.get(option, "")
        pairs += [(option, value) for value in _values_of(option, text)]
    return pairs
