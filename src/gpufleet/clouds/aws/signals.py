"""Asks every live source in one round, and turns the answers into a signal for each offer."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from gpufleet.clouds.aws import api, quota_codes, sources
from gpufleet.clouds.aws.refusals import not_enabled
from gpufleet.clouds.base import CloudError
from gpufleet.clouds.feeds import Feed, gather
from gpufleet.market.offer import Offer
from gpufleet.market.signals import Quota, Signal, Signals

REGIONS = "AWS enabled regions"
OFFERINGS = "AWS offerings"
PRICES = "AWS spot prices"
SCORES = "AWS placement scores"
USAGE = "AWS vCPUs in use"
ADVISOR = "AWS Spot Advisor"

_MINUTE, _HOUR, _DAY = 60, 3600, 86400

_Values = Mapping[tuple[str, str], Any]


def quota_source(code: str) -> str:
    return f"AWS quota {code}"


def observe(offers: Sequence[Offer], nodes: int, *, prices: bool) -> Signals:
    offers = [offer for offer in offers if offer.cloud == "aws"]
    if not offers:
        return Signals()
    try:
        if not api.has_credentials():
            raise CloudError("there are no AWS credentials")
        account = api.account_key()
    except CloudError as error:
        return Signals(notes=(f"AWS live prices, capacity and quota: missing ({error})",))

    feeds = [*_launch_feeds(account, offers)]
    if prices and (spot := [offer for offer in offers if offer.market == "spot"]):
        feeds += _spot_feeds(account, spot, nodes)
    regions = Feed(REGIONS, "", account, api.enabled_regions, 10 * _MINUTE, 7 * _DAY)
    answers = gather(feeds, places=regions)
    return Signals({o.place: signal_for(o, answers.values) for o in offers}, answers.notes)


def _launch_feeds(account: str, offers: Sequence[Offer]) -> Iterator[Feed]:
    for region, here in _by_region(offers).items():
        machines = _machines(here)
        fetch = partial(sources.offerings, region, machines)
        yield Feed(OFFERINGS, region, [account, machines], fetch, _HOUR, 7 * _DAY)
        # Neither is ever fresh: a launch changes the one, and a granted request the other.
        yield Feed(USAGE, region, account, partial(sources.vcpus_in_use, region))
        codes = {quota_codes.vcpu_quota(offer.machine, offer.market) for offer in here}
        for code in sorted(filter(None, codes)):
            limit = partial(sources.quota_limit, region, code)
            yield Feed(quota_source(code), region, account, limit, stale_seconds=_DAY)


def _spot_feeds(account: str, offers: Sequence[Offer], nodes: int) -> Iterator[Feed]:
    by_region = _by_region(offers)
    for region, here in by_region.items():
        machines = _machines(here)
        fetch = partial(sources.spot_prices, region, machines)
        yield Feed(PRICES, region, [account, machines], fetch, 5 * _MINUTE, 6 * _HOUR)
    # One question for all regions, because AWS caps the different ones asked in a day.
    if len(machines := _machines(offers)) >= sources.MIN_MACHINES_TO_SCORE:
        question = sorted(by_region), machines, nodes
        scores = partial(sources.placement_scores, *question)
        yield Feed(SCORES, "", [account, *question], scores, 15 * _MINUTE, _HOUR)
    url = sources.advisor_url()
    yield Feed(ADVISOR, "", url, partial(sources.interruptions, url), _DAY, 30 * _DAY)


def _by_region(offers: Sequence[Offer]) -> dict[str, list[Offer]]:
    groups: dict[str, list[Offer]] = {}
    for offer in offers:
        groups.setdefault(offer.region, []).append(offer)
    return groups


def _machines(offers: Sequence[Offer]) -> list[str]:
    return sorted({offer.machine for offer in offers})


def signal_for(offer: Offer, values: _Values) -> Signal:
    """Returns an offer's signal. A source that is absent from `values` leaves its part unknown."""
    region, zone, machine = offer.region, offer.zone, offer.machine
    if region not in values.get((REGIONS, ""), [region]):
        return Signal(unavailable=not_enabled(region))
    offered = values.get((OFFERINGS, region))
    if offered is not None and zone not in offered.get(machine, ()):
        return Signal(unavailable=f"{machine} is not offered in {zone}")
    quotas = _quotas(offer, values)
    if offer.market != "spot":
        return Signal(quotas=quotas)
    score = values.get((SCORES, ""), {}).get(zone)
    return Signal(
        usd_per_hour=values.get((PRICES, region), {}).get(machine, {}).get(zone),
        quotas=quotas,
        interruptions_per_month=values.get((ADVISOR, ""), {}).get(region, {}).get(machine),
        obtainability=score / 10 if score else None,
    )


def _quotas(offer: Offer, values: _Values) -> tuple[Quota, ...]:
    asked = quota_codes.vcpu_quota(offer.machine, offer.market)
    if not asked or not offer.cpus or (quota_source(asked), offer.region) not in values:
        return ()
    code, limit = values[quota_source(asked), offer.region]
    # Unknown use counts as none: the limit alone can still rule a place out, but never wrongly.
    in_use = values.get((USAGE, offer.region), {})
    used = sum(in_use.get(each, 0) for each in {asked, code})
    request = quota_codes.request_command(offer.region, code)
    return (Quota(code, "vCPUs", offer.cpus, limit, used, request),)
