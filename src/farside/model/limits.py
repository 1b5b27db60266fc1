"""The limits that docs/limits.md states. Each lies well above real use."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable, Mapping

from farside.model.errors import SpecError
from farside.model.units import GIB, MIB, format_size

TYPED_FILE = MIB  # One that people write.
MADE_FILE = 32 * MIB  # One that a tool may have written, such as a lock file.
DEPTH = 64
VALUES, CHARACTERS = 200_000, 16 * MIB  # Of a YAML file, with its aliases written out.
NAME = 1000
NODES = 500
PICKLES = 32 * GIB
JOBS, CALLS = 100_000, 10_000_000
LOG = GIB
KEPT = 50 * GIB  # Of the files that no option names, where they must be copied.
LAST_WORDS = MIB  # What may be kept beyond the limit on a log, or on metrics.

# Linux takes no longer string, and with the usual stack 2 MiB in all, of which farside needs some.
WORD = 2**17 - 1
WORDS = 2 * MIB - 2**16
_OVERHEAD = 9  # Of each string: its end, and a pointer.

_USE_A_FILE = "Put the data in a file, and name that in `inputs`."


def _exec_size(strings: Iterable[tuple[str, str]]) -> int:
    total = 0
    for what, string in strings:
        try:
            size = len(os.fsencode(string))
        except UnicodeError:
            raise SpecError(f"{what} has a character that this locale cannot encode.") from None
        if size > WORD:
            raise SpecError(
                f"{what} has {size:,} bytes, and a program can be given at most {WORD:,} in one. "
                f"{_USE_A_FILE}"
            )
        total += size + _OVERHEAD
    return total


def check_arguments(
    variables: Mapping[str, str], commands: Collection[Iterable[str]] = ((),)
) -> None:
    """Refuse now what the kernel would refuse once the job had waited for its turn."""
    total = _exec_size((f"The variable {n[:80]}", f"{n}={v}") for n, v in variables.items())
    sizes = (_exec_size(("A word of the command", word) for word in each) for each in commands)
    if (total := total + max(sizes, default=0)) > WORDS:
        raise SpecError(
            f"The job's words and variables come to {format_size(total)}, and a program can be "
            f"given at most {format_size(WORDS)}. {_USE_A_FILE}"
        )


def check_pickles(size: int) -> None:
    if size > PICKLES:
        raise SpecError(
            f"The function and its arguments come to {format_size(size)} when pickled, and a job "
            f"can be sent at most {format_size(PICKLES)}. {_USE_A_FILE}"
        )
