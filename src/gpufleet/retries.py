"""Tries an action again after failures that may pass."""

import math
import time
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

_Result = TypeVar("_Result")
_Error = TypeVar("_Error", bound=Exception)


def retry(
    action: Callable[[], _Result],
    errors: type[_Error] | tuple[type[_Error], ...],
    pauses: Iterable[float],
    *,
    seconds: float = math.inf,
    when: Callable[[_Error], object] = lambda error: True,
    on_retry: Callable[[_Error, float], object] = lambda error, pause: None,
    sleep: Callable[[float], object] = time.sleep,
) -> _Result:
    """Calls `action` until it returns, with the next of `pauses` after each of `errors`.

    The error is raised if `when` declines it, if `seconds` have passed, or if no pause is left.
    Otherwise `on_retry` is told of it before the pause.
    """
    deadline, remaining = time.monotonic() + seconds, iter(pauses)
    while True:
        try:
            return action()
        except errors as error:
            if not when(error) or time.monotonic() >= deadline:
                raise
            if (pause := next(remaining, None)) is None:
                raise
            on_retry(error, pause)
        sleep(pause)


def doubling(first: float, longest: float) -> Iterator[float]:
    """Yields pauses without end, each twice the last, up to `longest`."""
    while True:
        yield first
        first = min(2 * first, longest)
