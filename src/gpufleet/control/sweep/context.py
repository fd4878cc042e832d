"""Holds what the threads of a sweep's controller share."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field

from gpufleet.control.attempt.ranks import StopOrder
from gpufleet.control.backoff import Waits
from gpufleet.control.code_copy import CodeCopy
from gpufleet.control.delivery import Delivery
from gpufleet.control.log_lines import ShowLines
from gpufleet.control.state import RunState
from gpufleet.parallel import in_background
from gpufleet.records.events import Event
from gpufleet.records.runs import RunRecord
from gpufleet.spec.inventory import Inventory
from gpufleet.stack.access import FleetAccess
from gpufleet.store import StoreError


class Closed(Exception):
    """The controller is leaving, so its threads must change nothing more."""


@dataclass
class Context:
    record: RunRecord
    run: Callable[[], RunState]
    append: Callable[[Event], None]
    access: Callable[[Inventory], FleetAccess]
    code: Callable[[], CodeCopy]
    show: ShowLines
    delivery: Delivery
    waits: Waits
    has_lost_its_store: bool = False
    """Then `run` shows none, and the sweep is wound up from its nodes alone."""
    reinstall: Callable[[], bool] = lambda: False
    """Puts the agent on the nodes again, and tells whether it could."""
    stop_order: StopOrder | None = None
    _closed: threading.Event = field(default_factory=threading.Event)
    _failure: BaseException | None = None

    def in_background(self, action: Callable[[], None]) -> Future[None]:
        """Runs an action in a thread.

        The first thread that fails stops them all, as if the controller had died.
        """

        def guarded() -> None:
            try:
                action()
            except BaseException as error:
                self._fail(error)

        return in_background(guarded)

    def require_open(self) -> None:
        if self._closed.is_set():
            raise self._failure or Closed

    def pause(self, seconds: float) -> None:
        self._closed.wait(seconds)
        self.require_open()

    def write(self, event: Event) -> None:
        with self.record.journal.turn:
            self.require_open()
            try:
                self.append(event)
            except StoreError as error:  # it has been waited out already
                self._fail(error)
                raise

    def close(self) -> None:
        self._closed.set()

    def _fail(self, error: BaseException) -> None:
        if not self._closed.is_set():
            self._failure = error
            self.close()
