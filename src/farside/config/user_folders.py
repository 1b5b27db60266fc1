"""The platform's usual folders for the user's state and config.

Importing platformdirs would add an eighth to a short `farside run`. So Linux's plain case is worked
out here, and that library decides every other.
"""

from __future__ import annotations

import os
import sys


def _xdg_folder(variable: str, below_home: str) -> str | None:
    """farside's folder by the XDG rule. None unless this is Linux, and the path is absolute."""
    base = os.environ.get(variable)
    if not base and (home := os.environ.get("HOME")):
        base = os.path.join(home, below_home)
    if sys.platform == "linux" and base and os.path.isabs(base):
        return os.path.join(base, "farside")
    return None


def state_folder() -> str:
    if folder := _xdg_folder("XDG_STATE_HOME", ".local/state"):
        return folder
    import platformdirs

    return platformdirs.user_state_dir("farside")


def config_folder() -> str:
    if folder := _xdg_folder("XDG_CONFIG_HOME", ".config"):
        return folder
    import platformdirs

    return platformdirs.user_config_dir("farside")
