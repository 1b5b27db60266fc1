"""The words for each way in which an attempt can end. Pure, and the same on every target."""

from __future__ import annotations

import re
import signal
from dataclasses import replace

from farside.model.receipt import roomy
from farside.model.status import (
    EXIT_CANCELLED,
    EXIT_OUT_OF_MEMORY,
    EXIT_REFUSED,
    EXIT_TIMEOUT,
    Reason,
    State,
    Status,
    Usage,
)
from farside.model.units import format_cost, format_duration, format_size

RETURNED = "The function had returned, and the error from result() has that as `value`."


def _failed(reason: Reason, exit_code: int, message: str) -> Status:
    return Status(State.FAILED, message, reason, exit_code)


def succeeded() -> Status:
    return Status(State.SUCCEEDED, "Succeeded.", exit_code=0)


def cancelled(message: str = "Cancelled.") -> Status:
    return Status(State.CANCELLED, message, exit_code=EXIT_CANCELLED)


def cancelled_unstarted(attempt: int) -> Status:
    return cancelled(f"Cancelled before {'it' if attempt == 1 else f'attempt {attempt}'} started.")


def after_failure(other: str, its_ending: Status | None) -> Status:
    fate = its_ending.headline if its_ending else "unknown to this machine"
    return cancelled(f"Cancelled, because it was to run after {other}, whose state is {fate}.")


def lost(message: str) -> Status:
    return _failed(Reason.LOST, EXIT_REFUSED, message)


def not_handed_over() -> Status:
    return lost("Its target knows nothing of it: its submit was cut off, or its state was lost.")


def not_set_up(message: str) -> Status:
    return _failed(Reason.SETUP, EXIT_REFUSED, message)


def as_told(reason: Reason, message: str) -> Status:
    """By the job's own process."""
    return _failed(reason, EXIT_REFUSED if reason == Reason.SETUP else 1, message)


def preempted(how: str = "its runner was told to end, as when a machine shuts down") -> Status:
    return _failed(Reason.PREEMPTED, EXIT_CANCELLED, f"Stopped from outside: {how}.")


def out_of_time(message: str) -> Status:
    return _failed(Reason.TIMEOUT, EXIT_TIMEOUT, message)


def timed_out(timeout: float) -> Status:
    message = f"Stopped at its time limit of {format_duration(timeout)}; raise `timeout` for more."
    return out_of_time(message)


def out_of_budget(budget: float | None) -> Status:
    if not budget:
        return out_of_time("Stopped at its machine's deadline, since its set-up took so long.")
    return out_of_time(f"Stopped at its budget of {format_cost(budget)}; raise `budget` for more.")


def gave_up(patience: float, why: str) -> Status:
    message = f"Gave up after {format_duration(patience)}, its `queue_timeout`. {why}"
    return out_of_time(message)


def out_of_memory(limit: int, peak: int) -> Status:
    message = (
        f"Ran out of memory: it reached {format_size(peak)} and its limit is {format_size(limit)}; "
        f"try memory={roomy(max(peak, limit * 4 / 3))}."
    )
    return _failed(Reason.OUT_OF_MEMORY, EXIT_OUT_OF_MEMORY, message)


def exited(code: int) -> Status:
    if code == 0:
        return _failed(Reason.EXIT, 1, "Its process exited before the function returned.")
    return _failed(Reason.EXIT, code, f"Exited with status {code}.")


def signalled(number: int, stderr_tail: bytes) -> Status:
    """Names the innermost Python frame, if `faulthandler` printed a stack."""
    names = {member.value: member.name for member in signal.Signals}
    message = f"Killed by {names.get(number, 'signal')} ({signal.strsignal(number) or number})"
    _, fatal, dump = stderr_tail.decode(errors="replace").rpartition("Fatal Python error")
    stack = dump.rpartition("Current thread")[2]
    frames = re.findall(r'File "(.*)", line (\d+) in (.*)', stack) if fatal else []
    if frames:
        path, line, function = frames[0]
        message += f" in {function} at {path}:{line}; its log has the Python stack"
    elif number == signal.SIGKILL:
        message += ", not from farside: someone killed it, or the machine ran out of memory"
    return _failed(Reason.SIGNAL, 128 + number, f"{message}.")


def after_the_function(ending: Status, failure: str | None) -> Status:
    """For an ending that came when the function itself was already over."""
    before = f"Before that: {failure}" if failure else RETURNED
    return replace(ending, message=f"{ending.message} {before}")


def not_found(last_words: str) -> list[str]:
    """What may be the files, and the modules (as `import NAME`), that a job did not find."""
    phrases = (
        r"(?i)no such file|not ?found|not exist|n't exist|nonexistent|(?:not|n't) (?:find|open)"
    )
    names = [f"import {name}" for name in re.findall(r"No module named '?([\w.]+)", last_words)]
    for line in last_words.splitlines()[-50:]:
        if re.search(phrases, line := line[:1000]):
            quoted = [text for _, text in re.findall(r"(['\"`])(.+?)\1", line)]
            names += quoted or [word.rstrip(".:,") for word in line.split()]
    return list(dict.fromkeys(filter(None, reversed(names))))[:30]


def of_attempt(ending: Status, attempt: int, usage: Usage) -> Status:
    return replace(ending, attempt=attempt, usage=usage)
