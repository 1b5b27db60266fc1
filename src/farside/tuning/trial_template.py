"""The trial that is packed when a sweep is submitted, and the jobs that are made from it."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from farside.client.command_template import with_params
from farside.model.brief import Describer
from farside.model.command_flags import parameter_name
from farside.model.credentials import Secrets
from farside.model.record import Record
from farside.model.spec import merge_options
from farside.node.workdir.choice import SWEEP_LABEL, TRIAL_LABEL
from farside.state.job_folder import ARGUMENTS, FUNCTION, TEMPLATE_FUNCTION, JobFolder
from farside.tuning.ledger import Run

if TYPE_CHECKING:
    from farside.client.submission import JobDraft


class TrialTemplate(NamedTuple):
    """A trial with no parameters yet."""

    record: Record
    function: bytes | None  # Its pickle. A command has none.
    blobs: Sequence[bytes] = ()  # Those of its environment, for a driver on another machine.
    cache: Mapping[str, Any] | None = None  # The fields of its `CacheNote`, if it has the option.
    # By their parameters, the ledger's fields for the trials that earlier sweeps have finished.
    finished: Mapping[str, Mapping[str, Any]] = {}
    first_driver: str = ""  # The id of the job that it was packed for.

    def for_driver(self, id: str) -> TrialTemplate:
        """The template as one driver is to use it. A rerun runs every trial again."""
        if self.cache is None or id == self.first_driver:
            return self
        reason = f"it is a trial of a rerun of sweep {self.first_driver}"
        return self._replace(cache={"reason": reason}, finished={})


def _params_of(run: Run, template: Record) -> dict[str, Any]:
    """A trial's parameters, and then those that all trials share: defaults, or fixed flags."""
    own = Describer(Secrets(named=(), environment={})).arguments(run.arguments)
    shared = dict(template.params)
    if template.command:
        placeholders = [f"{{{name}}}" for name in own]
        own = {parameter_name(name): value for name, value in own.items()}
        shared = {
            name: value
            for name, value in shared.items()
            if not any(placeholder in str(value) for placeholder in placeholders)
        }
    return {**own, **{name: value for name, value in shared.items() if name not in own}}


def _segments_of_function(driver_folder: JobFolder) -> list[str]:
    """The names of the files that hold the large parts of the trials' function."""
    with open(driver_folder / TEMPLATE_FUNCTION, "rb") as file:
        header = json.loads(file.readline())
    return [entry["file"] for entry in header.get("segments", ()) if entry["file"]]


def draft_of(run: Run, template: Record, driver_folder: JobFolder) -> JobDraft:
    """A trial's job as it is to be stored: its record, the files to write and those to link."""
    driver = driver_folder.record()
    name = f"{template.name}-{run.trial}"
    labels = {SWEEP_LABEL: driver.id, TRIAL_LABEL: str(run.trial)}
    options = merge_options(template.options, {"labels": labels, "name": name})
    record = replace(template, id=run.job, name=name, options=options)
    record = replace(record, params=_params_of(run, template))

    if not (template.call and driver.call):  # The trial is a command.
        command = with_params(template.command or (), run.arguments)
        return replace(record, command=command), {}, {}

    from farside.node.function.pickling import dump_for_job

    call = template.call._replace(argv=driver.call.argv)
    arguments = dump_for_job([((), run.arguments)])  # One call, with keywords only.
    files = {ARGUMENTS: arguments.pickle_file.chunks()}
    links = {segment: driver_folder / segment for segment in _segments_of_function(driver_folder)}
    links[FUNCTION] = driver_folder / TEMPLATE_FUNCTION
    return replace(record, call=call), files, links
