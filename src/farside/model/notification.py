"""Who is told of a job's ending, when, and in what words. Pure."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from farside.model.errors import SpecError, suggest
from farside.model.receipt import advice, used
from farside.model.status import Reason, State, Status
from farside.model.text import items

if TYPE_CHECKING:
    from farside.model.record import Record
    from farside.model.resources import Resources

# A secret: the job's `owner`, and its `urls` as pairs of a label and a URL.
Recipients = dict[str, Any]

ENDINGS = tuple(state.value for state in State if state.final)
WITHHELD = "://..."
_SCHEME = r"[A-Za-z][A-Za-z0-9+.-]{0,30}(?=://)"
# Together they keep a message within the 2,000 characters that Discord takes.
_LINES, _WIDEST, _LOG, _VALUE = 10, 200, 900, 400


class Withheld(str):
    """A URL that reads, prints, pickles and is stored as its scheme alone: `slack://...`."""

    url: str

    def __reduce__(self) -> tuple[object, ...]:
        return str, (str(self),)

    def __deepcopy__(self, memo: object) -> Withheld:
        return self


def _recipient(value: object) -> str:
    if isinstance(value, str) and (scheme := re.match(_SCHEME, given := value.strip())):
        if given == scheme[0] + WITHHELD:
            return value
        withheld = Withheld(scheme[0] + WITHHELD)
        withheld.url = given
        return withheld
    if isinstance(value, str) and re.fullmatch(r"[A-Za-z_][\w-]{0,39}", value):
        return value
    # What was given may be most of a secret, so it is not repeated.
    raise SpecError(
        "notify: give an Apprise URL, such as slack://TOKEN/CHANNEL, or the name of an environment "
        "variable or of an entry under [notify] in config.toml."
    )


def parse_recipients(value: object) -> tuple[str, ...]:
    return tuple(map(_recipient, items(value)))


def parse_condition(value: object) -> str:
    word = str(value).strip().lower().replace("-", "_")
    if word not in (known := [*ENDINGS, *(reason.value for reason in Reason)]):
        shown = re.sub("://.*", WITHHELD, str(value), flags=re.S)
        raise SpecError(f"notify_on: {shown!r} is no ending or reason. {suggest(word, known)}")
    return word


def is_due(conditions: Sequence[str], ended: Status) -> bool:
    return ended.state in conditions or ended.reason in conditions


class Delivery(NamedTuple):
    """How the message to one URL stands. It holds no secret."""

    to: str
    state: str = "pending"  # Then `delivered` or `failed`; `unknown` to one who cannot ask.
    tries: int = 0
    problem: str | None = None  # Of the last try.

    def describe(self) -> str:
        tries = f"{self.tries} {'try' if self.tries == 1 else 'tries'}"
        if self.state == "delivered":
            return f"delivered to {self.to}" + f" after {tries}" * (self.tries > 1)
        if self.state == "unknown":
            return f"unknown for {self.to}, since the target does not answer"
        if not self.problem:
            return f"being sent to {self.to}"
        words = f"not delivered to {self.to}" + f" after {tries}" * bool(self.tries)
        return f"{words} ({self.problem})" + ", trying again" * (self.state == "pending")


def _inert(text: str, most: int) -> str:
    """One line, which drives no terminal and, thanks to a zero-width space, pings nobody."""
    text = re.sub(r"\x1b\[[0-?]*[ -/]*[@-~]|[\x00-\x08\x0e-\x1f\x7f-\x9f\ud800-\udfff]", "", text)
    text = re.sub(r"[\n\v\f\r]", " ", text)
    text = re.sub(r"<(?=[!@])|@(?=everyone|here|channel|all|room)", "\\g<0>\u200b", text)
    return text if len(text) <= most else f"{text[: most - 3]}..."


def _last_lines(log: bytes) -> list[str]:
    """As a terminal would leave them: of a progress bar, its last state."""
    rows = (
        row.rstrip("\r").rpartition("\r")[2] for row in log.decode(errors="replace").split("\n")
    )
    lines = [line for row in rows if (line := _inert(row, _WIDEST).rstrip())][-_LINES:]
    while sum(map(len, lines)) > _LOG:
        del lines[0]
    return lines


def compose(
    job: Record, owner: str, ended: Status, asked: Resources, log: bytes
) -> tuple[str, str]:
    """A title and a body, both plain text. `log` is the end of the job's output."""
    name = _inert(job.name, 80)
    rows = {
        "owner": owner,
        "project": os.path.basename(job.code.root),
        "job": f"{job.id} ({name})",
        "target": job.target,
        "state": str(ended.state),
        "reason": str(ended.reason or ""),
        "attempt": str(ended.attempt) * (ended.attempt > 1),
        "message": ended.message * (ended.message.lower() != f"{ended.state}."),
        **used(ended, asked),
        "advice": advice(ended, asked) or "",
    }
    lines = [f"{heading}: {_inert(value, _VALUE)}" for heading, value in rows.items() if value]
    if last := _last_lines(log):
        lines += ["", "last lines:", *last]
    return f"farside: job {job.id} ({name}) {ended.headline}", "\n".join(lines)
