"""Asks many slow sources at once, with a time limit and a cache, and names those that fail."""

import hashlib
import json
import os
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gpufleet.errors import GpufleetError
from gpufleet.files import TEMPORARY_PREFIX
from gpufleet.home import home
from gpufleet.parallel import in_background
from gpufleet.progress import duration

TIMEOUT_SECONDS = 15
CACHE_FORMAT = 1
"""Part of every key, so that an answer in another shape is only a miss."""


@dataclass(frozen=True)
class Feed:
    source: str
    """As the user reads it: "AWS spot prices"."""
    where: str
    """A region, or "" for a source that has none."""
    question: Any
    """JSON that tells this answer from any other of the source: the account, the machines..."""
    fetch: Callable[[], Any] = field(compare=False)
    """Returns JSON. Raises GpufleetError for an answer that cannot be trusted."""
    fresh_seconds: float = 0
    """How long the cache answers in place of the source."""
    stale_seconds: float = 0
    """How long it may stand in for a source that has failed."""


@dataclass(frozen=True)
class Answers:
    values: dict[tuple[str, str], Any]
    """By source and place. A feed that gave nothing is absent."""
    notes: tuple[str, ...]


def gather(
    feeds: Sequence[Feed], timeout_seconds: float = TIMEOUT_SECONDS, *, places: Feed | None = None
) -> Answers:
    """Asks the feeds at once, and returns their values with notes on those that failed.

    `places` is one more feed, which lists the places worth asking about. The others start without
    waiting for it, and those of a place that it leaves out are dropped.
    """
    deadline = time.monotonic() + timeout_seconds
    guide = _Inquiry(places) if places else None
    known = guide.cached if guide and guide.is_fresh else None
    inquiries = [_Inquiry(feed) for feed in feeds if _is_among(feed, known)]
    if guide:
        guide.settle(deadline, timeout_seconds)
        inquiries = [inquiry for inquiry in inquiries if _is_among(inquiry.feed, guide.value)]
    for inquiry in inquiries:
        inquiry.settle(deadline, timeout_seconds)

    values = {}
    troubles: dict[tuple[str, bool], list[tuple[str, str, float]]] = {}
    for inquiry in [guide, *inquiries] if guide else inquiries:
        feed = inquiry.feed
        if inquiry.has_value:
            values[feed.source, feed.where] = inquiry.value
        if inquiry.trouble:
            found = troubles.setdefault((feed.source, inquiry.has_value), [])
            found.append((feed.where, inquiry.trouble, inquiry.age))
    return Answers(values, tuple(_note(*key, found) for key, found in troubles.items()))


class _Inquiry:
    """One feed, from its request to its answer."""

    def __init__(self, feed: Feed) -> None:
        self.feed = feed
        self.cached, self.age = _cached(feed)
        self.is_fresh = self.age < feed.fresh_seconds
        self.value: Any = self.cached if self.is_fresh else None
        self.has_value = self.is_fresh
        self.trouble = ""
        self._future = None if self.is_fresh else in_background(feed.fetch)

    def settle(self, deadline: float, timeout_seconds: float) -> None:
        if self._future is None:
            return
        try:
            self.value = self._future.result(max(deadline - time.monotonic(), 0))
        except (GpufleetError, TimeoutError) as error:
            self.trouble = str(error) or f"no answer in {duration(timeout_seconds)}"
            if self.age < self.feed.stale_seconds:
                self.value, self.has_value = self.cached, True
        else:
            self.has_value = True
            _remember(self.feed, self.value)


def _is_among(feed: Feed, places: Collection[str] | None) -> bool:
    return places is None or not feed.where or feed.where in places


def _note(source: str, stale: bool, troubles: list[tuple[str, str, float]]) -> str:
    places = [where for where, _, _ in troubles if where]
    where = f" for {', '.join(places)}" if places else ""
    state = f"stale, {duration(max(age for *_, age in troubles))} old" if stale else "missing"
    return f"{source}{where}: {state} ({troubles[0][1]})"


def _cached(feed: Feed) -> tuple[Any, float]:
    try:
        path = _path(feed)
        age = time.time() - path.stat().st_mtime
        return json.loads(path.read_bytes()), age if age >= 0 else float("inf")
    except (OSError, ValueError):
        return None, float("inf")


def _remember(feed: Feed, value: Any) -> None:
    """Writes a feed's value to the cache.

    It is not synced to disk, which would cost more than asking again: a torn file is only a miss.
    """
    if max(feed.fresh_seconds, feed.stale_seconds):
        path = _path(feed)
        temporary = path.with_name(TEMPORARY_PREFIX + os.urandom(8).hex())
        with suppress(OSError):  # a cache that cannot be written only costs time
            path.parent.mkdir(parents=True, exist_ok=True)
            temporary.write_text(json.dumps(value))
            temporary.replace(path)


def _path(feed: Feed) -> Path:
    name = json.dumps([CACHE_FORMAT, feed.source, feed.where, feed.question], sort_keys=True)
    return home() / "signals" / f"{hashlib.sha256(name.encode()).hexdigest()[:32]}.json"
