"""Keeps the values of a job's secrets out of what it prints."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping

from farside.model.credentials import surely_credentials, texts_to_mask

MASK = b"***"


class Masker:
    """Masks the values of some variables in streams, however their writes are split."""

    def __init__(self, names: Iterable[str], environment: Mapping[str, str]) -> None:
        """Mask the variables in `names`, and any others that are surely credentials."""
        texts: set[str] = set()
        for name in {*names, *surely_credentials(environment)}:
            texts.update(texts_to_mask(name, environment.get(name, "")))
        secrets = [os.fsencode(text) for text in texts if text]
        self._secrets = sorted(secrets, key=len, reverse=True)  # One may be part of a longer one.
        self._held: dict[int, bytes] = {}  # By stream, an end that may begin a secret.

    def __bool__(self) -> bool:
        return bool(self._secrets)

    def mask(self, data: bytes) -> bytes:
        for secret in self._secrets:
            data = data.replace(secret, MASK)
        return data

    def mask_text(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(os.fsdecode(secret), MASK.decode())
        return text

    def feed(self, stream: int, data: bytes) -> bytes:
        """Return what may be shown so far. An end that may begin a secret waits for the rest."""
        data = self._held.pop(stream, b"") + data
        ready = self._safe_length(data)
        self._held[stream] = data[ready:]
        return self.mask(data[:ready])

    def rest(self, stream: int) -> bytes:
        """Return what was waiting, once the stream has ended."""
        return self.mask(self._held.pop(stream, b""))

    def _safe_length(self, data: bytes) -> int:
        """How much of `data` can be masked without knowing what follows it."""
        cut = len(data)
        for secret in self._secrets:
            # Find the longest end of the data that the secret begins with.
            first_byte = secret[:1]
            at = data.find(first_byte, max(0, len(data) - len(secret) + 1))
            while at != -1 and not secret.startswith(data[at:]):
                at = data.find(first_byte, at + 1)
            if at != -1:
                cut = min(cut, at)
        # That may lie within a whole secret, which must not be cut in two.
        while (earlier := self._secret_across(data, cut)) is not None:
            cut = earlier
        return cut

    def _secret_across(self, data: bytes, cut: int) -> int | None:
        """Where a secret begins that has bytes on both sides of `cut`, if there is one."""
        for secret in self._secrets:
            at = data.find(secret, max(0, cut - len(secret) + 1), cut + len(secret) - 1)
            if 0 <= at < cut:
                return at
        return None
