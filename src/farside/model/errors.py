"""The errors that farside raises, named for what the caller can do next."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from farside.model.status import Status


class Error(Exception):
    """The parent of every error of farside's own.

    It is raised as itself for a result that cannot be loaded here, which is kept, and for a stored
    job that is damaged or too new.

    >>> try:
    ...     farside.command("exit 3").submit().result()
    ... except farside.Error as error:
    ...     print(type(error).__name__)
    JobFailed
    """


class SpecError(Error, ValueError):
    """An option, a file, an argument or a job's name is wrong. Nothing was started.

    >>> farside.task(print, cpu=2)
    Traceback (most recent call last):
    farside.SpecError: There is no option 'cpu'. Did you mean 'cpus'?
    """


class Unsatisfiable(Error):
    """No machine of the target could ever fit the request. The message says what exists.

    >>> farside.command("true", memory="500T").submit()
    Traceback (most recent call last):
    farside.Unsatisfiable: The job asks for 500 TiB of memory, but jobs on this machine can use ...
    """


class TargetError(Error):
    """The target or the state folder cannot be used. This says nothing about the state of a job.

    A wait that has begun outlasts a lost connection, and does not raise it.

    >>> try:
    ...     farside.command("true", on="ssh://gpu1").submit()
    ... except farside.TargetError:
    ...     print("gpu1 is down")
    gpu1 is down
    """


class Unreachable(TargetError):
    """The target does not answer, but may again soon."""


class DiskFull(TargetError):
    """A state folder has no room, on this machine or on the target's. That often passes."""


class Removed(TargetError):
    """The target no longer has a job that has ended. Asking again is of no use."""


class Shortage(TargetError):
    """A cloud refused a machine, and the launch created nothing.

    `scope` is what to give up on: `zone`, `type`, `region` or `all`.
    """

    def __init__(self, message: str, scope: str = "zone") -> None:
        super().__init__(message)
        self.scope = scope


class WaitTimeout(Error, TimeoutError):
    """The wait ended before the job did. The job goes on.

    >>> job = farside.command("sleep 60").submit()
    >>> job.wait(timeout=0.1)
    Traceback (most recent call last):
    farside.WaitTimeout: ... and will go on.
    >>> job.cancel()
    """


class _JobEnded(Error):
    """The parent of the errors for a job that ended without success."""

    def __init__(self, message: str, status: Status) -> None:
        super().__init__(message)
        self.status = status
        self.value: Any = None  # What the function returned, if the job ended badly after that.

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (str(self), self.status), vars(self)


class JobFailed(_JobEnded):
    """The job failed; `status` says how.

    It also stands for a function's exception that cannot be rebuilt here, and then shows that
    traceback. `value` is what the function returned, if the job failed after that.

    >>> error = farside.command("exit 3").submit().exception()
    >>> error.status.reason, error.status.exit_code
    ('exit', 3)
    """


class OutOfMemory(JobFailed):
    """The job went past its memory limit.

    >>> farside.task(lambda: len(b"x" * 2**30), memory="100M").submit().result()
    Traceback (most recent call last):
    farside.OutOfMemory: ...Ran out of memory: it reached ... and its limit is 100 MiB...
    """


class JobCancelled(_JobEnded):
    """The job was cancelled; `status` says why. `value` is as in `JobFailed`.

    >>> job = farside.command("sleep 60").submit()
    >>> job.cancel()
    >>> job.result()
    Traceback (most recent call last):
    farside.JobCancelled: ...
    """


_PUBLIC_ERRORS = (
    Error,
    SpecError,
    Unsatisfiable,
    TargetError,
    WaitTimeout,
    JobFailed,
    OutOfMemory,
    JobCancelled,
)
# Tracebacks show the public name, and stored pickles do not depend on this file's place.
for _error in _PUBLIC_ERRORS:
    _error.__module__ = "farside"

_SHORTEST_PREFIX = 3  # The fewest characters that `suggest` completes.


def missing_extra(extra: str, purpose: str) -> str:
    """A sentence that says which packages to install, and for what.

    The command names the extra's packages and not farside, which is on no index: pip might find
    somebody else's package under that name.
    """
    import shlex

    sentence = f"{purpose} needs the packages of farside's extra `{extra}`"
    if requirements := _requirements_of(extra):
        return f"{sentence}: pip install {shlex.join(requirements)}"
    return f"{sentence}."


def _requirements_of(extra: str) -> list[str]:
    """What an extra requires. It is empty where farside runs without being installed."""
    import re
    from importlib import metadata

    try:
        declared = metadata.requires("farside") or []
    except metadata.PackageNotFoundError:
        return []
    condition = re.compile(rf'(;| and) extra == "{extra}"$')
    requirements = [each.replace("'", '"') for each in declared]  # So that a shell's quotes fit.
    return [condition.sub("", each) for each in requirements if condition.search(each)]


def suggest(word: object, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest of `choices`, or all of them if none is near."""
    import difflib

    known = sorted(choices)
    typed = str(word).lower().replace("-", "_")
    near = difflib.get_close_matches(typed, known, n=1)
    if not near and len(typed) >= _SHORTEST_PREFIX:
        near = [choice for choice in known if choice.startswith(typed)]
    if near:
        return f"Did you mean {near[0]!r}?"
    return f"Choose from: {', '.join(known)}."
