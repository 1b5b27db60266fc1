"""What a runner does with an attempt's files and log, once every process of the job is gone."""

from __future__ import annotations

import contextlib
from dataclasses import replace

from farside.model import endings
from farside.model.errors import Error
from farside.model.spec import Options
from farside.model.status import EXIT_CANCELLED, Reason, State, Status
from farside.model.units import format_size
from farside.node.runner.launch import Launch
from farside.node.runner.log_limit import Log
from farside.node.workdir.manifest import shown_name
from farside.node.workdir.open_files import note_ending
from farside.node.workdir.write_log import note_writes
from farside.state.disk_full import retry_while_full
from farside.state.files import sync
from farside.state.job_folder import RESULT, RUNNER_EVENTS

_WORTH_SYNCING = 10.0  # Seconds of work, from which a result is flushed to the disk.
_MOST_FILES_NAMED = 3


def note_torn_files(launch: Launch, log: Log, code: int, *, out_of_memory: bool) -> None:
    """Record whether the job was killed, and name in the log the files that it was writing."""
    killed = code < 0 or code == EXIT_CANCELLED
    torn = note_ending(launch.file(""), killed=killed, out_of_memory=out_of_memory)
    if torn:
        shown = [shown_name(launch.record.cwd, name) for name in torn[:_MOST_FILES_NAMED]]
        names = ", ".join(shown)
        log.note(f"It was killed while it wrote {names}, so that may be incomplete.")


def log_retry(launch: Launch, log: Log, status: Status, retry: Options) -> None:
    """Say in the log why the attempt failed, and how the next will differ."""
    plan = "Trying again"
    if status.reason == Reason.OUT_OF_MEMORY:
        resources = replace(launch.resources, memory=retry.get("memory"), max_memory=None)
        if resources.memory_limit:
            plan += f" with {format_size(resources.memory_limit)}"
    log.note(f"Attempt {launch.attempt} failed. {status.message.rstrip('.')}. {plan}.")


def close_files(launch: Launch, log: Log, status: Status, *, is_final: bool) -> None:
    """Note what a local job wrote, and after the last attempt close the job's directory.

    Call it before the ending is recorded, since jobs that run `after` this one start then.
    """
    if not launch.record.code.copied:
        with contextlib.suppress(Error, OSError):
            note_writes(launch)
    if not (is_final and launch.is_leader):
        return
    succeeded = status.state == State.SUCCEEDED
    if launch.has_own_directory:
        from farside.node.workdir.ending import close_directory

        for remark in close_directory(launch.home, launch.folder, succeeded=succeeded):
            log.note(remark.text, is_urgent=remark.is_urgent)
    if succeeded and launch.record.spec.cache:
        from farside.node.workdir.left_files import record_left_files

        with contextlib.suppress(Error, OSError):  # With no record, its work is done again.
            record_left_files(launch)


def not_found(launch: Launch, status: Status, stderr: bytes, traceback: str) -> list[str]:
    """The files and modules that a staged job which failed says it did not find."""
    if not launch.staging or not status.reason:
        return []
    last_words = f"{stderr.decode(errors='replace')}\n{traceback}"
    # Name them by the paths that the submitter knows.
    return endings.missing_names(last_words.replace(launch.work, ""))


def record_ending(
    launch: Launch, log: Log, status: Status, retry: Options | None, **facts: object
) -> None:
    """Record the attempt's ending. After long work, its result is flushed to the disk first."""

    def record() -> None:
        with contextlib.suppress(OSError):  # Its last notes may tell what a full disk has cost.
            log.flush()
        launch.folder.end(RUNNER_EVENTS, status, retry, **facts)

    is_worth_syncing = status.usage.wall_seconds > _WORTH_SYNCING
    if is_worth_syncing:
        sync(launch.file(RESULT))
    retry_while_full(record)
    if is_worth_syncing:
        sync(launch.file(RUNNER_EVENTS))
