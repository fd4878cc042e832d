"""Computes the least that a job could have cost, had the future been known."""

from collections import deque

import numpy as np
from numpy.typing import NDArray

from gpufleet.market.simulation.problem import Problem

Table = NDArray[np.float64]


def optimum_usd(problem: Problem) -> float:
    """Returns the least possible cost, by dynamic programming.

    Each table holds the least cost of a state, by the work done.
    """
    costs, regions = _places(problem)
    first_of_each = np.flatnonzero(np.diff(regions, prepend=-1))
    moving = np.full(problem.work, problem.move_usd)
    moving[0] = 0  # there is no checkpoint yet
    between = np.full((len(first_of_each), problem.work), np.inf)  # by the last launch's region
    between[:, 0] = 0
    working = np.full((len(regions), problem.work), np.inf)  # by place
    starting: deque[Table] = deque()
    best = np.inf
    for tick in range(problem.deadline):
        for region, rows in enumerate(np.split(working, first_of_each[1:])):
            np.minimum(between[region], rows.min(axis=0), out=between[region])
        launch = np.minimum(between, between.min(axis=0) + moving)[regions]
        starting.append(launch + costs[:, tick : tick + problem.restart].sum(axis=1, keepdims=True))
        if tick >= problem.restart:
            np.minimum(working, starting.popleft(), out=working)
        worked = working + costs[:, tick, None]
        best = min(best, worked[:, -1].min())
        working[:, 0], working[:, 1:] = np.inf, worked[:, :-1]
    return float(best)


def _places(problem: Problem) -> tuple[Table, NDArray[np.intp]]:
    """Returns each place's bill at each tick, infinite with no room, and its region's number."""
    stretch = slice(problem.start, problem.start + problem.deadline)
    by_region: dict[tuple[str, str], list[Table]] = {}
    for zone in problem.traces.zones:
        has_room = np.array(zone.machines[stretch]) >= problem.nodes
        on_demand = np.full(problem.deadline, zone.on_demand_usd_per_hour)
        rows = by_region.setdefault((zone.cloud, zone.region), [on_demand])
        rows[0] = np.minimum(rows[0], on_demand)
        rows.append(np.where(has_room, zone.prices[stretch], np.inf))
    prices = np.array([row for rows in by_region.values() for row in rows])
    regions = np.repeat(np.arange(len(by_region)), [len(rows) for rows in by_region.values()])
    return prices * problem.node_hours_per_tick, regions
