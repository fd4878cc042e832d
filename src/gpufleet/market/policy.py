"""Decides where a fleet should be. Selection, failover, runs and the simulator all ask it. Pure."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import overload

from gpufleet.market.costs import Estimate
from gpufleet.market.deadline import next_action
from gpufleet.market.offer import Offer
from gpufleet.market.ranking import MIN_SAVING
from gpufleet.market.situation import Action, Situation


@dataclass(frozen=True)
class Observations:
    ranked: Sequence[Estimate]
    """The places that are open, best first."""
    current: Offer | None = None
    min_saving: float = MIN_SAVING
    may_move_on_price: bool = True
    """False when a fleet is up and the prices are stale: an old saving may be no saving."""


@dataclass(frozen=True)
class Decision:
    estimate: Estimate
    reason: str


@overload
def decide(seen: Observations) -> Decision: ...
@overload
def decide(seen: Situation) -> Action: ...
def decide(seen: Observations | Situation) -> Decision | Action:
    """Decides where a fleet goes, by its cost.

    A job with work and a deadline is also told when to run.
    """
    return next_action(seen) if isinstance(seen, Situation) else _place(seen)


def _place(seen: Observations) -> Decision:
    """Chooses the best place, unless the present one is open and nearly as good."""
    best = seen.ranked[0]
    if seen.current is None:
        return Decision(best, "it is the cheapest that fits")
    here = next((e for e in seen.ranked if e.offer.place == seen.current.place), None)
    if here is None:
        return Decision(best, "the old placement no longer fits, or cannot be had")
    if best.usd_per_work >= here.usd_per_work:
        return Decision(here, "it is still the cheapest that fits")
    if not seen.may_move_on_price:
        return Decision(here, "the prices are too old to move a running fleet on")
    saving = 1 - best.usd_per_work / here.usd_per_work
    if saving <= seen.min_saving:
        threshold = f"{seen.min_saving:.0%}"
        return Decision(here, f"moving saves {saving:.1%}, and the threshold is {threshold}")
    return Decision(best, f"it saves {saving:.0%}")
