"""The catalog of one of farside's own clouds by its name, for a caller that has no provider."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from farside.catalog import ec2, gce
from farside.catalog.machines import Catalog


def load(
    provider: str,
    regions: Sequence[str],
    cache: str,
    *,
    folder: str | None = None,
    connect: Callable[..., Any],
    project: str | None = None,
) -> Catalog:
    """The catalog of "ec2" or "gce", from a folder of CSV files or else from the cloud's API."""
    if folder is not None:
        source = gce if provider == "gce" else ec2
        catalog: Catalog = source.from_folder(regions, cache, folder)
        return catalog
    if provider == "gce":
        return gce.from_api(regions, cache, connect, project)
    return ec2.from_api(regions, cache, connect)
