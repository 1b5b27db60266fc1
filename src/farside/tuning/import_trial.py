"""Puts on record a trial that was submitted from another machine, or by a pod that has gone."""

from __future__ import annotations

import contextlib
import os
from dataclasses import replace

from farside.model.record import Record
from farside.state.files import append
from farside.state.home import Home
from farside.state.job_folder import JobFolder
from farside.state.job_index import JobStore
from farside.tuning.driver_site import far_post
from farside.tuning.ledger import Run
from farside.tuning.trial_template import draft_of

_MARKS = "adopted"


def is_adoptable(run: Run, driver: JobFolder) -> bool:
    """Only once, so that a trial that was removed stays so."""
    return bool(run.submitted) and not os.path.exists(driver / f"{_MARKS}/{run.job}")


def adopt(home: Home, run: Run, pattern: Record, driver: JobFolder) -> None:
    """It becomes a job like any other at the pattern's `url`. Safe to repeat."""
    with contextlib.suppress(FileExistsError):
        JobStore(home).add(*draft_of(run, replace(pattern, submitted=run.submitted), driver))
    if post := far_post(pattern.url):
        post.adopt(home, run)
    home.mark_remote(run.job)
    home.make(driver / _MARKS)
    append(driver / f"{_MARKS}/{run.job}", b"")
