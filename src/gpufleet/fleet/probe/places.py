"""Chooses which machines a probe asks for, and where. Pure."""

from collections import defaultdict
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from gpufleet.clouds import provider_of
from gpufleet.errors import BadInput, did_you_mean
from gpufleet.market.catalog import Catalog
from gpufleet.market.need import Need
from gpufleet.market.offer import Offer
from gpufleet.market.ranking import rank
from gpufleet.spec.terms import Cloud, Gpu, Market

MAX_PLACES = 50
# For a T4, these sizes give cloud-gpu-reliability's machines, as the usual places are its places.
LEAST_CPUS, LEAST_MEMORY_GIB = 4, 15


class Candidate(NamedTuple):
    offer: Offer
    spot_usd_per_hour: float | None
    """Of the same machine, whichever market is probed."""


class Place(NamedTuple):
    """Gets one trial a round. A region has a candidate in each zone, and one is drawn."""

    cloud: Cloud
    name: str
    candidates: tuple[Candidate, ...]


def like_for_like(catalog: Catalog, gpu: Gpu, market: Market) -> list[Candidate]:
    """Returns each zone's cheapest machine of a usual size with that GPU, cheapest first."""
    need = Need(tuple(catalog.clouds), (gpu,), market, cpus=LEAST_CPUS, memory_gib=LEAST_MEMORY_GIB)
    prices = {offer.place: offer.usd_per_hour for offer in catalog.offers(need.wants)}
    by_zone: dict[tuple[str, str], Candidate] = {}
    for offer in rank(catalog, need):
        if market == "spot" or provider_of(offer.cloud).sells_on_demand(offer.machine):
            as_spot = prices.get(offer._replace(market="spot").place)
            by_zone.setdefault((offer.cloud, offer.zone), Candidate(offer, as_spot))
    return list(by_zone.values())


def choose_places(
    candidates: Sequence[Candidate], patterns: Sequence[str], required: Sequence[Cloud]
) -> list[Place]:
    """Returns the places that match, and the usual one of each `required` cloud that has none."""
    regions, zones = _places(candidates, "region"), _places(candidates, "zone")
    chosen: list[Place] = []
    for pattern in patterns:
        if not (found := _matching(regions, pattern) or _matching(zones, pattern)):
            names = [place.name for place in (*regions, *zones)]
            hint = did_you_mean(pattern, names) or f"; it is in {', '.join(sorted(names)[:30])}"
            raise BadInput(f'no region or zone that sells this node matches "{pattern}"{hint}')
        chosen += found
    for cloud in required:
        if not any(place.cloud == cloud for place in chosen):
            there = [place for place in (*regions, *zones) if place.cloud == cloud]
            if not there:
                raise BadInput(f"{cloud} lists no such node; name the other cloud with --cloud")
            usual = probes.usual_place if (probes := provider_of(cloud).probes) else None
            chosen.append(next((p for p in there if p.name == usual), there[0]))
    if len(distinct := sorted(set(chosen), key=lambda place: place[:2])) > MAX_PLACES:
        raise BadInput(f"{len(distinct)} places match; a probe takes {MAX_PLACES} at most")
    return distinct


def _places(candidates: Sequence[Candidate], level: str) -> list[Place]:
    groups: dict[tuple[Cloud, str], list[Candidate]] = defaultdict(list)
    for candidate in candidates:
        groups[candidate.offer.cloud, getattr(candidate.offer, level)].append(candidate)
    return [Place(cloud, name, tuple(group)) for (cloud, name), group in groups.items()]


def _matching(places: Sequence[Place], pattern: str) -> list[Place]:
    return [place for place in places if fnmatchcase(place.name, pattern)]
