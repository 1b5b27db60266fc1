"""How EC2's and GCE's providers turn farside's values into a cloud's, and a cloud's words back."""

from __future__ import annotations

import base64
import os
import re
import zlib
from collections.abc import Mapping
from typing import TypeVar

from farside.backends.cloud.providers.base import check_size
from farside.model.text import items, text
from farside.model.units import GIB

T = TypeVar("T")

WORKER_ROLE = "farside-worker"  # The one that `farside provision` makes.


def parse_texts(value: object) -> list[str]:
    return [text(item) for item in items(value)]


def parse_folder(value: object) -> str:
    return os.path.abspath(os.path.expanduser(text(value)))


def first_match(by_pattern: Mapping[str, T], message: str, default: T) -> T:
    """The value of the first pattern that is found in a message."""
    for pattern, value in by_pattern.items():
        if re.search(pattern, message):
            return value
    return default


def whole_gib(size: int) -> int:
    """A size in GiB, rounded up."""
    return (size + GIB - 1) // GIB


def split_store(store: str) -> tuple[str, str]:
    """A store's bucket, and its prefix, which is empty or ends in a slash."""
    path = store.partition("://")[2].rstrip("/")
    bucket, _, prefix = f"{path}/".partition("/")
    return bucket, prefix


def encode_secret(value: str, limit: int) -> str:
    """A secret as text that the stores take: they refuse an empty value, and SSM one with `{{ }}`.

    The guests decode it.
    """
    packed = zlib.compress(value.encode(errors="surrogateescape"))
    encoded = base64.b64encode(packed).decode()
    check_size(encoded, limit, "secrets")
    return encoded
