"""Repeats a request to a registry after a failure that may pass."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from farside.model.errors import TargetError

P = ParamSpec("P")
T = TypeVar("T")

_PAUSES = (0.25, 1, 4)  # Seconds before each further try.
_LONGEST_PAUSE = 60  # A registry that asks for more seconds is not waited for.


class TransientError(TargetError):
    """A failure that may not happen again."""

    retry_after = 0  # The seconds that the registry asked for.


def retried(action: Callable[P, T]) -> Callable[P, T]:
    """Make a function start over after a lost connection, 408, 429 or 5xx.

    It starts from the beginning, since half an upload cannot be resumed.
    """

    def with_retries(*args: P.args, **options: P.kwargs) -> T:
        pauses = list(_PAUSES)
        while True:
            try:
                return action(*args, **options)
            except TransientError as error:
                if not pauses or error.retry_after > _LONGEST_PAUSE:
                    # A plain error, so that a caller that is retried too does not go on.
                    raise TargetError(str(error)) from error.__cause__
                time.sleep(max(pauses.pop(0), error.retry_after))

    return with_retries
