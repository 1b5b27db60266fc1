"""Where a driver runs: how it reaches its trials' target from there, and keeps its ledger."""

from __future__ import annotations

import os
from typing import Any

from farside.backends import registry
from farside.backends.api import SetupResources
from farside.client.placement import Placement
from farside.client.targets import Target
from farside.model.spec import Options
from farside.model.stored import resolve
from farside.node.function.context import context, report
from farside.state.files import json_lines, read_bytes
from farside.state.home import Home
from farside.state.job_folder import METRICS, in_attempt
from farside.tuning.ledger import LedgerRow, Run


class DriverSite:
    """The site of a driver on the submitter's machine, where it is a client like any other.

    It is made inside the driver's job.
    """

    keeps_outputs = True  # Whether its trials' outputs outlast it.

    def __init__(self, target: Target) -> None:
        self.id = os.environ["FARSIDE_JOB_ID"]
        self.target = target
        attempt_folder = os.environ["FARSIDE_ATTEMPT_DIR"]  # It is HOME/jobs/ID/attempt-N.
        self.home = Home(attempt_folder.rsplit("/", 3)[0])
        self.folder = self.home.job(self.id)

    def read_ledger(self) -> list[LedgerRow]:
        """The rows of all the driver's attempts so far."""
        rows: list[LedgerRow] = []
        for attempt in range(1, context().attempt + 1):
            rows += json_lines(read_bytes(self.folder / in_attempt(attempt, METRICS)))
        return rows

    def append_to_ledger(self, row: LedgerRow) -> None:
        """Add a row to the ledger."""
        report(**row)

    def submit_record_of(self, job: str) -> dict[str, Any] | None:
        """What a client elsewhere needs beside a trial's record, to follow its job."""
        return None

    def clean_up_trial(self, run: Run) -> None:
        """Free what a trial no longer needs, once its ending is in the ledger."""

    def place(self, options: Options) -> Placement:
        """Place a trial on the sweep's target."""
        return Placement(options, self.home, target=self.target)

    def setup_resources(self) -> SetupResources | None:
        """What the driver was sent for set-up, if it cannot find that as a client does."""
        return None


class RemoteDriverSite(DriverSite):
    """The site of a driver that runs on its trials' own target.

    The two static methods are for the submitter.
    """

    @staticmethod
    def required_options(trial_placement: Placement, user_options: Options) -> dict[str, Any]:
        """Options that the driver must have there. Raises `SpecError` if it cannot run there."""
        return {}

    @staticmethod
    def adopt(home: Home, run: Run) -> None:
        """Store what `submit_record_of` gave for a trial, beside its record."""

    def place(self, options: Options) -> Placement:
        """Place a trial without the submitter's paths, which are not here.

        The driver has been given the same inputs, and the variables of `env_file` as secrets.
        """
        own_inputs = {name: os.path.realpath(path) for name, path in context().inputs.items()}
        inputs = {**options.get("inputs", {}), **own_inputs}
        changes = {"workdir": None, "env_file": None, "inputs": inputs or None}
        return super().place({**options, **changes})


def remote_site_class(url: str) -> type[RemoteDriverSite] | None:
    """The site of a driver that runs on its trials' target, if that kind can run one."""
    backend_class = registry.backend_class(url)
    key = backend_class.capabilities.sweep_driver if backend_class else None
    return resolve(key) if key else None
