"""The end of a job's log, as text that readers follow by offset."""

from __future__ import annotations

import codecs
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from farside.client.handle import Handle, Tail
from farside.model.status import Status

KEPT_CHARACTERS = 2**18
_READ_TIME_LIMIT = 0.5  # Seconds that one request may spend on catching up.


def _new_decoder() -> codecs.IncrementalDecoder:
    return codecs.getincrementaldecoder("utf-8")(errors="replace")


class LogBuffer:
    """The last characters of one job's log, shared by all who read it.

    A log's frames can be read only from the start, so that is done once, for all readers.
    """

    def __init__(self, handle: Handle, rank: int | None) -> None:
        self._tail = Tail(handle, rank)
        self._lock = threading.Lock()
        # One for each stream, since a character may be split between two of its frames.
        self._decoders: defaultdict[int, codecs.IncrementalDecoder] = defaultdict(_new_decoder)
        self._unread: Iterator[tuple[int, bytes]] | None = None  # What a request had no time for.
        self._reaches_ending = False  # Whether that goes to the end of a job that has ended.
        self._text = ""
        self._end = 0  # The offset of the text's end in the whole log, in characters.

    def since(self, offset: int, status: Status) -> dict[str, Any]:
        """The page's answer with the `text` from `offset` to `end`.

        It is `cut` if its start is no longer kept, `behind` if more could be read at once, and
        `over` if no more will come.
        """
        with self._lock:
            self._catch_up(status)
            start = self._end - len(self._text)
            behind = self._unread is not None
            return {
                "text": self._text[max(0, offset - start) :],
                "cut": offset < start,
                "end": max(offset, self._end),
                "behind": behind,
                "over": self._reaches_ending and not behind,
            }

    def _catch_up(self, status: Status) -> None:
        """Add what is new in the log to the text, for as long as one request may take."""
        pieces = self._unread
        self._unread = None
        if pieces is None:
            pieces = self._tail.read(status)
            self._reaches_ending = status.state.final
        new_texts = []
        deadline = time.monotonic() + _READ_TIME_LIMIT
        try:
            for stream, data in pieces:
                new_texts.append(self._decoders[stream].decode(data))
                if time.monotonic() > deadline:
                    self._unread = pieces
                    break
        finally:  # What came before a connection broke is not read again.
            self._end += sum(map(len, new_texts))
            self._text = "".join([self._text, *new_texts])[-KEPT_CHARACTERS:]
