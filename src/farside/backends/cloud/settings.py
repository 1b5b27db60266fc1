"""A cloud target's settings, and what follows from them: its provider, its bucket, its machines."""

from __future__ import annotations

import os
import re
import urllib.parse
from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

from farside.backends.cloud.providers.base import Provider
from farside.backends.cloud.providers.ec2 import Ec2
from farside.backends.cloud.providers.gce import Gce
from farside.backends.settings import Parsers, parse_settings, shell_lines, store_url, words
from farside.model.spec import JobSpec, parse_count
from farside.model.text import text
from farside.model.units import parse_duration
from farside.state.bucket import Bucket, bucket_at
from farside.state.home import Home

if TYPE_CHECKING:
    from farside.catalog.choice import Fit
    from farside.catalog.machines import Catalog

PROVIDERS: dict[str, Any] = {"ec2": Ec2, "gce": Gce}


def _queue_name(value: object) -> str:
    if not re.fullmatch(r"[a-z0-9][a-z0-9_-]{0,62}", text(value)):
        raise ValueError("must be up to 63 lower-case letters, digits and dashes")
    return str(value)


def _bucket_url(value: object) -> str:
    if (url := store_url(value)).startswith("pvc:"):
        raise ValueError("must be a bucket")
    return url


_OWN: Parsers = {
    "store": _bucket_url,
    "catalog": lambda value: os.path.abspath(os.path.expanduser(text(value))),
    "queue": _queue_name,
    "max_machines": parse_count,
    "types": words,
    "arch": text,
    "allow": words,
    "setup": shell_lines,
    "grace": lambda value: parse_duration(value, zero=True),
}
_providers: dict[object, Provider] = {}


class CloudSettings:
    """Its `url` holds all the settings, so that a later client can rent another machine."""

    def __init__(self, home: Home, url: str, settings: Mapping[str, object]) -> None:
        self.home, self._fits = home, dict[object, "list[Fit]"]()
        address, _, query = url.partition("?")
        self.cloud, _, self._place = address.partition("://")
        kind = PROVIDERS[self.cloud]
        held = {n: v[0] if len(v) == 1 else v for n, v in urllib.parse.parse_qs(query).items()}
        self.settings = parse_settings(
            f"The {self.cloud} target", {**_OWN, **kind.SETTINGS}, {**held, **settings}
        )
        own = {name: value for name, value in self.settings.items() if name in kind.SETTINGS}
        key = self.cloud, self._place, repr(own), os.getpid(), os.getenv("AWS_PROFILE")
        self.provider = _providers.get(key) or _providers.setdefault(key, kind(self._place, own))

    def with_settings(self, settings: Mapping[str, object]) -> CloudSettings:
        return CloudSettings(
            self.home, f"{self.cloud}://{self._place}", {**self.settings, **settings}
        )

    @property
    def url(self) -> str:
        query = urllib.parse.urlencode(self.settings, doseq=True, safe=":/")
        return f"{self.provider.url}?{query}"

    @property
    def max_machines(self) -> int:
        return int(self.settings.get("max_machines", 4))

    @cached_property
    def store_url(self) -> str:
        return str(self.settings.get("store") or self.provider.default_store())

    @property
    def bucket(self) -> Bucket:
        return bucket_at(self.store_url)

    @cached_property
    def catalog(self) -> Catalog:
        from farside.catalog.sources import load

        provider, cache = self.provider, f"{self.home.path}/catalogs"
        folder = self.settings.get("catalog")
        project = None if folder else getattr(provider, "project", None)
        whole = load(
            self.cloud,
            provider.regions,
            cache,
            folder=folder,
            connect=provider.connect,
            project=project,
        )
        return whole.within(provider.places) if hasattr(provider, "places") else whole

    def fits(self, spec: JobSpec) -> list[Fit]:
        """Cheapest first. Raises `Unsatisfiable` if there is none."""
        from farside.catalog.choice import Wanted, fits

        resources, settings = spec.resources, self.settings
        wanted = Wanted(
            resources.cpus,
            resources.memory_limit or resources.memory,
            resources.gpus,
            spec.gpu_memory,
            spec.spot,
            spec.max_price,
            settings.get("arch", "x86_64"),
            frozenset(settings.get("allow", ())),
            tuple(settings.get("types", ())),
        )
        if wanted not in self._fits:
            self._fits[wanted] = fits(self.catalog, wanted)
        return self._fits[wanted]
