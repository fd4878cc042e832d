"""Adds to the history and consults it. It only advises, so its troubles stop nothing."""

import os
import time
from collections.abc import Collection, Mapping, Sequence
from typing import Literal

from gpufleet.clouds import rented
from gpufleet.errors import GpufleetError
from gpufleet.market.history import MEMORY_SECONDS, Evidence, weigh
from gpufleet.market.offer import Offer
from gpufleet.market.signals import Place
from gpufleet.progress import log
from gpufleet.records import history
from gpufleet.records.history import Observation, PlaceOutcome
from gpufleet.store import Store


def note_launch(
    records: Store,
    source: Literal["probe", "launch"],
    offer: Offer,
    nodes: int,
    outcome: PlaceOutcome,
) -> None:
    seen = Observation(
        id=os.urandom(8).hex(),
        at=time.time(),
        source=source,
        place=offer.place,
        outcome=outcome,
        nodes=nodes,
    )
    _note(records, [seen])


def note_lives(
    records: Store, offer: Offer, hours: Mapping[str, float], preempted: Collection[str] = ()
) -> None:
    """Records how long spot nodes that have ended ran, by their ids.

    Saying so twice counts once.
    """
    lives = [
        Observation(
            id=machine_id,
            at=time.time(),
            source="run",
            place=offer.place,
            outcome="preempted" if machine_id in preempted else "held",
            hours=max(lasted, 0),
        )
        for machine_id, lasted in hours.items()
    ]
    if offer.market == "spot":
        _note(records, lives)


def note_drill(records: Store, offer: Offer, machine_id: str) -> None:
    """Records that the user ends this node, so that its loss does not count against the place."""
    seen = Observation(
        id=machine_id, at=time.time(), source="drill", place=offer.place, outcome="held"
    )
    _note(records, [seen])


def _note(records: Store, observations: Sequence[Observation]) -> None:
    """Adds the observations of rented clouds to the history, and only warns if it cannot.

    The local cloud's troubles are made up, and a pool is asked afresh every time.
    """
    if real := [seen for seen in observations if seen.place[0] in rented()]:
        try:
            history.add(records, real)
        except (GpufleetError, OSError) as error:
            log.warning("the history could not be written: %s", error)


def evidence(records: Store, nodes: int) -> dict[Place, Evidence]:
    now = time.time()
    try:
        return weigh(history.since(records, now - MEMORY_SECONDS), nodes, now)
    except (GpufleetError, OSError) as error:
        log.warning("the history could not be read, so places are ranked without it: %s", error)
        return {}
