"""Defines the simple policies that ours is measured against."""

from gpufleet.market.situation import Action, PricedPlace, Situation
from gpufleet.spec.terms import Market


def cheapest_first(seen: Situation) -> Action:
    """Picks the cheapest zone with room at each loss, and on demand when only that is in time."""
    if seen.here:
        return Action("stay", seen.here, "it has not been lost")
    if not seen.can_spare(seen.restart + seen.step):
        return on_demand_only(seen)
    spot = _cheapest(seen, "spot")
    return Action("launch", spot, "it is the cheapest") if spot else Action("wait", None, "no room")


def on_demand_only(seen: Situation) -> Action:
    if seen.here:
        return Action("stay", seen.here, "on demand is never lost")
    return Action("launch", _cheapest(seen, "on-demand"), "it is the cheapest on demand")


def _cheapest(seen: Situation, market: Market) -> PricedPlace | None:
    untried = (s for s in seen.sites if s.market == market and s.name not in seen.tried)
    return min(untried, key=lambda site: site.usd_per_hour, default=None)
