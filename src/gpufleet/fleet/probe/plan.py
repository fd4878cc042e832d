"""Works out what a probe will do, when, and what that may cost. Pure."""

import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from gpufleet.clouds.probing import DISK_GIB
from gpufleet.fleet.probe.places import Place
from gpufleet.fleet.probe.trial import most_billed_seconds
from gpufleet.market.offer import Offer
from gpufleet.market.rates import HOURS_PER_MONTH, Rates

USUAL_BILLED_SECONDS = 120


@dataclass(frozen=True)
class ProbePlan:
    places: Sequence[Place]
    nodes: int
    daily_samples: float
    timeout_seconds: float
    budget_usd: float
    rates: Mapping[str, Rates]
    rounds: int | None = None

    def usd(self, offer: Offer, seconds: float) -> float:
        rate = self.rates[offer.cloud]
        extras = DISK_GIB * rate.disk_gib_month / HOURS_PER_MONTH + rate.address_hour
        return self.nodes * (offer.usd_per_hour + extras) * seconds / 3600

    @property
    def usd_per_day(self) -> float:
        return self.daily_samples * sum(
            fmean(self.usd(each.offer, USUAL_BILLED_SECONDS) for each in place.candidates)
            for place in self.places
        )

    @property
    def most_usd_per_round(self) -> float:
        """Returns what a round can cost if the probe dies and every node has to end itself."""
        seconds = most_billed_seconds(self.timeout_seconds)
        return sum(
            max(self.usd(each.offer, seconds) for each in place.candidates) for place in self.places
        )

    def allows_a_round(self, spent_usd: float) -> bool:
        return spent_usd + self.most_usd_per_round <= self.budget_usd


def moments(daily_samples: float, chance: random.Random) -> Iterator[float]:
    """Yields seconds from the start: 0, and then a Poisson process, which favours no hour."""
    moment = 0.0
    while True:
        yield moment
        moment += chance.expovariate(daily_samples / 86_400)
