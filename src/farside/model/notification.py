"""Pure rules for who is told of a job's ending, when, and in what words."""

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
WITHHELD = "://..."  # What is shown of a URL after its scheme.

_SCHEME = r"[A-Za-z][A-Za-z0-9+.-]{0,30}(?=://)"
_RECIPIENT_NAME = r"[A-Za-z_][\w-]{0,39}"  # Of a variable, or of an entry in config.toml.

# Together these keep a message within the 2,000 characters that Discord takes.
_MOST_LOG_LINES = 10
_LONGEST_LOG_LINE = 200
_LONGEST_LOG = 900
_LONGEST_VALUE = 400
_LONGEST_NAME = 80

_ESCAPE_SEQUENCE = r"\x1b\[[0-?]*[ -/]*[@-~]"
_UNPRINTABLE = r"[\x00-\x08\x0e-\x1f\x7f-\x9f\ud800-\udfff]"
_START_OF_MENTION = r"<(?=[!@])|@(?=everyone|here|channel|all|room)"
_ZERO_WIDTH_SPACE = "\u200b"
_ELLIPSIS = "..."


class Withheld(str):
    """A URL that reads, prints, pickles and is stored as its scheme alone: `slack://...`."""

    url: str  # The whole of it.

    def __reduce__(self) -> tuple[object, ...]:
        return str, (str(self),)

    def __deepcopy__(self, memo: object) -> Withheld:
        return self


def parse_recipients(value: object) -> tuple[str, ...]:
    """The recipients of the `notify` option: names as they are, and URLs as `Withheld`."""
    return tuple(_parse_recipient(item) for item in items(value))


def _parse_recipient(value: object) -> str:
    if isinstance(value, str):
        url = value.strip()
        if scheme := re.match(_SCHEME, url):
            shown = scheme[0] + WITHHELD
            if url == shown:  # It has been parsed before.
                return value
            withheld = Withheld(shown)
            withheld.url = url
            return withheld
        if re.fullmatch(_RECIPIENT_NAME, value):
            return value
    # What was given may be most of a secret, so it is not repeated.
    raise SpecError(
        "notify: give an Apprise URL, such as slack://TOKEN/CHANNEL, or the name of an environment "
        "variable or of an entry under [notify] in config.toml."
    )


def parse_condition(value: object) -> str:
    """One item of the `notify_on` option: a final state, or a reason."""
    word = str(value).strip().lower().replace("-", "_")
    known = [*ENDINGS, *(reason.value for reason in Reason)]
    if word not in known:
        shown = re.sub("://.*", WITHHELD, str(value), flags=re.DOTALL)
        raise SpecError(f"notify_on: {shown!r} is no ending or reason. {suggest(word, known)}")
    return word


def is_due(conditions: Sequence[str], ended: Status) -> bool:
    """Whether an ending meets one of the conditions of `notify_on`."""
    return ended.state in conditions or ended.reason in conditions


class Delivery(NamedTuple):
    """How the message to one URL stands. It holds no secret."""

    to: str
    state: str = "pending"  # Then `delivered` or `failed`; `unknown` to one who cannot ask.
    tries: int = 0
    problem: str | None = None  # Why the last try failed.

    def describe(self) -> str:
        """A phrase for the user, such as `delivered to slack://... after 2 tries`."""
        after_tries = "after 1 try" if self.tries == 1 else f"after {self.tries} tries"
        if self.state == "delivered":
            if self.tries > 1:
                return f"delivered to {self.to} {after_tries}"
            return f"delivered to {self.to}"
        if self.state == "unknown":
            return f"unknown for {self.to}, since the target does not answer"
        if not self.problem:
            return f"being sent to {self.to}"

        phrase = f"not delivered to {self.to}"
        if self.tries:
            phrase += f" {after_tries}"
        phrase += f" ({self.problem})"
        if self.state == "pending":
            phrase += ", trying again"
        return phrase


def compose(
    job: Record, owner: str, ended: Status, asked: Resources, log: bytes
) -> tuple[str, str]:
    """The title and the body of a job's notification, both plain text.

    `asked` is what the job requested, and `log` is the end of its output.
    """
    name = _safe_line(job.name, _LONGEST_NAME)
    title = f"farside: job {job.id} ({name}) {ended.headline}"

    only_repeats_state = ended.message.lower() == f"{ended.state}."
    rows = {
        "owner": owner,
        "project": os.path.basename(job.code.root),
        "job": f"{job.id} ({name})",
        "target": job.target,
        "state": str(ended.state),
        "reason": str(ended.reason or ""),
        "attempt": str(ended.attempt) if ended.attempt > 1 else "",
        "message": "" if only_repeats_state else ended.message,
        **used(ended, asked),
        "advice": advice(ended, asked, job.interaction) or "",
    }
    lines = [
        f"{heading}: {_safe_line(value, _LONGEST_VALUE)}"
        for heading, value in rows.items()
        if value
    ]
    if last_lines := _last_lines(log):
        lines += ["", "last lines:", *last_lines]
    return title, "\n".join(lines)


def _last_lines(log: bytes) -> list[str]:
    """The last lines of a log as a terminal would leave them: of a progress bar, its last state."""
    lines = []
    for raw_line in log.decode(errors="replace").split("\n"):
        visible = raw_line.rstrip("\r").rpartition("\r")[2]
        line = _safe_line(visible, _LONGEST_LOG_LINE).rstrip()
        if line:
            lines.append(line)

    lines = lines[-_MOST_LOG_LINES:]
    while sum(map(len, lines)) > _LONGEST_LOG:
        del lines[0]
    return lines


def _safe_line(text: str, longest: int) -> str:
    """Make of a text one short line, which drives no terminal and pings nobody in a chat."""
    text = re.sub(f"{_ESCAPE_SEQUENCE}|{_UNPRINTABLE}", "", text)
    text = re.sub(r"[\n\v\f\r]", " ", text)
    text = re.sub(_START_OF_MENTION, rf"\g<0>{_ZERO_WIDTH_SPACE}", text)
    if len(text) <= longest:
        return text
    return text[: longest - len(_ELLIPSIS)] + _ELLIPSIS
