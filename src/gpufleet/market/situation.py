"""Defines what the deadline policy is told, and what it answers. Times are in hours."""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from gpufleet.market.lifetimes import Record
from gpufleet.spec.terms import Market

Verb = Literal["launch", "probe", "stay", "wait", "release"]
# A probe is a launch that is given back at once, and a cloud bills a minute at the least.
PROBE_HOURS = 1 / 60


def site_name(zone: str, market: Market) -> str:
    return f"{zone}/{market}"


class PricedPlace(NamedTuple):
    """A place at its present price. Whether it has room is learnt only by trying."""

    zone: str
    market: Market
    usd_per_hour: float
    """For the whole fleet."""
    move_usd: float = 0
    """To bring the checkpoint there."""

    @property
    def name(self) -> str:
        return site_name(self.zone, self.market)


class Situation(NamedTuple):
    now: float
    time_left: float
    work_left: float
    restart: float
    """From asking for nodes until the job makes progress on them."""
    step: float
    """Until the policy is asked again."""
    sites: Sequence[PricedPlace]
    here: PricedPlace | None = None
    starting: bool = False
    reserve: float = 0
    """Kept back for work that a loss without notice would undo."""
    records: Mapping[str, Record] = {}
    tried: frozenset[str] = frozenset()
    """In this step."""

    @property
    def slack(self) -> float:
        """Returns the time that would be left over if the job went on demand now."""
        return round(self.time_left - self.work_left - self.restart - self.reserve, 9)

    def can_spare(self, hours: float) -> bool:
        return self.slack >= round(hours, 9) - 1e-8


class Action(NamedTuple):
    """A `launch` while the job runs is a move. If it is refused, the job stays."""

    verb: Verb
    site: PricedPlace | None
    reason: str
