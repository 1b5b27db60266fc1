"""What must hold after a round, by the witness's and the client's word against farside's."""

import os
import tempfile
import time
from pathlib import Path

import farside
from campaign.work import LINES

PATIENCE = 180
BY_A_FAULT = ("lost", "preempted", "signal", "setup")


class Told(dict):
    """All that the client has said of one job."""

    __getattr__ = dict.get


def ending_of(id):
    """A target that is still coming back is waited for."""
    deadline = time.monotonic() + PATIENCE
    while True:
        try:
            return farside.job(id).wait(PATIENCE)
        except farside.TargetError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.2)


def lost_attempts(id, status):
    """A description of each attempt that a fault has cost the job."""
    count = status.attempt - 1 + (status.reason in BY_A_FAULT)
    folder = Path(os.environ["FARSIDE_HOME"], "jobs", id)
    events = [path.read_text() for path in sorted(folder.glob("**/*.jsonl"))]
    return [f"an attempt of {id}, which ended as {status}, after {events}"] * count


def check_once(token, witness):
    for (other, attempt), times in witness.began.items():
        assert other != token or times == 1, f"attempt {attempt} ran {times} times"
    assert all(other != token for other, _ in witness.overlaps), "two attempts ran at once"


def check_damaged(told):
    """It may have lost anything, but it ends, and what cannot be had is an error of farside's."""
    try:
        status, job = ending_of(told.id), farside.job(told.id)
        list(job.logs())
        if status.state == "succeeded" and told.kind != "command":
            assert job.result() == told.token * told.size, "a wrong result"
    except (farside.WaitTimeout, farside.TargetError):
        raise
    except farside.Error:
        pass


def check(told, witness, harmful, full):
    """A `harmful` fault may cost an attempt. Any other must leave no trace, but a disk that
    was `full` may keep a job from being set up, or cut its log short, if its message says so."""
    assert not (told.crash or told.error), told.crash or told.error
    status, job = ending_of(told.id), farside.job(told.id)
    last = told.token, status.attempt
    assert told.seen in (None, [status.state, status.reason, status.attempt]), f"it was {told.seen}"
    assert all(run <= last for run in witness.began if run[0] == told.token), "a hidden attempt"
    assert harmful or status.attempt == 1, "a needless retry"
    if status.state == "cancelled":
        unmet = told.after and "was to run after" in status.message
        unlaunched = harmful and "could not launch it" in status.message
        assert told.cancel or unmet or unlaunched, "nobody cancelled it"
    elif status.reason in BY_A_FAULT:
        cramped = full and status.reason == "setup" and "No space left" in status.message
        assert harmful or cramped, "no fault excuses that"
        spent = status.attempt > told.retries or told.cancel
        assert spent or status.reason in ("signal", "setup"), "it had a retry left"
    else:
        assert status.reason == told.ending, f"it was to end with {told.ending}"
        assert last in witness.finished, "its work was never finished"
        _check_what_it_left(job, told, status, harmful or full)
    return status


def _check_what_it_left(job, told, status, excused):
    if told.kind != "command":
        try:
            assert job.result() == told.token * told.size, "a wrong result"
        except ValueError as error:
            assert (told.ending, error.args) == ("exception", (told.token,))
    printed = [line for line in job.logs() if line.startswith(f"{told.token} ")]
    if not (excused and "log was cut short" in status.message):
        assert printed[-LINES:] == [f"{told.token} {n}" for n in range(LINES)], "lines are missing"
        assert status.attempt > 1 or len(printed) == LINES, "lines are doubled"
    with tempfile.TemporaryDirectory() as folder:
        job.download(folder)
        assert Path(folder, "token").read_text() == told.token, "a wrong output"
