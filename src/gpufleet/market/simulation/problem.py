"""Describes one job on one stretch of a trace, in whole ticks."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from gpufleet.errors import BadInput
from gpufleet.market.traces import Traces, ZoneTrace
from gpufleet.progress import duration
from gpufleet.spec.terms import Market

USD_PER_GB_MOVED = 0.02
# The optimum's table has a cell for each tick, amount of work and zone.
MAX_CELLS = 10**10


class Rental(NamedTuple):
    """One launch. Ticks count from the start, and the end is exclusive."""

    zone: str
    market: Market
    start_tick: int
    end_tick: int


@dataclass(frozen=True)
class Problem:
    traces: Traces
    start: int
    work: int
    deadline: int
    restart: int
    move_usd: float
    nodes: int

    @classmethod
    def in_seconds(
        cls,
        traces: Traces,
        *,
        start: float,
        work: float,
        deadline: float,
        restart: float,
        checkpoint_gb: float,
        nodes: int,
    ) -> "Problem":
        """Builds a problem from times in seconds. Raises BadInput if it cannot be solved."""
        tick = traces.tick_seconds
        problem = cls(
            traces,
            whole_ticks(start, tick),
            -whole_ticks(-work, tick),
            whole_ticks(deadline, tick),
            -whole_ticks(-restart, tick),
            checkpoint_gb * USD_PER_GB_MOVED,
            nodes,
        )
        problem._check()
        return problem

    def _check(self) -> None:
        def long(ticks: int) -> str:
            return duration(ticks * self.traces.tick_seconds)

        if self.work < 1:
            raise BadInput("there is no work to do")
        if self.restart + self.work > self.deadline:
            raise BadInput(
                f"the deadline cannot be met: in whole ticks of {long(1)}, even on demand takes "
                f"{long(self.restart + self.work)}, and the deadline is {long(self.deadline)}"
            )
        if self.start + self.deadline > self.traces.ticks:
            raise BadInput(
                f"the traces end after {long(self.traces.ticks)}, "
                f"and the deadline is at {long(self.start + self.deadline)}"
            )
        if self.deadline * self.work * len(self.traces.zones) > MAX_CELLS:
            raise BadInput(
                f"the ticks of the deadline, times those of the work, times the zones, "
                f"are past the limit of {MAX_CELLS:,}"
            )

    def starts(self, first: float, every: float) -> list[int]:
        """Returns the ticks of those starts, given in seconds, that leave room for the deadline."""
        tick, last = self.traces.tick_seconds, self.traces.ticks - self.deadline
        every = max(every, tick)
        moments = (first + every * n for n in range(int(((last + 1) * tick - first) / every) + 1))
        return [start for moment in moments if (start := whole_ticks(moment, tick)) <= last]

    @cached_property
    def node_hours_per_tick(self) -> float:
        return self.nodes * self.traces.tick_seconds / 3600

    def has_room(self, zone: ZoneTrace, tick: int) -> bool:
        return zone.machines[self.start + tick] >= self.nodes

    def usd_per_hour(self, zone: ZoneTrace, market: Market, tick: int) -> float:
        """Returns one node's hourly price in a zone and a market at a tick."""
        return zone.prices[self.start + tick] if market == "spot" else zone.on_demand_usd_per_hour


def whole_ticks(seconds: float, tick_seconds: float) -> int:
    """Returns seconds as ticks, rounded down, but not for the error in a float like 0.1 hours."""
    return math.floor(round(seconds / tick_seconds, 9))
