"""Weighs what has been seen of each place, with old evidence fading. Pure."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol

from gpufleet.market.rates import HOURS_PER_MONTH
from gpufleet.market.signals import Place

# Capacity comes and goes within a day. How soon a place takes its nodes back changes slowly.
LAUNCH_HALF_LIFE_SECONDS = 86_400
LIFETIME_HALF_LIFE_SECONDS = 7 * 86_400
MEMORY_SECONDS = 4 * LIFETIME_HALF_LIFE_SECONDS
# The published interruption rate counts for as much as this many hours of our own nodes.
PRIOR_NODE_HOURS = 24


class Seen(Protocol):
    @property
    def at(self) -> float: ...
    @property
    def place(self) -> Place: ...
    @property
    def outcome(self) -> str: ...
    @property
    def nodes(self) -> int: ...
    @property
    def hours(self) -> float: ...


@dataclass(frozen=True)
class Evidence:
    """Sums in which each observation counts for less as it ages."""

    granted: float = 0
    refused: float = 0
    preempted: float = 0
    node_hours: float = 0

    @property
    def refusals_per_launch(self) -> float:
        """Returns how many refusals to expect for each launch that is granted.

        Every place is credited with one success, so that a single refusal does not count for ever.
        """
        return self.refused / (self.granted + 1)

    def interruptions_per_month(self, published: float) -> float:
        expected = published * PRIOR_NODE_HOURS / HOURS_PER_MONTH
        return (expected + self.preempted) / (PRIOR_NODE_HOURS + self.node_hours) * HOURS_PER_MONTH


def weigh(history: Iterable[Seen], nodes: int, now: float) -> dict[Place, Evidence]:
    """Returns each place's evidence for a fleet of `nodes`.

    A refusal of more nodes than that says nothing, and is left out.
    """
    sums: dict[Place, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    for seen in history:
        age = max(now - seen.at, 0)
        if seen.outcome in ("held", "preempted"):
            weight = 0.5 ** (age / LIFETIME_HALF_LIFE_SECONDS)
            sums[seen.place]["node_hours"] += weight * seen.hours
            sums[seen.place]["preempted"] += weight * (seen.outcome == "preempted")
        elif seen.outcome == "granted" or seen.nodes <= nodes:
            sums[seen.place][seen.outcome] += 0.5 ** (age / LAUNCH_HALF_LIFE_SECONDS)
    return {place: Evidence(**totals) for place, totals in sums.items()}
