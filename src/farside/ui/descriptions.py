"""A job in words and cells: its row in the list, and the top of its own page."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Any

from farside.client.handle import Handle
from farside.client.html import summary_rows
from farside.client.plan import further_options, what_runs
from farside.client.run_facts import RunFacts, differing_params, flat_params, git_text
from farside.model import endings
from farside.model.receipt import advice, gpu_warning
from farside.model.record import Record
from farside.model.spec import JobSpec
from farside.model.status import State, Status
from farside.model.units import format_duration
from farside.tuning.ledger import DRIVER_LABELS
from farside.ui.cells import cells_of, exact_cell
from farside.ui.results import Results
from farside.ui.status_cache import JobRow
from farside.ui.tables import usage_cells

JsonObject = dict[str, Any]

_MOST_IN_A_ROW = 12  # Parameters, and as many results.
_GPUS_IF_ALL = 8  # Assumed for each node of a job that asks for all that it has.
_STATES_WITH_A_REASON = (State.QUEUED, State.FAILED, State.CANCELLED)


def is_sweep(record: Record) -> bool:
    return DRIVER_LABELS.items() <= record.spec.labels.items()


def list_rows(rows: Sequence[JobRow], results: Sequence[Results]) -> list[JsonObject]:
    """The rows of one page. Each begins with the parameters that tell it from the others."""
    # A sweep has its trials' function, but a space in place of their parameters.
    records = [row.handle.record for row in rows if row.handle and not is_sweep(row.handle.record)]
    differing = dict(zip((record.id for record in records), differing_params(records)))
    params = cells_of([_params_of(row) for row in rows])
    values = cells_of([each.values for each in results])
    listed = []
    for position, row in enumerate(rows):
        telling = differing.get(row.id, set())
        own_params = sorted(params[position].items(), key=lambda pair: pair[0] not in telling)
        listed.append(
            {
                **_summary(row, results[position]),
                **_figures(row.status),
                "why": _why(row),
                "params": own_params[:_MOST_IN_A_ROW],
                "values": list(values[position].items())[:_MOST_IN_A_ROW],
            }
        )
    return listed


def job_page(row: JobRow, results: Results) -> JsonObject:
    """All that is known of a job but its plots, log and files. A damaged one has only a summary."""
    summary = _summary(row, results)
    handle = row.handle
    if not handle:
        return summary
    return {
        **summary,
        **(_receipt(handle, row.status) if row.status else {}),
        "warnings": _warnings(row.status, results),
        "params": [(name, exact_cell(value)) for name, value in _params_of(row).items()],
        "values": [(name, exact_cell(value)) for name, value in results.values.items()],
        "run": list(_run_details(handle.record, results.facts).items()),
        "details": list(_submit_details(handle.record).items()),
        "packages": sorted(results.facts.packages.items()),
        "ranks": _rank_count(handle.record.spec),
        "far": not handle.backend.capabilities.is_this_machine,
    }


def _params_of(row: JobRow) -> dict[str, Any]:
    return flat_params(row.handle.record.params) if row.handle else {}


def _summary(row: JobRow, results: Results) -> JsonObject:
    """What a job's row and its page have in common, with only those fields that are known."""
    summary: JsonObject = {"id": row.id, "problem": row.problem, "flag": results.flag}
    if row.handle:
        record = row.handle.record
        age = format_duration(max(1, round(time.time() - record.submitted)))
        summary |= {"name": record.name, "target": record.target, "age": age}
    if status := row.status:
        summary |= {
            "state": status.state,
            "reason": status.reason,
            "message": status.message,
            "in_doubt": not row.fresh_status or bool(gpu_warning(status)),
        }
    return summary


def _figures(status: Status | None) -> JsonObject:
    """The short form of a receipt."""
    cells = usage_cells(status.usage) if status else {}
    cells.pop("GPU memory", None)
    figures = [
        f"GPU {cell['text']}" if name == "GPU busy" else cell["text"]
        for name, cell in cells.items()
    ]
    return {"figures": figures}


def _story(status: Status) -> str | None:
    """A status's message, unless that would only repeat its state."""
    if status.message == endings.succeeded().message:
        return None
    if status.message == endings.cancelled().message:
        return "Stopped on request."
    return status.message


def _why(row: JobRow) -> str | None:
    """The sentences in a job's row: why it waits or has ended, or what is wrong."""
    status = row.status
    if not row.handle:
        return row.problem
    if not status:
        return row.problem or f"Asking {row.handle.record.target}…"
    if not row.fresh_status:
        return " ".join(filter(None, [status.message, row.problem]))
    if status.state in _STATES_WITH_A_REASON or row.handle.progress.pause.message:
        return _story(status)
    return gpu_warning(status)


def _receipt(handle: Handle, status: Status) -> JsonObject:
    facts = summary_rows(handle, status)
    facts.pop("advice", None)
    whole_advice = advice(status, handle.resources, handle.record.interaction) or ""
    return {
        "story": _story(status),
        "facts": list(facts.items()),
        "advice": whole_advice.removeprefix(gpu_warning(status) or "").strip(),
    }


def _warnings(status: Status | None, results: Results) -> list[str]:
    warnings = []
    if status and (warning := gpu_warning(status)):
        warnings.append(warning)
    if broken := results.broken:
        values = ", ".join(f"{name}={text}" for name, text in broken.items())
        warnings.append(f"Its last values are not all finite: {values}.")
    return warnings


def _run_details(record: Record, facts: RunFacts) -> dict[str, str]:
    """Which code ran, and where."""
    details = {"commit": git_text(record.git), "image": facts.image, **facts.place}
    return {name: text for name, text in details.items() if text}


def _submit_details(record: Record) -> dict[str, str]:
    details = {
        **what_runs(record),
        "directory": record.cwd,
        "submitted": time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(record.submitted)),
    }
    if record.group:
        details["group"] = record.group
    return {**details, **further_options(record)}


def _rank_count(spec: JobSpec) -> int:
    """How many ranks a job has. Where the number of GPUs is left open, this is a guess."""
    gpu_counts = [request.count or _GPUS_IF_ALL for request in spec.resources.gpus]
    gpus_per_node = max(gpu_counts, default=0)
    return spec.servers + spec.node_count * spec.workers(gpus_per_node)
