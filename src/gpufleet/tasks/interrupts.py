"""Makes Ctrl-C and `kill` end a script so that it leaves nothing behind."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from gpufleet.parallel import in_background
from gpufleet.progress import log

_Result = TypeVar("_Result")


@contextmanager
def unwinding_when_killed() -> Iterator[None]:
    """Makes SIGTERM and SIGHUP raise SystemExit within the block.

    By default they skip every `with` block. A script's own handlers are left alone.
    """
    script = os.getpid()

    def leave(number: int, frame: object) -> None:
        if os.getpid() != script:  # a forked child must not end its parent's fleet
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        if number == signal.SIGHUP:  # a terminal that closes sends it twice
            signal.signal(number, lambda *_: None)
        raise SystemExit(128 + number)

    may_handle = threading.current_thread() is threading.main_thread()
    ends = (signal.SIGTERM, signal.SIGHUP) if may_handle else ()
    taken = [number for number in ends if signal.getsignal(number) is signal.SIG_DFL]
    for number in taken:
        signal.signal(number, leave)
    try:
        yield
    finally:
        for number in taken:
            if getattr(signal.getsignal(number), "__module__", None) == __name__:
                signal.signal(number, signal.SIG_DFL)


def cancellably(action: Callable[[], _Result], cancel: threading.Event) -> _Result:
    """Runs an action that Ctrl-C cancels by setting `cancel`.

    The Ctrl-C is passed on only once the action has ended, or Pulumi would outlive the script.
    """
    outcome = in_background(action)
    try:
        outcome.exception()
    except BaseException:
        cancel.set()
        log.warning("cancelling and cleaning up; Ctrl-C again leaves at once")
        outcome.exception()
        raise
    return outcome.result()
