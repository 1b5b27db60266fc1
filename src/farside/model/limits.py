"""The limits that docs/reference/limits.md states. Each lies well above real use."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable, Mapping

from farside.model.errors import SpecError
from farside.model.units import GIB, MIB, format_size

# The user's files.
HANDWRITTEN_FILE = MIB  # The size of a file that people write.
GENERATED_FILE = 32 * MIB  # The size of a file that a tool may have written, such as a lock file.
DEPTH = 64  # The levels of nesting in YAML, or of requirements files that include each other.
YAML_VALUES = 200_000  # The values in a YAML file, with its aliases written out.
YAML_CHARACTERS = 16 * MIB  # The characters of all those values.

# What is submitted.
NAME = 1000  # The characters in a job's name.
NODES = 500  # The machines of one job.
PICKLES = 32 * GIB  # The size of one job's function and arguments.
JOBS = 100_000  # The jobs of one map, and the unfinished jobs in one queue.
CALLS = 10_000_000  # The calls of one map.

# What a job leaves.
LOG = GIB  # The size of an attempt's output, and of its metrics.
KEPT_FILES = 50 * GIB  # The size of the files that no option names, where they must be copied.
LOG_TAIL = MIB  # What may be kept beyond the limit on a log, or on metrics.

# The bytes of one argument or variable. Linux takes no longer string.
ARGUMENT = 2**17 - 1
# The bytes of all together. With the usual stack Linux takes 2 MiB, of which farside needs some.
_ALL_WORDS = 2 * MIB - 2**16
_WORD_OVERHEAD = 9  # What each string takes beyond its length: its final NUL, and a pointer.

_USE_A_FILE = "Put the data in a file, and name that in `inputs`."


def check_arguments(
    variables: Mapping[str, str], commands: Collection[Iterable[str]] = ((),)
) -> None:
    """Refuse at the submit what the kernel would refuse once the job had waited for its turn.

    Each of `commands` is run on its own with all the variables, so only the largest counts.
    """
    variables_size = sum(
        _exec_size(f"{name}={value}", what=f"The variable {name[:80]}")
        for name, value in variables.items()
    )
    largest_command = max(map(_command_size, commands), default=0)
    total = variables_size + largest_command
    if total > _ALL_WORDS:
        raise SpecError(
            f"The job's words and variables come to {format_size(total)}, and a program can be "
            f"given at most {format_size(_ALL_WORDS)}. {_USE_A_FILE}"
        )


def _command_size(command: Iterable[str]) -> int:
    return sum(_exec_size(word, what="A word of the command") for word in command)


def _exec_size(string: str, what: str) -> int:
    """The bytes that a string takes in a call of `exec`. Raises if it cannot be passed at all."""
    try:
        size = len(os.fsencode(string))
    except UnicodeError:
        raise SpecError(f"{what} has a character that this locale cannot encode.") from None
    if size > ARGUMENT:
        raise SpecError(
            f"{what} has {size:,} bytes, and a program can be given at most {ARGUMENT:,} in one. "
            f"{_USE_A_FILE}"
        )
    return size + _WORD_OVERHEAD


def check_pickles(size: int) -> None:
    """Refuse a function and arguments whose pickles are too large to send."""
    if size > PICKLES:
        raise SpecError(
            f"The function and its arguments come to {format_size(size)} when pickled, and a job "
            f"can be sent at most {format_size(PICKLES)}. {_USE_A_FILE}"
        )
