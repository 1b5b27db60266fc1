"""Finds the installed packages that a library would load by itself, though no code imports them."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from farside.model.environment import canonical_name
from farside.pack.installed import Package, Packages


class _UndeclaredUse(NamedTuple):
    """Packages that a library uses where it finds them, and does not declare."""

    module: str  # That the code imports.
    packages: list[str]
    word: str | None = None  # That the code must also have.


_UNDECLARED_USES = (
    _UndeclaredUse("torch", ["numpy"]),
    _UndeclaredUse("torch.utils.tensorboard", ["tensorboard"]),
    _UndeclaredUse("lightning", ["tensorboard"]),
    _UndeclaredUse("pytorch_lightning", ["tensorboard"]),
    _UndeclaredUse(
        "transformers", ["torch", "accelerate", "tensorboard", "sentencepiece", "protobuf"]
    ),
    _UndeclaredUse("diffusers", ["torch", "accelerate", "transformers"]),
    _UndeclaredUse("keras", ["tensorflow", "torch", "jax"]),
    _UndeclaredUse("sklearn", ["pandas"], word="as_frame"),
    _UndeclaredUse("sklearn", ["pandas", "polars"], word="set_output"),
    _UndeclaredUse("sklearn", ["pandas"], word="fetch_openml"),
    _UndeclaredUse("sklearn", ["matplotlib"], word="plot"),
)
_DEVELOPERS_EXTRA = r"dev|test|^docs?$|lint|quality|typ|bench|example|maint|build|^ci$|check"
_CATCH_ALL_EXTRAS = ("all", "complete", "full")
# Too large to send on a guess, or of use only on this machine.
_NEVER_GUESSED = (
    r"torch|tensorflow.*|jaxlib|ray|pyspark|nvidia-.*|cupy.*|pyqt.*|pyside.*|.*-metal|jax-.*-plugin"
)


def companions(
    packages: Packages, modules: Collection[str], words: Collection[str], chosen: Iterable[str]
) -> set[str]:
    """The names of the installed packages that the code's libraries may load.

    `modules` are those that the code imports, `words` all that it has, and `chosen` the packages
    that give those modules.
    """
    libraries = [name for name in chosen if name in packages.by_name]
    found = _undeclared_packages(modules, words).intersection(packages.by_name)
    needed = packages.closure((name, ()) for name in (*libraries, *found))

    guesses: set[str] = set()
    for name in libraries:
        guesses.update(_feature_packages(packages.by_name[name]))
    uses_fsspec = "fsspec" in needed or "fsspec" in guesses
    if uses_fsspec and "fsspec" in packages.by_name:  # Other libraries hand it their URLs.
        guesses.update(_feature_packages(packages.by_name["fsspec"]))
    guesses.update(_plug_ins(packages, libraries))

    for name in guesses.intersection(packages.by_name):
        added = packages.closure([(name, ())]).keys() - needed.keys()
        if not any(re.fullmatch(_NEVER_GUESSED, each) for each in added):
            found.add(name)
    return found


def _undeclared_packages(modules: Collection[str], words: Collection[str]) -> set[str]:
    """The packages that `_UNDECLARED_USES` gives for some code."""
    names = set()
    for use in _UNDECLARED_USES:
        is_imported = any(f"{module}.".startswith(f"{use.module}.") for module in modules)
        if is_imported and (use.word is None or use.word in words):
            names.update(use.packages)
    return names


def _feature_packages(package: Package) -> Iterator[str]:
    """The packages of the extras that add a feature."""
    for requirement in package.requires:
        found = re.search(r"""extra\s*==\s*["']([^"']+)""", str(requirement.marker))
        if not found:
            continue
        extra = found[1]
        if extra not in _CATCH_ALL_EXTRAS and not re.search(_DEVELOPERS_EXTRA, extra):
            yield canonical_name(requirement.name)


def _plug_ins(packages: Packages, hosts: Collection[str]) -> Iterator[str]:
    """The packages that offer themselves to some hosts: by entry point, or as `HOST_plugins`."""
    modules = {module for name in hosts for module in packages.by_name[name].modules if module}
    group_prefixes = tuple(module + separator for module in modules for separator in "._")
    plug_in_folders = {f"{module}_plugins" for module in modules}
    for name, package in packages.by_name.items():
        entry_points = package.distribution.read_text("entry_points.txt") or ""
        groups = re.findall(r"(?m)^\[(.+)\]", entry_points)
        has_entry_point = any(group.startswith(group_prefixes) for group in groups)
        if has_entry_point or plug_in_folders & package.modules:
            yield name
