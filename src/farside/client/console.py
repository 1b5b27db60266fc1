"""Shows a job in the caller's terminal or notebook: its output, and farside's words about it."""

from __future__ import annotations

import codecs
import io
import os
import re
import sys
import time
from collections.abc import Iterable
from typing import TextIO

from farside.state.log_frames import ABOUT_OWN_FILES, LOST, NOTE, STDOUT, TRACEBACK

# Controls, line breaks, what reverses the direction of text, and bytes that are not UTF-8.
_UNPRINTABLE = r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"


def printable(text: object) -> str:
    """Users' text with its control characters spelt out, so that it cannot drive a terminal."""
    if (text := str(text)).isprintable():
        return text
    return re.sub(_UNPRINTABLE, lambda m: ascii(m[0])[1:-1], text)


def printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))


def say(sentence: str) -> None:
    if sys.stderr:  # None if it was closed, and `print` would then choose stdout.
        print(f"farside: {printable(sentence)}", file=sys.stderr, flush=True)


def terminals() -> dict[str, tuple[int, int]]:
    """The size of each of this process's streams that is a terminal."""
    streams = {"stdout": sys.stdout, "stderr": sys.stderr}
    real = {n: s for n, s in streams.items() if isinstance(s, io.TextIOWrapper) and s.isatty()}
    sizes = {name: os.get_terminal_size(stream.fileno()) for name, stream in real.items()}
    return {name: (size.columns or 80, size.lines or 24) for name, size in sizes.items()}


def _sentence(note: bytes) -> str:
    return note.decode(errors="replace").removeprefix("farside: ").rstrip("\n")


class Relay:
    """Writes a job's output to this process's own streams, as bytes wherever they take bytes."""

    quiet = False  # For all of this process's.

    def __init__(self, *, tracebacks: bool = True) -> None:
        self._skipped = {*(() if tracebacks else [TRACEBACK]), *([NOTE] if self.quiet else ())}
        self._decoders: dict[int, codecs.IncrementalDecoder] = {}
        self.loss = ""  # What was said of output that went missing on its way here.
        self._mid_line = False
        self._shown = ""  # The progress line now on the terminal.
        self._told, self._next_word = "", time.monotonic() + 0.3

    def write(self, pieces: Iterable[tuple[int, bytes]]) -> None:
        for stream, data in pieces:
            if stream == NOTE and data.endswith(LOST):
                self.loss = _sentence(data)
            if stream == NOTE and self.quiet and _sentence(data).startswith(ABOUT_OWN_FILES):
                say(_sentence(data))
            if stream in self._skipped:
                continue
            self.end_progress()
            if stream == NOTE:
                self.say(_sentence(data))
                continue
            target: TextIO = sys.stdout if stream == STDOUT else sys.stderr
            if not target:
                continue
            if isinstance(target, io.TextIOWrapper):
                target.flush()
                target.buffer.write(data)
            else:  # A notebook, or a redirection to text.
                decoder = codecs.getincrementaldecoder("utf-8")("replace")
                target.write(self._decoders.setdefault(stream, decoder).decode(data))
            target.flush()
            if stream != STDOUT or target.isatty():
                self._mid_line = not data.endswith(b"\n")

    def say(self, sentence: str) -> None:
        self.end_progress()
        if not self.quiet:
            if self._mid_line and sys.stderr:
                print(file=sys.stderr)
            self._mid_line = False
            say(sentence)

    def progress(self, sentence: str) -> None:
        """Tell of something slow: on a terminal in one line that changes, and else now and then."""
        if self.quiet or sentence == self._told or time.monotonic() < self._next_word:
            return
        size = terminals().get("stderr")
        if size and not self._mid_line:
            self._shown = f"farside: {printable(sentence)}"[: size[0] - 1]
            print(f"\r{self._shown}\x1b[K", end="", file=sys.stderr, flush=True)
        else:
            self.say(sentence)
        self._told, self._next_word = sentence, time.monotonic() + (0.1 if self._shown else 5)

    def end_progress(self) -> None:
        if self._shown:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)
            self._shown = self._told = ""
