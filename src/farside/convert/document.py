"""Another tool's document, which remembers what was read of it so that the rest can be listed."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from farside.model.errors import SpecError

T = TypeVar("T")


class Field:
    """A value in a document, or the whole of one, with its path and whether it has been read.

    A field that is absent or empty is false, and so is every field below it. So `a["b"]["c"]`
    needs no check that `b` is there.
    """

    def __init__(self, value: Any, path: str = "") -> None:
        self.value = value
        self.path = path  # Such as `spec.containers[0].image`. It is empty for the document.
        self._is_read = False
        self._children: dict[str | int, Field] = {}

    def __bool__(self) -> bool:
        return self.value not in (None, "", [], {})

    def __contains__(self, key: str) -> bool:
        return isinstance(self.value, dict) and key in self.value

    def __getitem__(self, key: str) -> Field:
        if key not in self._children:
            value = self._value_as(dict, "a mapping").get(key)
            self._children[key] = Field(value, self._path_to(key))
        return self._children[key]

    @property
    def is_scalar(self) -> bool:
        """Whether it is neither a mapping nor a list. An absent field is a scalar."""
        return not isinstance(self.value, (dict, list))

    def unwrap(self, key: str) -> Field:
        """The field under `key`, or this one if the document leaves that wrapper off."""
        if key in self:
            return self[key]
        return self

    def entries(self) -> dict[str, Field]:
        """The fields of a mapping, by their keys."""
        return {key: self[key] for key in self._value_as(dict, "a mapping")}

    def items(self) -> list[Field]:
        """The fields of a list."""
        return [
            self._children.setdefault(index, Field(value, f"{self.path}[{index}]"))
            for index, value in enumerate(self._value_as(list, "a list"))
        ]

    def mark_read(self) -> None:
        """Count this field, and all below it, as read."""
        self._is_read = True

    def text(self) -> str:
        """Read the value as it was typed. It is empty if the field is absent."""
        self.mark_read()
        return str(self._value_as(str, "plain text; put it in quotes"))

    def parsed(self, parse: Callable[[str], T]) -> T:
        """Read the value with `parse`, whose `ValueError` becomes an error that names the field."""
        text = self.text()
        try:
            return parse(text)
        except ValueError as problem:
            raise SpecError(f"{self.path}: {text[:80]!r} {problem}.") from None

    def equals(self, word: str) -> bool:
        """Whether the value is `word`, in any case. Only then does the field count as read."""
        is_equal = isinstance(self.value, str) and self.value.lower() == word.lower()
        if is_equal:
            self.mark_read()
        return is_equal

    def ignore_if(self, word: str) -> None:
        """Count the field as read if it is `word`, which asks for what farside does anyway."""
        self.equals(word)

    def error(self, complaint: str) -> SpecError:
        """An error to raise, whose sentence has this field as its subject."""
        return SpecError(f"{self.path} {complaint}.")

    def unread(self) -> Iterator[Field]:
        """The largest fields of which nothing was read, other than the whole document."""
        if not self or self._is_read:
            return
        if self.path and not self._is_partly_read():
            yield self
            return
        children = self.items() if isinstance(self.value, list) else self.entries().values()
        for child in children:
            yield from child.unread()

    def _is_partly_read(self) -> bool:
        return self._is_read or any(child._is_partly_read() for child in self._children.values())

    def _path_to(self, key: str) -> str:
        if not re.fullmatch(r"[\w./-]+", key):
            return f"{self.path}[{json.dumps(key)}]"
        return f"{self.path}.{key}" if self.path else key

    def _value_as(self, kind: type[T], description: str) -> T:
        """The value, which must be of this type. For an absent field, an empty one of the type."""
        if not self:
            return kind()
        if not isinstance(self.value, kind):
            raise self.error(f"must be {description}")
        return self.value
