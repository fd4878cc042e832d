"""Keeps secrets out of a log that arrives in arbitrary pieces."""

from __future__ import annotations

import os
from bisect import bisect_right
from collections.abc import Iterable, Iterator

from gpufleet.agent.job.spellings import spellings

MASK = b"***"
_START_BYTES = 4


class Redactor:
    def __init__(self, secrets: Iterable[bytes], mask: bytes = MASK) -> None:
        self._forms = sorted({form for secret in secrets for form in spellings(secret)})
        self._longest = max(map(len, self._forms), default=0)
        self._starts = {form[: n + 1] for form in self._forms for n in range(_START_BYTES)}
        self._mask = mask
        self._held = b""
        self._masked = 0
        """How many of the held bytes the last mask already stands for."""

    def feed(self, piece: bytes) -> bytes:
        """Returns what is safe to write now. An ending that could start a secret is held back."""
        data = self._held + piece
        ending = range(max(len(data) - self._longest + 1, 0), len(data))
        return self._release(data, next((i for i in ending if self._may_start(data, i)), len(data)))

    def finish(self) -> bytes:
        return self._release(self._held, len(self._held))

    def _may_start(self, data: bytes, start: int) -> bool:
        if data[start : start + _START_BYTES] not in self._starts:
            return False
        rest = data[start:]
        after = bisect_right(self._forms, rest)
        return after < len(self._forms) and self._forms[after].startswith(rest)

    def _release(self, data: bytes, cut: int) -> bytes:
        """Returns the data before `cut`, with one mask for secrets that overlap."""
        shown, done = [], self._masked
        for start, end in sorted(self._matches(data, cut)):
            if start >= done:
                shown += [data[done:start], self._mask]
            done = max(done, end)
        self._held, self._masked = data[cut:], max(done - cut, 0)
        return b"".join([*shown, data[done:cut]])

    def _matches(self, data: bytes, before: int) -> Iterator[tuple[int, int]]:
        for form in self._forms:
            start = data.find(form)
            while 0 <= start < before:
                yield start, start + len(form)
                start = data.find(form, start + 1)


def without_secrets(text: str, secrets: Iterable[str], mask: bytes = MASK) -> str:
    """Returns a whole text with its secrets masked."""
    redactor = Redactor(map(os.fsencode, secrets), mask)
    data = text.encode(errors="surrogatepass")
    return (redactor.feed(data) + redactor.finish()).decode(errors="surrogatepass")
