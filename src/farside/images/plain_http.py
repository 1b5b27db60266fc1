"""Decides what may be sent to a registry without TLS."""

from __future__ import annotations

import contextlib
import ipaddress
import os
from urllib.parse import urlsplit

INSECURE = "FARSIDE_INSECURE_REGISTRIES"  # The variable that lists hosts to trust without TLS.


def is_loopback(url: str) -> bool:
    """Whether a URL names this machine."""
    host = urlsplit(url).hostname or ""
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def may_send_credentials(url: str) -> bool:
    """Whether a URL has TLS, is on this machine, or is of a host that the user has listed."""
    parts = urlsplit(url)
    listed = os.getenv(INSECURE, "").lower().replace(",", " ").split()
    is_listed = parts.netloc.lower() in listed or parts.hostname in listed
    return parts.scheme == "https" or is_loopback(url) or is_listed


def may_connect(url: str) -> bool:
    """Whether anything at all may go to a URL. A private address needs no TLS for that."""
    with contextlib.suppress(ValueError):
        if ipaddress.ip_address(urlsplit(url).hostname or "").is_private:
            return True
    return may_send_credentials(url)
