"""Tries a place once: launches machines, times them, and says why if they did not come."""

import socket
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Literal

from gpufleet.clouds.base import CloudError, LaunchError, StopLaunch, TryAgain, TryElsewhere
from gpufleet.clouds.probing import CloudProber, ProbeGroup
from gpufleet.market.offer import Offer
from gpufleet.progress import duration

Failure = Literal["capacity", "quota", "credentials", "timeout", "other"]

LEAST_BILLED_SECONDS = 60
_POLL_SECONDS = 1.0
_SSH_SECONDS = 2
_GRACE_SECONDS = 120


@dataclass
class Trial:
    offer: Offer
    nodes: int
    accepted: bool = False
    """The cloud took the request, so machines may exist whatever is heard of them later."""
    running_seconds: float | None = None
    """From the request until the cloud calls every machine running."""
    ssh_seconds: float | None = None
    """From the request until every machine's SSH server has greeted us."""
    failure: Failure | None = None
    error: str | None = None
    meaning: LaunchError | None = None
    cancelled: bool = False
    billed_seconds: float = 0
    warnings: list[str] = field(default_factory=list)

    def fail(self, error: CloudError, meaning: LaunchError | None) -> None:
        self.error, self.meaning, self.failure = str(error), meaning, "other"
        if isinstance(meaning, TryElsewhere) and meaning.cause != "not-sold":
            self.failure = meaning.cause
        elif isinstance(meaning, StopLaunch) or "credentials" in self.error.lower():
            self.failure = "credentials"


def lifetime_seconds(timeout_seconds: float) -> int:
    """Returns the time after which a machine ends itself. Its trial is over well before."""
    return int(timeout_seconds) + _GRACE_SECONDS


def most_billed_seconds(timeout_seconds: float) -> float:
    """Returns the longest that a machine bills with nobody left to end it.

    On AWS a lifetime counts from the boot.
    """
    return lifetime_seconds(timeout_seconds) + 2 * _GRACE_SECONDS


def by_stated_capacity(offer: Offer, nodes: int) -> Trial:
    """Returns a trial decided by the capacity that the offer states, with nothing launched.

    The local cloud and a pool say in their offers how many nodes they have.
    """
    if offer.capacity is None or offer.capacity >= nodes:
        return Trial(offer, nodes, running_seconds=0, billed_seconds=LEAST_BILLED_SECONDS)
    error = f"{offer.zone} has room for {offer.capacity:g}"
    return Trial(offer, nodes, failure="capacity", error=error)


def launch_and_watch(
    trial: Trial,
    prober: CloudProber,
    probe_group: ProbeGroup,
    timeout_seconds: float,
    cancel: threading.Event,
) -> None:
    started = time.monotonic()
    try:
        probe_group.launch()
        trial.accepted = True
        while not _has_arrived(trial, prober, probe_group, started):
            if time.monotonic() - started >= timeout_seconds:
                what = "not running" if trial.running_seconds is None else "no answer from SSH"
                trial.failure, trial.error = "timeout", f"{what} after {duration(timeout_seconds)}"
                return
            if cancel.wait(_POLL_SECONDS):
                trial.cancelled = True
                return
    except CloudError as error:
        trial.fail(error, prober.meaning(error, trial.offer))


def _has_arrived(
    trial: Trial, prober: CloudProber, probe_group: ProbeGroup, started: float
) -> bool:
    try:
        statuses = probe_group.statuses()
    except CloudError as error:
        if isinstance(prober.meaning(error, trial.offer), TryAgain):
            return False
        raise
    if any(node_status.state != "running" for node_status in statuses):
        return False
    if trial.running_seconds is None:
        trial.running_seconds = time.monotonic() - started
    if prober.ssh_cidrs:
        if not all(each.address and _greets(each.address) for each in statuses):
            return False
        trial.ssh_seconds = time.monotonic() - started
    return True


def _greets(address: str) -> bool:
    with suppress(OSError), socket.create_connection((address, 22), _SSH_SECONDS) as connection:
        return connection.recv(4, socket.MSG_WAITALL) == b"SSH-"
    return False
