"""Submits a job in which its user takes part."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from farside.client.console import Relay
from farside.client.interactive.checks import check_placement, without_retries
from farside.client.packing import references_for
from farside.client.placement import Placement, place_and_submit
from farside.model.interaction import JUPYTER, NOTEBOOKS, Interaction
from farside.model.record import Record

if TYPE_CHECKING:
    from farside.client.handle import Handle
    from farside.client.task import Task

JUPYTER_MODULE = "farside.node.interactive.jupyter"


def _with_notebooks_as_outputs(record: Record) -> Record:
    outputs = (*record.spec.outputs, NOTEBOOKS)
    return replace(record, options={**record.options, "outputs": outputs})


def start(task: Task[..., int], interaction: Interaction) -> Handle:
    """Submit a command as an interactive job."""

    def submit(placement: Placement) -> Handle:
        check_placement(placement)
        if placement.spec.cache:
            Relay().say("not cached: it is interactive")
        submission, payload = task._pack(placement, [[((), {})]])
        payload = payload._replace(references=references_for(interaction, payload.references))
        ((record, files, links),) = submission.drafts(payload)
        record = replace(record, interaction=interaction)
        if interaction.kind == JUPYTER and record.code.copied:  # Else they are written in place.
            record = _with_notebooks_as_outputs(record)
        (handle,) = submission.start([(record, files, links)], watched=True)
        return handle

    return place_and_submit(without_retries(task._options), submit, many=False)
