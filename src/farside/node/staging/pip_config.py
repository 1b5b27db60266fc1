"""This machine's settings for pip on where packages come from."""

from __future__ import annotations

import configparser
import os
import sys
from collections.abc import Mapping

from farside.model.errors import SpecError

_OPTIONS = ("index-url", "extra-index-url", "find-links", "trusted-host", "no-index", "cert")


def config_folders(environment: Mapping[str, str]) -> list[str]:
    shared = environment.get("XDG_CONFIG_DIRS", "/etc/xdg").split(":")
    return [*shared, "/etc", environment.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")]


def pip_indexes(environment: Mapping[str, str]) -> list[tuple[str, str]]:
    *shared, own = config_folders(environment)
    folders = [*(f"{folder}/pip" for folder in shared), "/etc", "~/.pip", f"{own}/pip"]
    folders += ["~/Library/Application Support/pip", sys.prefix]
    files = [os.path.expanduser(f"{folder}/pip.conf") for folder in folders]
    chosen, settings = environment.get("PIP_CONFIG_FILE"), dict[str, str]()
    for path in [] if chosen == os.devnull else filter(None, [*files, chosen]):
        parser = configparser.RawConfigParser(strict=False)
        try:
            parser.read(path, "utf-8-sig")
        except (configparser.Error, UnicodeError):
            raise SpecError(f"{path} is not a valid pip configuration; mend it.") from None
        for section in filter(parser.has_section, ("global", "install")):
            settings |= {name.replace("_", "-"): value for name, value in parser.items(section)}
    pairs = [("index-strategy", "unsafe-best-match")]  # pip takes the best version of any index.
    for name in _OPTIONS:
        value = environment.get(f"PIP_{name.upper().replace('-', '_')}") or settings.get(name, "")
        if name != "no-index" or value.lower() in ("1", "true", "yes", "on"):
            pairs += [
                (name, each) for each in ([value] if name == "cert" else value.split()) if each
            ]
    return pairs
