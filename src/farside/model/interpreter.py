"""What is known of a Python that is already there: an image's, or a machine's."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple


class Python(NamedTuple):
    """An installed interpreter, and the packages that it has."""

    executable: str
    version: str  # Such as "3.11".
    platform: str  # As uv names it, such as "x86_64-manylinux_2_36".
    sites: Sequence[str]  # Its site-packages folders.
    # For each installed package, its metadata's Name, Version, Provides-Extra and Requires-Dist
    # lines, as one text.
    installed: Sequence[str]
