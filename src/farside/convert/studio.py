"""Converts Studio.ML's `resources_needed`, whose units are binary and bare numbers bytes."""

from __future__ import annotations

import re
from fractions import Fraction

from farside.convert.document import Field
from farside.convert.job_file import Draft, exact_size
from farside.model.errors import suggest
from farside.model.option_parsers import parse_count
from farside.model.units import parse_cpus

_BLOCK_KEY = "resources_needed"
_DEFAULTS = {"cpus": "2", "ram": "3g", "hdd": "60g", "gpus": "0", "gpuMem": ""}
_SIZE = r"(?P<number>[0-9]{1,20}(?:\.[0-9]+)?) *(?:(?P<prefix>[kmgtp])i?)?b?"
_SIZE_UNITS = {"k": 2**10, "m": 2**20, "g": 2**30, "t": 2**40, "p": 2**50}


def recognizes(document: Field) -> bool:
    """Whether a document has the block, or is the block's contents."""
    return any(key in document for key in (_BLOCK_KEY, "ram", "hdd", "gpuMem"))


def convert(document: Field) -> Draft:
    """Convert the block, with Studio.ML's defaults for what it leaves out."""
    draft = Draft("Studio.ML's resources_needed, with its defaults")
    block = document.unwrap(_BLOCK_KEY)

    cpus = _given_or_default(block, "cpus")
    ram = _given_or_default(block, "ram")
    hdd = _given_or_default(block, "hdd")
    draft.set("cpus", cpus.parsed(parse_cpus), cpus)
    draft.set("memory", ram.parsed(_respell_size), ram)
    draft.set("disk", hdd.parsed(_respell_size), hdd)
    draft.note("cpus and memory are now limits too. For none, end the value with two dots.")
    _take_gpus(draft, block)

    for key, field in block.entries().items():
        if key not in _DEFAULTS:
            draft.note_on(field, f"left out; Studio.ML has no such key. {suggest(key, _DEFAULTS)}")
    return draft


def _take_gpus(draft: Draft, block: Field) -> None:
    gpus = _given_or_default(block, "gpus")
    gpu_memory = _given_or_default(block, "gpuMem")
    count = gpus.parsed(parse_count)
    if not count:
        draft.note_on(gpu_memory, "left out, since no GPU is asked for.")
        return
    draft.set("gpus", count, gpus)
    if gpu_memory and not gpu_memory.equals("0"):
        draft.set("gpu_memory", gpu_memory.parsed(_respell_size), gpu_memory)


def _given_or_default(block: Field, key: str) -> Field:
    return block[key] or Field(_DEFAULTS[key], path=key)


def _respell_size(text: str) -> str:
    """Write a size of Studio.ML's as farside's options take it."""
    match = re.fullmatch(_SIZE, text.lower())
    if not match:
        raise ValueError("is not a size; write it like 512m or 3g")
    size = Fraction(match["number"])
    if match["prefix"]:
        size *= _SIZE_UNITS[match["prefix"]]
    return exact_size(size)
