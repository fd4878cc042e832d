"""Gives a run as its journal stands now, for threads that ask often."""

import threading
from collections.abc import Callable

from gpufleet.control.state import RunState, advance, replay
from gpufleet.records.events import Event
from gpufleet.records.journal import Journal


class LiveRun:
    def __init__(
        self, journal: Journal, view: Callable[[Event], Event] = lambda each: each
    ) -> None:
        self._events, self._view, self._lock = journal.events, view, threading.Lock()
        self._run, self._seen = replay([view(journal.events[0])]), 1

    def __call__(self) -> RunState:
        with self._lock:
            news = [self._view(event) for event in self._events[self._seen :]]
            self._run, self._seen = advance(self._run, news), self._seen + len(news)
            return self._run
