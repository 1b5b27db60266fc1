"""The final status for each way in which an attempt can end. Pure, and the same on every target."""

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

_RETURNED = "The function had returned, and the error from result() has that as `value`."

_EXIT_FAILED = 1  # As Python exits on an uncaught exception.
_EXIT_SIGNAL_BASE = 128  # A shell adds the signal's number to this.

# The seconds without use of a CPU from which a job that runs out of time may be called stuck.
_SHORTEST_IDLE = 1
_SURELY_IDLE = 60

# For `not_found`.
_NOT_FOUND_PHRASES = (
    r"(?i)no such file|not ?found|not exist|n't exist|nonexistent|(?:not|n't) (?:find|open)"
)
_QUOTED = r"(['\"`])(.+?)\1"
# The end of the traceback of `os.environ[NAME]`. Some versions of Python show the frame's source.
_UNSET_VARIABLE = r"""\bos(?:>|\.py)", line \d+, in __getitem__\n(?:.*\n){0,2}.*KeyError: '(\w+)'"""
_LINES_SEARCHED = 50
_LONGEST_LINE = 1000
_MOST_NAMES = 30


def _failed(reason: Reason, exit_code: int, message: str) -> Status:
    return Status(State.FAILED, message, reason=reason, exit_code=exit_code)


def succeeded() -> Status:
    return Status(State.SUCCEEDED, "Succeeded.", exit_code=0)


def cancelled(message: str = "Cancelled.") -> Status:
    return Status(State.CANCELLED, message, exit_code=EXIT_CANCELLED)


def cancelled_unstarted(attempt: int) -> Status:
    what = "it" if attempt == 1 else f"attempt {attempt}"
    return cancelled(f"Cancelled before {what} started.")


def after_failure(other: str, its_ending: Status | None, name: str = "") -> Status:
    """The ending of a job that was to run after another, which did not succeed.

    All the jobs below a step that failed have the same one, which names that step.
    """
    if its_ending and its_ending.failed_step:
        return replace(cancelled(its_ending.message), failed_step=its_ending.failed_step)
    title = f"{name} ({other})" if name else other
    cause = f"Cancelled, because it was to run after {title}, whose state is"
    if its_ending:
        cure = f"`farside rerun --downstream {other}` runs that and the rest again."
        message = f"{cause} {its_ending.headline}. {cure}"
    else:
        message = f"{cause} unknown to this machine."
    return replace(cancelled(message), failed_step=other)


def lost(message: str) -> Status:
    return _failed(Reason.LOST, EXIT_REFUSED, message)


def unknown_to_target() -> Status:
    """The ending of a job that is on record here, and of which its target has no trace."""
    return lost(
        "Its target knows nothing of it: it was removed from another computer, its submit was cut "
        "off, or its state was lost."
    )


def not_set_up(message: str) -> Status:
    return _failed(Reason.SETUP, EXIT_REFUSED, message)


def reported_failure(reason: Reason, message: str) -> Status:
    """A failure that the job's own process has reported."""
    exit_code = EXIT_REFUSED if reason == Reason.SETUP else _EXIT_FAILED
    return _failed(reason, exit_code, message)


def preempted(how: str = "its runner was told to end, as when a machine shuts down") -> Status:
    return _failed(Reason.PREEMPTED, EXIT_CANCELLED, f"Stopped from outside: {how}.")


def out_of_time(message: str) -> Status:
    """The ending at any limit on time: the job's, its queue's, or its platform's."""
    return _failed(Reason.TIMEOUT, EXIT_TIMEOUT, message)


def _stopped_at(timeout: float) -> str:
    return f"Stopped at its time limit of {format_duration(timeout)}"


def timed_out(timeout: float, idle_seconds: float = 0, *, has_stacks: bool = False) -> Status:
    """The ending at the job's own `timeout`. More time may not help one that was long idle."""
    long_idle = max(_SHORTEST_IDLE, min(timeout / 2, _SURELY_IDLE))
    if idle_seconds < long_idle:
        return out_of_time(f"{_stopped_at(timeout)}; raise `timeout` for more.")
    idle = f"It had been idle for {format_duration(int(idle_seconds))}, so it may have been stuck"
    where = "; its log shows where" if has_stacks else ""
    return out_of_time(f"{_stopped_at(timeout)}. {idle}{where}.")


def timed_out_in_debugger(timeout: float) -> Status:
    return out_of_time(f"{_stopped_at(timeout)}, while it waited in the debugger.")


def out_of_budget(budget: float | None) -> Status:
    """The ending at a rented machine's deadline, which the job's `budget` sets if it has one."""
    if not budget:
        return out_of_time("Stopped at its machine's deadline, since its set-up took so long.")
    return out_of_time(f"Stopped at its budget of {format_cost(budget)}; raise `budget` for more.")


def queue_timed_out(queue_timeout: float, why: str) -> Status:
    """The ending at the job's `queue_timeout`. `why` is a sentence on what it waited for."""
    message = f"Gave up after {format_duration(queue_timeout)}, its `queue_timeout`. {why}"
    return out_of_time(message)


def out_of_memory(limit: int, peak: int) -> Status:
    likely_need = max(peak, limit * 4 / 3)  # At least a third more than it had.
    message = (
        f"Ran out of memory: it reached {format_size(peak)} and its limit is {format_size(limit)}; "
        f"try memory={roomy(likely_need)}."
    )
    return _failed(Reason.OUT_OF_MEMORY, EXIT_OUT_OF_MEMORY, message)


def out_of_machine_memory(ceiling: int) -> Status:
    """The failure of a job with no limit, on a rented machine whose jobs share `ceiling`."""
    message = (
        f"Ran out of memory: the {format_size(ceiling)} that its machine has for jobs were used "
        f"up; try memory={roomy(ceiling * 4 / 3)}."
    )
    return _failed(Reason.OUT_OF_MEMORY, EXIT_OUT_OF_MEMORY, message)


def out_of_virtual_memory(limit: int | None, total: int) -> Status:
    """The failure of a container that was killed for memory in a virtual machine of `total`."""
    machine = f"the {format_size(total)} of the containers' virtual machine"
    if limit and limit < total:
        message = (
            f"Ran out of memory: it reached its limit of {format_size(limit)}, or together with "
            f"other containers {machine}. Raise `memory`, or give that machine more."
        )
    else:
        message = (
            f"Ran out of memory: containers used up {machine}. Give that machine more, "
            "as in Docker Desktop's settings."
        )
    return _failed(Reason.OUT_OF_MEMORY, EXIT_OUT_OF_MEMORY, message)


def exited(code: int, exception: str = "") -> Status:
    """The failure of a process that exited, perhaps of an uncaught exception.

    A code of 0 is a failure only if a function was not done.
    """
    if code == 0:
        message = "Its process exited before the function returned."
        return _failed(Reason.EXIT, _EXIT_FAILED, message)
    if exception:
        return _failed(Reason.EXIT, code, f"Exited with status {code}, after {exception}")
    return _failed(Reason.EXIT, code, f"Exited with status {code}.")


def signalled(number: int, stderr_tail: bytes) -> Status:
    """The failure of a process that a signal killed, with the place where it was, if known."""
    names = {member.value: member.name for member in signal.Signals}
    name = names.get(number, "signal")
    description = signal.strsignal(number) or number
    message = f"Killed by {name} ({description})"
    if frame := _innermost_frame(stderr_tail.decode(errors="replace")):
        message += f" in {frame}; its log has the Python stack"
    elif number == signal.SIGKILL:
        message += ", not from farside: someone killed it, or the machine ran out of memory"
    return _failed(Reason.SIGNAL, _EXIT_SIGNAL_BASE + number, f"{message}.")


def _innermost_frame(stderr: str) -> str | None:
    """The place of a crash as `FUNCTION at PATH:LINE`, if `faulthandler` printed a stack."""
    _, heading, dump = stderr.rpartition("Fatal Python error")
    if not heading:
        return None
    dump, _, _ = dump.partition("Current thread's C stack")  # From Python 3.14, that follows.
    _, _, stack = dump.rpartition("Current thread")  # All of the dump, if it names no thread.
    frame = re.search(r'File "(.*)", line (\d+) in (.*)', stack)
    if not frame:
        return None
    path, line, function = frame.groups()
    return f"{function} at {path}:{line}"


def after_the_function(ending: Status, failure: str | None) -> Status:
    """Add how the function went to an ending that came when the function was already over."""
    outcome = f"Before that: {failure}" if failure else _RETURNED
    return replace(ending, message=f"{ending.message} {outcome}")


def missing_names(last_words: str) -> list[str]:
    """What may be the files, modules (`import NAME`) and variables (`$NAME`) that a job lacked.

    The files come first, and of each kind the one that was named last.
    """
    modules = re.findall(r"No module named '?([\w.]+)", last_words)
    names = [f"import {module}" for module in modules]
    names += [f"${variable}" for variable in re.findall(_UNSET_VARIABLE, last_words)]
    for line in last_words.splitlines()[-_LINES_SEARCHED:]:
        names += _missing_files_in(line[:_LONGEST_LINE])
    latest_first = [name for name in reversed(names) if name]
    return list(dict.fromkeys(latest_first))[:_MOST_NAMES]


def _missing_files_in(line: str) -> list[str]:
    """If a line says that something was not found: what it quotes, or else all of its words."""
    if not re.search(_NOT_FOUND_PHRASES, line):
        return []
    quoted = [text for _, text in re.findall(_QUOTED, line)]
    return quoted or [word.rstrip(".:,") for word in line.split()]


def of_attempt(ending: Status, attempt: int, usage: Usage) -> Status:
    """An ending with the number and the usage of the attempt that it ends."""
    return replace(ending, attempt=attempt, usage=usage)
