"""Finds the installed packages that a library would load by itself, though no code imports them."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Iterator

from farside.model.environment import canonical
from farside.pack.installed import Package, Packages

# What a library uses where it finds it, and does not declare. The key is a module that the code
# imports, and a word that the code must also have, if any.
_UNDECLARED = {
    ("torch.utils.tensorboard", None): ("tensorboard",),
    ("lightning", None): ("tensorboard",),
    ("pytorch_lightning", None): ("tensorboard",),
    ("transformers", None): ("torch", "accelerate", "tensorboard", "sentencepiece", "protobuf"),
    ("diffusers", None): ("torch", "accelerate", "transformers"),
    ("keras", None): ("tensorflow", "torch", "jax"),
    ("sklearn", "as_frame"): ("pandas",),
    ("sklearn", "set_output"): ("pandas", "polars"),
    ("sklearn", "fetch_openml"): ("pandas",),
    ("sklearn", "plot"): ("matplotlib",),
}
_FOR_DEVELOPERS = r"dev|test|^docs?$|lint|quality|typ|bench|example|maint|build|^ci$|check"
_CATCH_ALL = ("all", "complete", "full")
# Too large to send on a guess, or of use only on this machine.
_LARGE = (
    r"torch|tensorflow.*|jaxlib|ray|pyspark|nvidia-.*|cupy.*|pyqt.*|pyside.*|.*-metal|jax-.*-plugin"
)


def companions(
    packages: Packages, modules: Collection[str], words: Collection[str], chosen: Iterable[str]
) -> set[str]:
    """`modules` are those that the code imports, `words` all that it has, and `chosen` the
    packages that give those modules."""
    direct = [name for name in chosen if name in packages.by_name]
    found: set[str] = set()
    for (module, word), names in _UNDECLARED.items():
        is_imported = any(f"{each}.".startswith(f"{module}.") for each in modules)
        if is_imported and (word is None or word in words):
            found.update(name for name in names if name in packages.by_name)
    needed = packages.closure((name, ()) for name in (*direct, *found))
    guesses = {need for name in direct for need in _optional_needs(packages.by_name[name])}
    if "fsspec" in needed or "fsspec" in guesses:  # Other libraries hand it their URLs.
        guesses.update(_optional_needs(packages.by_name.get("fsspec")))
    guesses.update(_plug_ins(packages, direct))
    for name in guesses.intersection(packages.by_name):
        added = packages.closure([(name, ())]).keys() - needed.keys()
        if not any(re.fullmatch(_LARGE, each) for each in added):
            found.add(name)
    return found


def _optional_needs(package: Package | None) -> Iterator[str]:
    """The packages of the extras that add a feature."""
    for need in package.requires if package else ():
        extra = re.search(r"""extra\s*==\s*["']([^"']+)""", str(need.marker))
        if extra and extra[1] not in _CATCH_ALL and not re.search(_FOR_DEVELOPERS, extra[1]):
            yield canonical(need.name)


def _plug_ins(packages: Packages, hosts: Collection[str]) -> Iterator[str]:
    """The packages that offer themselves to some hosts: by entry point, or as `HOST_plugins`."""
    modules = {module for name in hosts for module in packages.by_name[name].modules if module}
    starts = tuple(module + separator for module in modules for separator in "._")
    folders = {f"{module}_plugins" for module in modules}
    for name, package in packages.by_name.items():
        entry_points = package.distribution.read_text("entry_points.txt") or ""
        groups = re.findall(r"(?m)^\[(.+)\]", entry_points)
        if any(group.startswith(starts) for group in groups) or folders & package.modules:
            yield name
