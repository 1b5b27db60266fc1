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
from farside.tuning.driver_site import remote_site_class
from farside.tuning.ledger import Run
from farside.tuning.trial_template import draft_of

_MARKS = "adopted"  # In the driver's folder. It has an empty file for each adopted trial.


def _mark_path(run: Run, driver_folder: JobFolder) -> str:
    return driver_folder / f"{_MARKS}/{run.job}"


def is_adoptable(run: Run, driver_folder: JobFolder) -> bool:
    """Whether a trial has been submitted and never adopted. One that was removed thus stays so."""
    return bool(run.submitted) and not os.path.exists(_mark_path(run, driver_folder))


def adopt(home: Home, run: Run, template: Record, driver_folder: JobFolder) -> None:
    """Make a trial a job like any other in `home`, at the template's `url`. Safe to repeat."""
    with contextlib.suppress(FileExistsError):
        as_submitted = replace(template, submitted=run.submitted)
        record, files, links = draft_of(run, as_submitted, driver_folder)
        JobStore(home).add(record, files, links)
    if site_class := remote_site_class(template.url):
        site_class.adopt(home, run)
    home.mark_remote(run.job)
    home.make(driver_folder / _MARKS)
    append(_mark_path(run, driver_folder), b"")
