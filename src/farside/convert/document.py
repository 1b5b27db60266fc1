"""A foreign document that remembers what was read of it, so that the rest can be listed."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from farside.model.errors import SpecError

T = TypeVar("T")


class Part:
    """A value and its place. One that is absent or empty is false, and has only such parts."""

    def __init__(self, value: Any, path: str = "") -> None:
        self.value, self.path = value, path
        self._read = False
        self._parts: dict[str | int, Part] = {}

    def __bool__(self) -> bool:
        return self.value not in (None, "", [], {})

    def __contains__(self, key: str) -> bool:
        return isinstance(self.value, dict) and key in self.value

    def __getitem__(self, key: str) -> Part:
        if key not in self._parts:
            step = f".{key}" if re.fullmatch(r"[\w./-]+", key) else f"[{json.dumps(key)}]"
            path = self.path + step if self.path else step.removeprefix(".")
            self._parts[key] = Part(self._as(dict, "a mapping").get(key), path)
        return self._parts[key]

    def inside(self, key: str) -> Part:
        """What a wrapper holds, or this itself if the wrapper was left off."""
        return self[key] if key in self else self  # noqa: SIM401

    def _as(self, kind: type[T], noun: str) -> T:
        if self and not isinstance(self.value, kind):
            raise self.wrong(f"must be {noun}")
        return self.value if self else kind()

    def wrong(self, complaint: str) -> SpecError:
        return SpecError(f"{self.path} {complaint}.")

    def entries(self) -> dict[str, Part]:
        return {key: self[key] for key in self._as(dict, "a mapping")}

    def items(self) -> list[Part]:
        return [
            self._parts.setdefault(number, Part(value, f"{self.path}[{number}]"))
            for number, value in enumerate(self._as(list, "a list"))
        ]

    @property
    def is_plain(self) -> bool:
        return not isinstance(self.value, (dict, list))

    def skip(self) -> None:
        """Take all of it for read."""
        self._read = True

    def text(self) -> str:
        """As it was typed, and empty if it is absent."""
        self.skip()
        return str(self._as(str, "plain text; put it in quotes"))

    def parsed(self, parse: Callable[[str], T]) -> T:
        text = self.text()
        try:
            return parse(text)
        except ValueError as problem:
            raise SpecError(f"{self.path}: {text[:80]!r} {problem}.") from None

    def says(self, *words: str) -> bool:
        """Whether it is one of these, in any case. Only then does it count as read."""
        if found := isinstance(self.value, str) and self.value.lower() in map(str.lower, words):
            self.skip()
        return found

    def _touched(self) -> bool:
        return self._read or any(part._touched() for part in self._parts.values())

    def unread(self) -> Iterator[Part]:
        """The largest parts of which nothing was read."""
        if self and not self._read:
            if self.path and not self._touched():
                yield self
            else:
                within = self.items() if isinstance(self.value, list) else self.entries().values()
                for part in within:
                    yield from part.unread()
