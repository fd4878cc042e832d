"""Decides where and when a job with a deadline runs. Pure.

It puts a price on an hour of progress: that of the cheapest spot places which, between them, are
likely to have room often enough to finish in time. The price rises as the slack runs out. A place
is worth having while an hour of progress there, restarts and moving included, costs no more.
"""

import math
from typing import NamedTuple

from gpufleet.market.lifetimes import Outlook, outlooks
from gpufleet.market.situation import Action, PricedPlace, Situation
from gpufleet.progress import dollars, duration

# Slack is spent this much faster than evenly, once this many restarts' worth is put by.
SLACK_SPENDING = 2.7
RESTARTS_PUT_BY = 12
PRICE_TOLERANCE = 1.05
# A job tends to come back to a region, so that one launch bears only a share of the move.
SHARE_OF_MOVE = 0.33
# Leaving a place that works risks more than the one restart.
RESTARTS_PER_MOVE = 2.1
# A place is watched if it would repay a move within this long.
WATCH_HORIZON_HOURS = 2.6
PROBE_INTERVAL_HOURS = 0.45
# A dear place is given up if it costs this much more than progress is worth.
RELEASE_ABOVE = 1.6
SHARE_OF_SLACK_FOR_A_RELEASE = 0.43
SLACK_PER_EXPECTED_RESTART = 0.85


class Prospect(NamedTuple):
    """What a launch in one spot place would probably give."""

    usd_per_work: float
    useful_hours: float
    coverage: float
    """The share of the time that the job could work there."""
    site: PricedPlace


class _View(NamedTuple):
    spot: list[Prospect]
    """Best first."""
    on_demand: PricedPlace | None
    worth: float
    """The most that an hour of progress should cost."""
    spot_is_enough: bool
    typical_life_hours: float


def next_action(seen: Situation) -> Action:
    if seen.here and seen.starting:
        return Action("stay", seen.here, "it is starting")
    view = _survey(seen)
    return _while_running(seen, seen.here, view) if seen.here else _while_idle(seen, view)


def _while_idle(seen: Situation, view: _View) -> Action:
    # With no on-demand place to fall back on, spot is the only hope, however little slack is left.
    if seen.can_spare(seen.restart) or not view.on_demand:
        for each in view.spot:
            if each.usd_per_work <= view.worth and each.site.name not in seen.tried:
                return Action("launch", each.site, f"{_promise(each)}; {_worth(seen, view)}")
    restarts = seen.work_left / view.typical_life_hours
    needed = SLACK_PER_EXPECTED_RESTART * restarts * seen.restart
    if view.on_demand and not seen.can_spare(seen.step):
        return Action("launch", view.on_demand, "only on demand still meets the deadline")
    if view.on_demand and not view.spot_is_enough and not seen.can_spare(needed):
        reason = f"{_slack(seen)} is too little for the restarts that spot would bring"
        return Action("launch", view.on_demand, reason)
    if view.on_demand and all(each.usd_per_work >= view.worth for each in view.spot):
        return Action("launch", view.on_demand, "no spot place would be cheaper")
    return Action("wait", None, f"no place has room at the price; {_worth(seen, view)}")


def _while_running(seen: Situation, here: PricedPlace, view: _View) -> Action:
    # Once even on demand would be late, the best hope is not to restart at all.
    at_risk = not seen.can_spare(0) and seen.can_spare(-seen.reserve)
    if here.market == "spot" and at_risk and view.on_demand:
        return Action("launch", view.on_demand, "a preemption now would miss the deadline")
    if seen.can_spare(seen.restart) and (action := _move_or_probe(seen, here, view)):
        return action
    price, pause = here.usd_per_hour, min(seen.work_left, seen.slack * SHARE_OF_SLACK_FOR_A_RELEASE)
    too_dear = price > view.worth * RELEASE_ABOVE
    if (
        too_dear
        and seen.can_spare(seen.step)
        and (price - view.worth) * pause > price * seen.restart
    ):
        return Action("release", here, f"it costs {dollars(price)} an hour; {_worth(seen, view)}")
    return Action("stay", here, f"no move would pay; {_worth(seen, view)}")


def _move_or_probe(seen: Situation, here: PricedPlace, view: _View) -> Action | None:
    restart_usd = RESTARTS_PER_MOVE * seen.restart * max(view.worth, here.usd_per_hour)
    probe = None
    for each in view.spot:
        site, saving = each.site, here.usd_per_hour - each.site.usd_per_hour
        if site.name in seen.tried or saving <= 0:
            continue
        cost = restart_usd + SHARE_OF_MOVE * site.move_usd
        if saving * each.useful_hours > cost:
            reason = f"it saves {dollars(saving)} an hour for about {_long(each.useful_hours)}"
            return Action("launch", site, f"{reason}, and moving costs about {dollars(cost)}")
        could_pay = saving * min(seen.work_left, WATCH_HORIZON_HOURS) > cost
        if could_pay and not probe and _is_due_a_probe(seen, site):
            probe = Action("probe", site, f"it would save {dollars(saving)} an hour, if it lasts")
    return probe


def _is_due_a_probe(seen: Situation, site: PricedPlace) -> bool:
    """Tells whether a place is due a probe.

    A refusal is free, so only a place that had room waits between probes.
    """
    record = seen.records.get(site.name)
    return not (record and record.had_room) or seen.now - record.at >= PROBE_INTERVAL_HOURS


def _survey(seen: Situation) -> _View:
    known, unknown = outlooks(seen.records, seen.now)
    spot = sorted(
        _prospect(seen, site, known.get(site.name, unknown))
        for site in seen.sites
        if site.market == "spot"
    )

    def usd_per_work(site: PricedPlace) -> float:
        return (
            site.usd_per_hour + (site.usd_per_hour * seen.restart + site.move_usd) / seen.work_left
        )

    sure = (s for s in seen.sites if s.market == "on-demand" and s.name not in seen.tried)
    on_demand = min(sure, key=usd_per_work, default=None)
    ceiling = usd_per_work(on_demand) if on_demand else math.inf
    if seen.here and seen.here.market == "on-demand":  # any that are cheaper have refused
        ceiling = max(ceiling, seen.here.usd_per_hour)
    worth = _price_of_enough_spot(seen, spot)
    return _View(spot, on_demand, min(worth, ceiling), worth < ceiling, unknown.life_hours)


def _prospect(seen: Situation, site: PricedPlace, outlook: Outlook) -> Prospect:
    life = outlook.life_hours
    outlives_its_start = max(math.exp(-seen.restart / life), 1e-9)
    useful, wasted = min(life * outlives_its_start, seen.work_left), life * (1 - outlives_its_start)
    usd = site.usd_per_hour * (useful + wasted) + SHARE_OF_MOVE * site.move_usd
    return Prospect(usd / useful, useful, outlives_its_start * outlook.share_with_room, site)


def _price_of_enough_spot(seen: Situation, spot: list[Prospect]) -> float:
    spare = seen.slack - RESTARTS_PUT_BY * seen.restart
    may_idle, idle = SLACK_SPENDING * spare / max(seen.time_left, seen.step), 1.0
    for each in spot:
        idle *= 1 - each.coverage
        if idle <= may_idle:
            return each.usd_per_work * PRICE_TOLERANCE
    return math.inf


def _promise(prospect: Prospect) -> str:
    cost, lasting = dollars(prospect.usd_per_work), _long(prospect.useful_hours)
    return f"an hour's work there should cost {cost}, over about {lasting}"


def _worth(seen: Situation, view: _View) -> str:
    most = "any price" if view.worth == math.inf else dollars(view.worth)
    return f"with {_slack(seen)}, an hour's work is worth {most}"


def _slack(seen: Situation) -> str:
    return f"{_long(seen.slack)} of slack"


def _long(hours: float) -> str:
    return duration(hours * 3600)
