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
    """On the submitter's machine, where the driver is a client like any other."""

    keeps_outputs = True  # Whether its trials' outputs outlast it.

    def __init__(self, target: Target) -> None:
        self.id, self.target = os.environ["FARSIDE_JOB_ID"], target
        self.home = Home(os.environ["FARSIDE_ATTEMPT_DIR"].rsplit("/", 3)[0])
        self.folder = self.home.job(self.id)

    def read_ledger(self) -> list[LedgerRow]:
        """The rows of the driver's earlier attempts."""
        files = (self.folder / in_attempt(n, METRICS) for n in range(1, context().attempt))
        return [row for file in files for row in json_lines(read_bytes(file))]

    def note(self, row: LedgerRow) -> None:
        report(**row)

    def placed(self, job: str) -> dict[str, Any] | None:
        """What else than its record a client elsewhere needs, to follow a job."""
        return None

    def clean_up_trial(self, run: Run) -> None:
        """Once a trial's ending is in the ledger."""

    def place(self, options: Options) -> Placement:
        return Placement(options, self.home, target=self.target)

    def setup_resources(self) -> SetupResources | None:
        """What the driver was sent for set-up, if it cannot find that as a client does."""
        return None


class RemoteDriverSite(DriverSite):
    """On the trials' own target. The two static methods are for the submitter."""

    @staticmethod
    def required_options(at: Placement, asked: Options) -> dict[str, Any]:
        """Options that the driver must have there. Raises `SpecError` if it cannot run there."""
        return {}

    @staticmethod
    def adopt(home: Home, run: Run) -> None:
        """Store what `placed` gave for a trial, beside its record."""

    def place(self, options: Options) -> Placement:
        """The submitter's paths are not here, but the driver has been given the same inputs."""
        given = {name: os.path.realpath(path) for name, path in context().inputs.items()}
        inputs = {**options.get("inputs", {}), **given}
        unused = dict.fromkeys(["workdir", "env_file"])  # It has that file's variables as secrets.
        return super().place({**options, **unused, "inputs": inputs or None})


def remote_site_class(url: str) -> type[RemoteDriverSite] | None:
    """The site of a driver that runs on its trials' target, if that kind can run one."""
    kind = registry.backend_class(url)
    key = kind.capabilities.sweep_driver if kind else None
    return resolve(key) if key else None
