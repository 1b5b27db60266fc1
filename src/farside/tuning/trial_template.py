"""The trial that is packed when a sweep is submitted, and the jobs that are cut from it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from farside.model.record import Record
from farside.model.spec import merge_options
from farside.state.job_folder import ARGUMENTS, FUNCTION, PATTERN_FUNCTION, JobFolder
from farside.tuning.command_template import with_params
from farside.tuning.ledger import OF_SWEEP, Run

if TYPE_CHECKING:
    from farside.client.submission import Draft


class TrialTemplate(NamedTuple):
    """A trial with no parameters yet."""

    record: Record
    function: bytes | None
    blobs: Sequence[bytes] = ()  # Those of its environment, for a driver on another machine.


def draft_of(run: Run, pattern: Record, driver: JobFolder) -> Draft:
    own, name = driver.record(), f"{pattern.name}-{run.trial}"
    labels = {OF_SWEEP: own.id, "trial": str(run.trial)}
    options = merge_options(pattern.options, {"labels": labels, "name": name})
    record = replace(pattern, id=run.job, name=name, options=options)
    if not (pattern.call and own.call):
        return replace(record, command=with_params(pattern.command or (), run.arguments)), {}, {}
    from farside.node.function.pickling import dump_for_job

    return (
        replace(record, call=pattern.call._replace(argv=own.call.argv)),
        {ARGUMENTS: dump_for_job([((), run.arguments)]).pickle_file.chunks()},
        {FUNCTION: driver / PATTERN_FUNCTION},
    )
