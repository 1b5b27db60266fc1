"""Studio.ML's `resources_needed`, whose units are binary and whose bare numbers are bytes."""

from __future__ import annotations

import re
from fractions import Fraction

from farside.convert.document import Part
from farside.convert.job_file import Draft, exact_size
from farside.model.errors import suggest
from farside.model.spec import parse_count
from farside.model.units import parse_cpus

_BLOCK = "resources_needed"
_DEFAULTS = {"cpus": "2", "ram": "3g", "hdd": "60g", "gpus": "0", "gpuMem": ""}


def _size(text: str) -> str:
    if not (found := re.fullmatch(r"([0-9]{1,20}(?:\.[0-9]+)?) *(?:([kmgtp])i?)?b?", text.lower())):
        raise ValueError("is not a size; write it like 512m or 3g")
    return exact_size(Fraction(found[1]) * 1024 ** " kmgtp".index(found[2] or " "))


def fits(document: Part) -> bool:
    return any(key in document for key in (_BLOCK, "ram", "hdd", "gpuMem"))


def convert(document: Part) -> Draft:
    draft = Draft("Studio.ML's resources_needed, with its defaults")
    block = document.inside(_BLOCK)
    cpus, ram, hdd, gpus, gpu_memory = (
        block[key] or Part(usual, key) for key, usual in _DEFAULTS.items()
    )
    draft.set("cpus", cpus.parsed(parse_cpus), cpus)
    draft.set("memory", ram.parsed(_size), ram)
    draft.set("disk", hdd.parsed(_size), hdd)
    draft.note("cpus and memory are now limits too. For none, end the value with two dots.")
    if count := gpus.parsed(parse_count):
        draft.set("gpus", count, gpus)
        if gpu_memory and not gpu_memory.says("0"):
            draft.set("gpu_memory", gpu_memory.parsed(_size), gpu_memory)
    else:
        draft.leave(gpu_memory, "left out, since no GPU is asked for.")
    for key, part in block.entries().items():
        if key not in _DEFAULTS:
            draft.leave(part, f"left out; Studio.ML has no such key. {suggest(key, _DEFAULTS)}")
    return draft
