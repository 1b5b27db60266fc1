"""Checks one job: its ending, its attempts, its result and its log."""

import time
from collections import Counter

import farside
from campaign.programs.work import LINES, result_of

PATIENCE = 180
BY_A_FAULT = ("lost", "preempted", "signal", "setup")
NOT_RETRIED = ("signal", "setup")


def ending_of(job_id):
    """Wait for a job's last status, and for a target that is still coming back."""
    deadline = time.monotonic() + PATIENCE
    while True:
        try:
            return farside.job(job_id).wait(PATIENCE)
        except farside.TargetError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.2)


def ended_as_due(status):
    """Whether a job came to the end of its own code."""
    return status.state != "cancelled" and status.reason not in BY_A_FAULT


def lost_attempts(status):
    return status.attempt - 1 + (status.reason in BY_A_FAULT)


def check_ran_once(runs):
    counts = Counter((run.attempt, run.rank) for run in runs)
    for (attempt, rank), count in counts.items():
        assert count == 1, f"rank {rank} of attempt {attempt} ran {count} times"
    assert not any(run.overlapped for run in runs), "two attempts ran at once"


def check_damaged(report, runs):
    """A damaged job ends and gives nothing wrong. What cannot be had is an error of farside's."""
    assert not report.crash, report.crash
    _check_argument(report, runs)
    try:
        status = ending_of(report.id)
        job = farside.job(report.id)
        list(job.logs())
        if status.state == "succeeded" and not report.trials:
            _check_result(job, report)
    except (farside.WaitTimeout, farside.TargetError):
        raise
    except farside.Error:
        pass


def check_seen(report, status):
    """A state that a client has seen as final does not change."""
    assert not report.crash, report.crash
    assert not report.error, report.error
    now = [status.state, status.reason, status.attempt]
    assert report.seen in (None, now), f"it was seen as {report.seen}, and is {now}"


def check(report, status, runs, circumstances):
    """Check a job of which no file was damaged."""
    check_seen(report, status)
    _check_argument(report, runs)
    assert all(run.attempt <= status.attempt for run in runs), "a hidden attempt"
    assert status.attempt == 1 or circumstances.may_cost_attempts, "a needless retry"
    if status.state == "cancelled":
        _check_cancelled(report, status, circumstances)
    elif status.reason in BY_A_FAULT:
        _check_failed_by_a_fault(report, status, circumstances)
    else:
        _check_finished(report, status, runs, circumstances)


def _check_argument(report, runs):
    assert all(run.given == report.given for run in runs), "it was given a wrong argument"


def _check_cancelled(report, status, circumstances):
    if report.cancel:
        return
    if report.needs and "was to run after" in status.message:
        assert not all(map(_has_succeeded, report.needs)), "all that it waited for succeeded"
        return
    was_not_launched = "could not launch it" in status.message
    assert was_not_launched and circumstances.may_cost_attempts, "nobody cancelled it"


def _has_succeeded(job_id):
    return ending_of(job_id).state == "succeeded"


def _check_failed_by_a_fault(report, status, circumstances):
    says_no_room = "no space left" in status.message.lower()  # Docker has it in lower case.
    had_no_room = status.reason == "setup" and says_no_room
    is_excused = circumstances.may_cost_attempts or (had_no_room and circumstances.disk_was_full)
    assert is_excused, "no fault excuses that"
    has_spent_its_retries = status.attempt > report.retries or report.cancel
    assert has_spent_its_retries or status.reason in NOT_RETRIED, "it had a retry left"


def _check_finished(report, status, runs, circumstances):
    assert status.reason == report.ending, f"it was to end with {report.ending}"
    finished = {run.rank for run in runs if run.attempt == status.attempt and run.finished}
    assert finished == set(range(report.nodes)), "its work was never finished"
    job = farside.job(report.id)
    _check_result(job, report)
    may_be_cut_short = circumstances.may_cost_attempts or circumstances.disk_was_full
    if may_be_cut_short and "log was cut short" in status.message:
        return
    for rank in range(report.nodes):
        lines = job.logs(rank=rank) if report.nodes > 1 else job.logs()
        _check_log(lines, report.key, status.attempt)


def _check_result(job, report):
    if report.is_command:
        return
    try:
        results = job.rank_results() if report.nodes > 1 else [job.result()]
    except ValueError as error:
        assert (report.ending, error.args) == ("exception", (report.key,)), "a wrong exception"
    else:
        assert results == [result_of(report.key, report.size)] * report.nodes, "a wrong result"


def _check_log(lines, token, attempts):
    printed = [line for line in lines if line.startswith(f"{token} ")]
    expected = [f"{token} {number}" for number in range(LINES)]
    assert printed[-LINES:] == expected, "lines are missing"
    assert attempts > 1 or printed == expected, "lines are doubled"
