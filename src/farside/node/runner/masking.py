"""Keeps the values of a job's secrets out of what it prints."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping

from farside.model.credentials import surely_credentials, texts_to_mask

MASK = b"***"


class Masker:
    """Masks the values of some variables in streams, however their writes are split."""

    def __init__(self, names: Iterable[str], environment: Mapping[str, str]) -> None:
        """Variables of the environment that are surely credentials need not be among `names`."""
        names = {*names, *surely_credentials(environment)}
        texts = {text for name in names for text in texts_to_mask(name, environment.get(name, ""))}
        self._secrets = sorted(map(os.fsencode, filter(None, texts)), key=len, reverse=True)
        self._held: dict[int, bytes] = {}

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
        ready = self._start_of_doubt(data)
        self._held[stream] = data[ready:]
        return self.mask(data[:ready])

    def rest(self, stream: int) -> bytes:
        """Return what was waiting, once the stream has ended."""
        return self.mask(self._held.pop(stream, b""))

    def _start_of_doubt(self, data: bytes) -> int:
        start = len(data)
        for secret in self._secrets:
            at = data.find(secret[:1], max(0, len(data) - len(secret) + 1))
            while at != -1 and not secret.startswith(data[at:]):
                at = data.find(secret[:1], at + 1)
            start = start if at == -1 else min(start, at)
        # That may lie within a whole secret, which must not be cut in two.
        while (earlier := self._secret_across(data, start)) is not None:
            start = earlier
        return start

    def _secret_across(self, data: bytes, cut: int) -> int | None:
        for secret in self._secrets:
            at = data.find(secret, max(0, cut - len(secret) + 1), cut + len(secret) - 1)
            if 0 <= at < cut:
                return at
        return None
