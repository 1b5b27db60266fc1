"""Shows a job in the caller's terminal or notebook: its output, and farside's words about it."""

from __future__ import annotations

import codecs
import io
import itertools
import os
import re
import sys
import time
from collections.abc import Iterable
from typing import TYPE_CHECKING, TextIO

from farside.model import debug_log
from farside.state.log_frames import GAP, NOTES, STDOUT, TRACEBACK, URGENT_NOTE

if TYPE_CHECKING:
    from farside.model.status import Status

# Controls, line breaks, what reverses the direction of text, and bytes that are not UTF-8.
_UNPRINTABLE = r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"
_ERASE_TO_END_OF_LINE = "\x1b[K"
_USUAL_COLUMNS = 80  # These two are for a terminal that gives its size as zero.
_USUAL_LINES = 24

# Seconds before progress is shown at all, and then between reports on a terminal and elsewhere.
_PROGRESS_DELAY = 0.3
_PROGRESS_PAUSE_IN_PLACE = 0.1
_PROGRESS_PAUSE_IN_LINES = 5


def printable(text: object) -> str:
    """Users' text with its control characters spelt out, so that it cannot drive a terminal."""
    text = str(text)
    if text.isprintable():
        return text
    return re.sub(_UNPRINTABLE, _escaped, text)


def _escaped(match: re.Match[str]) -> str:
    return ascii(match[0])[1:-1]  # Without its quotes.


def printable_lines(text: str) -> str:
    """Like `printable`, but line breaks stay."""
    return "\n".join(printable(line) for line in text.split("\n"))


def say(sentence: str) -> None:
    """Print a line of farside's own on stderr, even with --quiet."""
    if sys.stderr:  # None if it was closed, and `print` would then choose stdout.
        print(f"farside: {printable(sentence)}", file=sys.stderr, flush=True)


def terminals() -> dict[str, tuple[int, int]]:
    """The columns and lines of each of this process's streams that is a terminal."""
    sizes = {}
    for name, stream in (("stdout", sys.stdout), ("stderr", sys.stderr)):
        if isinstance(stream, io.TextIOWrapper) and stream.isatty():
            size = os.get_terminal_size(stream.fileno())
            sizes[name] = (size.columns or _USUAL_COLUMNS, size.lines or _USUAL_LINES)
    return sizes


class Relay:
    """Writes a job's output to this process's own streams, as bytes wherever they take bytes.

    It keeps farside's own lines and progress reports from running into that output.
    """

    quiet = False  # Whether farside's own lines are left out. It holds for the whole process.

    def __init__(self, *, tracebacks: bool = True) -> None:
        self._shows_tracebacks = tracebacks
        self._decoders: dict[int, codecs.IncrementalDecoder] = {}  # By stream.
        self.loss = ""  # The note on any output that went missing on its way here.
        self._is_mid_line = False  # Whether the job's output has left a line unfinished.
        self._has_progress_line = False  # Whether the terminal shows one now.
        self._last_progress = ""
        self._next_progress_at = time.monotonic() + _PROGRESS_DELAY

    def write(self, pieces: Iterable[tuple[int, bytes]]) -> None:
        """Show pieces of a job's log, each a stream and its data."""
        for stream, consecutive in itertools.groupby(pieces, key=lambda piece: piece[0]):
            if stream in NOTES:
                for _, note in consecutive:
                    self._write_note(stream, note)
            elif stream != TRACEBACK or self._shows_tracebacks:
                self._write_output(stream, (data for _, data in consecutive))

    def tend(self, status: Status) -> None:
        """Act on the job's latest status. An interactive job's relay connects to it here."""

    def close(self) -> None:
        """End any connection to the job, and make no other. The job is left as it is."""

    def _write_note(self, kind: int, note: bytes) -> None:
        sentence = note.decode(errors="replace").removeprefix("farside: ").rstrip("\n")
        if kind == GAP:
            self.loss = sentence
        if not self.quiet:
            self.say(sentence)
        elif kind == URGENT_NOTE:
            say(sentence)
        # A status is read before the log, so the next report may be older than this note.
        self._next_progress_at = max(self._next_progress_at, time.monotonic() + _PROGRESS_DELAY)

    def _write_output(self, stream: int, pieces: Iterable[bytes]) -> None:
        file: TextIO = sys.stdout if stream == STDOUT else sys.stderr
        if not file:  # It was closed.
            return
        shows_beside_our_lines = stream != STDOUT or file.isatty()
        for data in pieces:
            self.end_progress()
            if isinstance(file, io.TextIOWrapper):
                file.flush()
                file.buffer.write(data)
                file.flush()
            else:  # A notebook, a progress bar, or a redirection to text.
                if stream not in self._decoders:
                    self._decoders[stream] = codecs.getincrementaldecoder("utf-8")("replace")
                file.write(self._decoders[stream].decode(data))
            if shows_beside_our_lines:
                self._is_mid_line = not data.endswith(b"\n")
        file.flush()  # Text is flushed only here, since a progress bar ends the line at a flush.

    def say(self, sentence: str) -> None:
        """Show a sentence of farside's on a line of its own, unless `quiet`."""
        self.end_progress()
        if self.quiet:
            return
        if self._is_mid_line and sys.stderr:
            print(file=sys.stderr)
        self._is_mid_line = False
        say(sentence)

    def progress(self, sentence: str) -> None:
        """Tell of something slow: on a terminal in one line that changes, and else now and then."""
        is_due = sentence != self._last_progress and time.monotonic() >= self._next_progress_at
        if self.quiet or not is_due:
            return
        size = terminals().get("stderr")
        if size and not self._is_mid_line and not debug_log.is_on():
            columns, _ = size
            line = f"farside: {printable(sentence)}"[: columns - 1]
            self._has_progress_line = bool(line)
            print(f"\r{line}{_ERASE_TO_END_OF_LINE}", end="", file=sys.stderr, flush=True)
        else:
            self.say(sentence)
        self._last_progress = sentence
        pause = _PROGRESS_PAUSE_IN_PLACE if self._has_progress_line else _PROGRESS_PAUSE_IN_LINES
        self._next_progress_at = time.monotonic() + pause

    def end_progress(self) -> None:
        """Take any progress line off the terminal."""
        if self._has_progress_line:
            print(f"\r{_ERASE_TO_END_OF_LINE}", end="", file=sys.stderr, flush=True)
            self._has_progress_line = False
            self._last_progress = ""
