"""The kinds of target, by the scheme of their URLs: farside's own, and those of plug-ins."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any

from farside.backends.api import Backend
from farside.model.errors import SpecError
from farside.model.stored import import_place

# The groups of entry points.
BACKENDS = "farside.backends"
SCHEDULERS = "farside.schedulers"
CLOUDS = "farside.clouds"

_BUILT_IN = {
    BACKENDS: {
        "local": "farside.backends.host.local:LocalBackend",
        "docker": "farside.backends.host.docker:DockerBackend",
        "podman": "farside.backends.host.docker:DockerBackend",
        "k8s": "farside.backends.kubernetes.backend:KubernetesBackend",
        "ssh": "farside.backends.ssh.backend:SshBackend",
    },
    SCHEDULERS: {"slurm": "farside.backends.slurm.node.scheduler:Slurm"},
    CLOUDS: {
        "ec2": "farside.backends.cloud.providers.ec2:Ec2",
        "gce": "farside.backends.cloud.providers.gce:Gce",
    },
}
# A scheduler or a cloud is only the part that differs. These backends do the rest.
_SHARED_BACKENDS = {
    SCHEDULERS: "farside.backends.batch.backend:BatchBackend",
    CLOUDS: "farside.backends.cloud.backend:CloudBackend",
}
_ROLES = {SCHEDULERS: "scheduler", CLOUDS: "provider"}

BUILT_IN_SCHEMES = ("local", "docker", "podman", "ec2", "gce", "k8s", "slurm", "ssh")
ALIASES = {"aws": "ec2", "gcp": "gce"}


def scheme_of(url: str) -> str:
    return url.partition("://")[0]


def _plug_ins(group: str) -> dict[str, str]:
    from importlib.metadata import entry_points

    return {entry.name: entry.value for entry in entry_points(group=group)}


def plug_in_schemes() -> list[str]:
    return [scheme for group in _BUILT_IN for scheme in _plug_ins(group)]


def _place_of(group: str, scheme: str) -> str | None:
    if scheme in BUILT_IN_SCHEMES:  # Listing the entry points takes tens of milliseconds.
        return _BUILT_IN[group].get(scheme)
    return _plug_ins(group).get(scheme)


@cache
def _load(place: str, scheme: str) -> Any:
    try:
        return import_place(place)
    except (ImportError, AttributeError, ValueError) as problem:
        raise SpecError(f"The backend for {scheme} cannot be loaded: {problem}.") from problem


def backend_class(url: str) -> type[Backend[Any]] | None:
    """The class that serves a URL's scheme, or None if there is no such kind of target."""
    scheme = scheme_of(url)
    for group in _BUILT_IN:
        if place := _place_of(group, scheme):
            found = _load(_SHARED_BACKENDS.get(group, place), scheme)
            if not (isinstance(found, type) and issubclass(found, Backend)):
                raise SpecError(
                    f"The backend for {scheme} is not a subclass of "
                    "farside.plugins.backend.Backend; upgrade its package."
                )
            return found
    return None


def registered(
    group: str, scheme: str, base: type, public_name: str, attributes: Sequence[str] = ()
) -> Any:
    """The class of a scheduler, or of a cloud's provider, checked before anything relies on it.

    It must be a whole subclass of `base` (`public_name` to its author), with `attributes`.
    """
    place = _place_of(group, scheme)
    if not place:
        raise SpecError(f"No package has registered {scheme!r} in {group}; install the one.")
    found = _load(place, scheme)
    subject = f"The {_ROLES[group]} for {scheme}"
    if not (isinstance(found, type) and issubclass(found, base)):
        raise SpecError(f"{subject} is not a subclass of {public_name}; upgrade its package.")
    missing = sorted(getattr(found, "__abstractmethods__", ()))
    missing += [name for name in attributes if not hasattr(found, name)]
    if missing:
        raise SpecError(f"{subject} lacks {', '.join(missing)}; upgrade its package.")
    return found


def schemes_found_here() -> list[str]:
    """The targets that are worth listing though nobody has configured them."""
    import shutil

    return ["local", "slurm"] if shutil.which("sbatch") else ["local"]
