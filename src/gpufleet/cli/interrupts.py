"""Treats Ctrl-C as a request to clean up."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from gpufleet.parallel import in_background
from gpufleet.progress import log


@contextmanager
def cancel_on_interrupt(*also: signal.Signals) -> Iterator[threading.Event]:
    """Yields an event that the first Ctrl-C sets.

    The second Ctrl-C leaves. A closed terminal does neither. The signals in `also` set the event
    however often they come.
    """
    cancel = threading.Event()

    def interrupted(number: int, frame: object) -> None:
        if cancel.is_set():
            raise KeyboardInterrupt
        cancel.set()
        # From another thread, because this one may have been interrupted while it was writing.
        in_background(
            lambda: log.warning("cancelling and cleaning up; Ctrl-C again leaves at once")
        )

    handlers = {
        signal.SIGINT: interrupted,
        signal.SIGTERM: interrupted,
        signal.SIGHUP: lambda *_: None,
        **dict.fromkeys(also, lambda *_: None if cancel.is_set() else cancel.set()),
    }
    before = {number: signal.signal(number, handler) for number, handler in handlers.items()}
    try:
        yield cancel
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


@contextmanager
def interruptible() -> Iterator[None]:
    """Gives Ctrl-C its usual meaning in the block, while a question waits for its answer."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)
