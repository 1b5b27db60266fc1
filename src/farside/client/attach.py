"""Follows one job for a caller who waits: its output, its outputs' way home, and its receipt."""

from __future__ import annotations

import contextlib
import os

from farside.client.console import Relay
from farside.client.debugger import Debugger
from farside.client.handle import Handle, Tail
from farside.client.kernel import is_shutting_down
from farside.client.waiting import TICK, follow, stop_all
from farside.model.receipt import advice, used
from farside.model.status import Status
from farside.state.discovered import is_discovered
from farside.state.job_folder import OUTPUTS


def announcement(handle: Handle) -> str:
    """The line that opens a run."""
    record = handle.record
    return f"job {record.id} ({record.name}) on {record.target}: {record.spec.describe()}"


def receipt(handle: Handle, status: Status) -> list[str]:
    """The lines that close a run."""
    figures = [f"{name} {value}" for name, value in used(status, handle.resources).items()]
    summary = f"job {handle.id} {status.headline}"
    if status.attempt > 1:
        summary += f" on attempt {status.attempt}"
    if figures:
        summary += f": {', '.join(figures)}"
    lines = [summary]
    only_repeats_the_state = status.message.lower() == f"{status.state}."
    if not only_repeats_the_state:
        lines.append(status.message)
    if suggestion := advice(status, handle.resources, handle.record.interaction):
        lines.append(suggestion)
    return lines


def show_news(status: Status, tail: Tail, relay: Relay) -> None:
    """Show a job's new output, or why it waits."""
    relay.write(tail.read(status))
    if tail.is_still_queued(status):
        relay.progress(status.message)
    else:
        relay.end_progress()


def stream(handle: Handle, tail: Tail, relay: Relay, debugger: Debugger | None = None) -> Status:
    """Relay a job's output until it ends, and meanwhile say why it waits."""
    for status in follow(handle, tick=TICK):
        show_news(status, tail, relay)
        relay.tend(status)
        if debugger:
            debugger.attend(status)
    return status


def _may_have_outputs(handle: Handle) -> bool:
    """Whether there may be files to fetch. This spares most local runs the code for downloads."""
    if handle.record.code.copied:
        return True
    folder = handle.home.job(handle.id) / OUTPUTS
    return os.path.isdir(folder) and bool(os.listdir(folder))


def _close_run(handle: Handle, ending: Status, relay: Relay) -> None:
    """Fetch the outputs of a job that has ended, and give its receipt."""
    if is_discovered(handle.home.job(handle.id)):  # Its directory is one of another computer's.
        relay.say(f"`farside get {handle.id}` fetches any outputs")
    elif _may_have_outputs(handle):
        from farside.client.download import fetch_outputs

        fetch_outputs(handle, relay)
    for line in receipt(handle, ending):
        relay.say(line)


def attach(handle: Handle, relay: Relay) -> Status:
    """Announce a job, stream it, fetch its outputs and give its receipt.

    Ctrl-C cancels it, unless it is an earlier job that the cache has found.
    """
    tail = Tail(handle)
    try:
        if not handle.hit_at:  # The cache has announced it.
            relay.say(announcement(handle))
        if handle.record.code.copied:  # Its end will need this, which loads while the job runs.
            import farside.client.download  # noqa: F401
        with contextlib.closing(Debugger(handle, tail, relay)) as debugger:
            return stream(handle, tail, relay, debugger)
    except KeyboardInterrupt:
        if is_shutting_down():
            relay.say(f"job {handle.id} goes on; farside.job({handle.id!r}) finds it again")
            raise
        relay.close()
        if handle.hit_at:
            from farside.client.cache.sharing import say_others_go_on

            say_others_go_on([handle])
            raise
        try:
            relay.say(f"cancelling job {handle.id}; interrupt again to stop waiting for it")
        finally:  # Even if nobody is left to hear that.
            stop_all([handle])
        stream(handle, tail, relay)
        raise
    finally:
        if handle.final:
            _close_run(handle, handle.final, relay)
