"""Tells a URL when a run finishes, fails, moves, nears its budget or gets stuck."""

import os
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from http import HTTPStatus
from urllib.parse import urlsplit

from gpufleet.control.state import RunState
from gpufleet.errors import BadInput, GpufleetError
from gpufleet.home import WEBHOOK_VARIABLE
from gpufleet.parallel import in_background
from gpufleet.progress import dollars, log
from gpufleet.records.journal import Superseded
from gpufleet.retries import retry

NEAR_BUDGET = 0.8
_POLL_SECONDS = 1
_TIMEOUT_SECONDS = 10
_PAUSES = (1, 4)

Message = dict[str, str | float | None]


def check_webhook() -> None:
    url = os.environ.get(WEBHOOK_VARIABLE, "").strip()
    try:
        is_usable = (parts := urlsplit(url)).scheme in ("http", "https") and parts.hostname
    except ValueError:
        is_usable = False
    if url and not is_usable:
        raise BadInput(f"${WEBHOOK_VARIABLE} must be an http:// or https:// URL")


def news_of(run: RunState, now: float) -> list[Message]:
    """Returns every message that is due so far, under ids that any controller would give. Pure."""
    usd, budget = run.usd(now), run.job.limits.budget_usd
    told: list[tuple[str, str, str]] = []
    for last, this in zip(run.attempts, run.attempts[1:], strict=False):
        old, new = (f"{a.started.zone} ({a.started.market})" for a in (last, this))
        if old != new:
            told.append(("moved", f"-{this.started.number}", f"moved from {old} to {new}"))
    if budget and usd >= NEAR_BUDGET * budget:
        told.append(("near-budget", "", f"has spent {dollars(usd)} of {dollars(budget)}"))
    if run.verdict and run.verdict.status != "succeeded":  # at once: its fleet may bill on
        told.append(("failed", "", f"ended as {run.verdict.status}. {run.verdict.detail}".strip()))
    elif run.finished:
        told.append(("finished", "", f"succeeded, for {dollars(usd)}"))
    return [_message(run, now, *each) for each in told]


def _message(run: RunState, now: float, event: str, which: str, text: str) -> Message:
    run_id, name = run.submitted.run_id, run.job.name
    return {
        "id": f"{run_id}/{event}{which}",
        "event": event,
        "name": name,
        "run_id": run_id,
        "usd": round(run.usd(now), 6),
        "text": f"{name} {text}",
    }


def _stuck(run: RunState, entry: int, why: str) -> Message:
    text = f"is stuck because {why}, and may still be billing"
    return _message(run, time.time(), "stuck", f"-{entry}", text)


@contextmanager
def reporting(
    run: Callable[[], RunState], lasting_waits: Mapping[int, str] | None = None
) -> Iterator[None]:
    """Tells the webhook what happens within the block. A URL that fails never holds the run up.

    The block adds to `lasting_waits` why it cannot go on, under the journal entry that is due.
    """
    # A bad URL is refused at submission. Here it must not keep anyone from ending a run.
    if not (url := os.environ.get(WEBHOOK_VARIABLE, "").strip()) or run().finished:
        yield
        return
    # What is still true is worth repeating for a controller that takes over. Old moves are not.
    sent = {news["id"] for news in news_of(run(), time.time()) if news["event"] == "moved"}
    done = threading.Event()

    def report() -> None:
        is_the_last = False
        while not is_the_last:
            is_the_last = done.wait(_POLL_SECONDS)
            stuck = [_stuck(run(), *wait) for wait in dict(lasting_waits or {}).items()]
            for news in (*news_of(run(), time.time()), *stuck):
                if news["id"] not in sent:
                    sent.add(news["id"])
                    _post(url, news)

    reporter = in_background(report)
    try:
        yield
    except Superseded:
        raise
    except Exception:
        _post(url, _message(run(), time.time(), "stuck", "", "is stuck, and may still be billing"))
        raise
    finally:
        done.set()
        reporter.exception()


def _post(url: str, message: Message) -> None:
    import requests

    def once() -> None:
        try:
            # A redirect would be followed as a GET, without the message.
            reply = requests.post(
                url, json=message, timeout=_TIMEOUT_SECONDS, allow_redirects=False
            )
        except (OSError, ValueError) as error:  # its text may quote the URL
            raise GpufleetError(type(error).__name__) from None
        if reply.status_code >= HTTPStatus.MULTIPLE_CHOICES:
            raise GpufleetError(f"HTTP {reply.status_code}")

    try:
        retry(once, GpufleetError, _PAUSES)
    except GpufleetError as error:
        log.warning("the webhook was not told that %s (%s)", message["text"], error)
