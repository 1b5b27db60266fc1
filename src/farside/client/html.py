"""How a job looks in a notebook."""

from __future__ import annotations

from html import escape

from farside.client.handle import Handle
from farside.client.run_facts import call_text
from farside.model.receipt import advice, used
from farside.model.status import State, Status

_COLOURS = {State.SUCCEEDED: "#1a7f37", State.FAILED: "#cf222e", State.RUNNING: "#0969da"}
_OTHER_COLOUR = "#6e7781"
_WIDEST_CALL = 200  # Characters.


def summary_rows(handle: Handle, status: Status) -> dict[str, str]:
    """The rows that a card and `farside show` have in common."""
    rows = {"target": handle.record.target, "asked for": str(handle.resources)}
    if status.attempt > 1:
        rows["attempt"] = str(status.attempt)
    rows.update(used(status, handle.resources))
    if suggestion := advice(status, handle.resources, handle.record.interaction):
        rows["advice"] = suggestion
    return rows


def card(handle: Handle) -> str:
    """HTML with a job's call, its present status and its figures."""
    status = handle.status()
    rows = "".join(
        f'<div style="opacity:.65">{escape(name)}</div><div>{escape(value)}</div>'
        for name, value in summary_rows(handle, status).items()
    )
    call = call_text(handle.record, _WIDEST_CALL)
    colour = _COLOURS.get(status.state, _OTHER_COLOUR)
    badge_style = f"background:{colour};color:#fff;border-radius:1em"
    return (
        '<div style="display:inline-block;max-width:44em;border:1px solid #8886;'
        'border-radius:.5em;padding:.7em 1em;line-height:1.5">'
        f"<div><b>{escape(call)}</b> <code>{handle.id}</code> "
        f'<span style="{badge_style};padding:.1em .7em">{status.headline}</span></div>'
        f'<div style="margin:.4em 0">{escape(status.message)}</div>'
        f'<div style="display:grid;grid-template-columns:auto 1fr;column-gap:1.2em">{rows}</div>'
        "</div>"
    )
