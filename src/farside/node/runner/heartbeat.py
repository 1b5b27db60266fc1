"""A runner's reports of usage, which also show other machines that it is alive."""

from __future__ import annotations

import os
import time

from farside.state.job_folder import RUNNER_EVENTS, JobFolder, Progress, in_attempt

# Times are in seconds.
_SHORTEST_PAUSE = 1.0
_LONGEST_PAUSE = 60.0
_SLACK = 10.0  # By which a report may be late, on a busy machine or a slow file system.


def report_pause(age: float) -> float:
    """The seconds from one report to the next, which comes when the job is a tenth older."""
    return min(max(_SHORTEST_PAUSE, age / 10), _LONGEST_PAUSE)


def may_be_running(folder: JobFolder, progress: Progress) -> bool:
    """Whether the runner of a job's latest attempt has been heard of lately, and has not ended."""
    if progress.ended or not folder.claimed(progress.attempt):
        return False
    last_report = os.path.getmtime(folder / in_attempt(progress.attempt, RUNNER_EVENTS))
    silence = abs(time.time() - last_report)  # The file server's clock may be ahead.
    return silence < 2 * report_pause(progress.usage.wall_seconds) + _SLACK
