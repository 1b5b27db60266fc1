"""Which files, beside its Python code, a local job reads as they were at its submit."""

from __future__ import annotations

import os

from farside.model.units import MIB

CONFIG_SUFFIXES = tuple(
    f".{suffix}"
    for suffix in ("yaml", "yml", "toml", "json", "jsonnet", "ini", "cfg", "conf", "gin", "args")
)
SCRIPT_SUFFIXES = tuple(
    f".{suffix}"
    for suffix in ("sh", "bash", "zsh", "sbatch", "mk", "smk", "R", "r", "jl", "lua", "pl", "sql")
)
_SCRIPT_NAMES = ("Makefile", "makefile", "Snakefile", "justfile")

LARGEST_CONFIG = MIB  # A larger file with such a suffix is data.
MOST_CONFIGS = 1000


def is_config_or_script(path: str) -> bool:
    suffixes = (*CONFIG_SUFFIXES, *SCRIPT_SUFFIXES)
    return path.endswith(suffixes) or os.path.basename(path) in _SCRIPT_NAMES
