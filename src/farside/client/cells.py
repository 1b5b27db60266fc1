"""The text of the notebook cells that travelled with a job, read without loading a pickle."""

from __future__ import annotations

import json
import pickletools
import re
from collections.abc import Iterator
from typing import BinaryIO

from farside.state.job_folder import ARGUMENTS, FUNCTION, JobFolder
from farside.state.pickle_file import skip_buffers
from farside.state.segmented_file import read_segments

_TEXT_OPCODES = ("SHORT_BINUNICODE", "BINUNICODE", "BINUNICODE8")
_DEFINITION = r"(?m)^(?:async def|def|class) +(\w+)"


def cells_of(folder: JobFolder) -> str:
    """The cells that define a job's function and its arguments, as one script. Empty if none do.

    A cell has no name that outlasts an edit, so they are in the order of what they define.
    """
    cells: set[str] = set()
    for name in (FUNCTION, ARGUMENTS):
        cells.update(_cells_in(folder / name))
    in_order = sorted(cells, key=lambda cell: (re.findall(_DEFINITION, cell), cell))
    return "\n".join(f"# %%\n{cell.rstrip()}\n" for cell in in_order)


def _cells_in(path: str) -> list[str]:
    """The texts in the last pickle of a file from `dump_for_job`: a dict of lists of lines."""
    memo: list[str | None] = []  # All of the file's pickles share it.
    lists: list[list[str]] = []
    with open(path, "rb") as file:
        header = json.loads(file.readline())
        if not header.get("code"):
            return []
        pickles = file
        if "segments" in header:
            pickles, _ = read_segments(file, header, with_buffers=False)
        else:
            skip_buffers(file, header["buffers"])
        while pickles.peek(1):
            lists = list(_lists_of_text(pickles, memo))
    return ["".join(lines) for lines in lists if lines]


def _lists_of_text(file: BinaryIO, memo: list[str | None]) -> Iterator[list[str]]:
    """Read the opcodes of one pickle, and yield the texts that are appended to each list."""
    lines: list[str] = []
    unappended: list[str] = []
    text = None  # What the last opcode made, if that is a text.
    for opcode, argument, _ in pickletools.genops(file):
        if opcode.name == "MEMOIZE":
            memo.append(text)
            continue
        if opcode.name == "FRAME":
            continue
        text = None
        if opcode.name in _TEXT_OPCODES:
            text = argument
        elif opcode.name in ("BINGET", "LONG_BINGET"):
            text = memo[argument or 0]
        elif opcode.name in ("APPEND", "APPENDS"):
            lines += unappended
            unappended = []
        elif opcode.name == "EMPTY_LIST":
            yield lines
            lines = []
            unappended = []
        if text is not None:
            unappended.append(text)
    yield lines
