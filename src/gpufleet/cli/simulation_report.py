"""Shows what `simulate` found."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

from gpufleet.cli.output import table
from gpufleet.files import write_atomically
from gpufleet.market.simulation.problem import Problem
from gpufleet.market.simulation.simulator import SimulationResult
from gpufleet.progress import counted, dollars

_TOTALS = {
    "usd": "gpufleet",
    "optimum_usd": "perfect foresight",
    "cheapest_first_usd": "cheapest first",
    "on_demand_usd": "on demand",
}


def many_as_json(outcomes: Sequence[SimulationResult]) -> dict[str, Any]:
    starts = [{"start_tick": each.course.problem.start, **each.as_json()} for each in outcomes]
    totals = {key: round(sum(start[key] for start in starts), 6) for key in _TOTALS}
    return {**totals, "finished": all(start["finished"] for start in starts), "starts": starts}


def one_as_text(outcome: SimulationResult) -> str:
    course, problem = outcome.course, outcome.course.problem
    rows = [
        (_hours(start, problem), _hours(end, problem), zone, market)
        for zone, market, start, end in course.launches
    ]
    ending = f"Finished after {_hours(course.tick, problem)}" if course.finished else "Unfinished"
    return "\n\n".join(
        [
            table([("FROM", "UNTIL", "ZONE", "MARKET"), *rows]),
            f"{ending}, with {counted(len(course.probes), 'probe')}.",
            _costs(outcome.as_json()),
        ]
    )


def many_as_text(outcomes: Sequence[SimulationResult]) -> str:
    rows = [
        (
            _hours(each.course.problem.start, each.course.problem),
            str(len(each.course.launches)),
            dollars(each.course.usd),
            dollars(each.optimum_usd),
            "met" if each.course.finished else "MISSED",
        )
        for each in outcomes
    ]
    starts = table([("START", "LAUNCHES", "COST", "OPTIMUM", "DEADLINE"), *rows])
    return f"{starts}\n\n{_costs(many_as_json(outcomes))}"


def write_plot(outcome: SimulationResult, file: Path) -> None:
    from gpufleet.report.timeline import Span, timeline

    course, problem = outcome.course, outcome.course.problem
    hours = problem.traces.tick_seconds / 3600
    zones: dict[str, dict[str, list[Span]]] = {}
    for zone in problem.traces.zones:
        spans = zones.setdefault(zone.zone, defaultdict(list))
        room = [(problem.has_room(zone, tick), tick) for tick in range(problem.deadline)]
        for has_room, group in groupby(room, key=lambda pair: pair[0]):
            ticks = [tick for _, tick in group]
            spans["room"] += [(ticks[0] * hours, len(ticks) * hours)] * has_room
    for name, market, start, end in course.launches:
        zones[name][market].append((start * hours, (end - start) * hours))
    picture = timeline(
        zones,
        [(probe.zone, probe.tick * hours) for probe in course.probes],
        deadline=problem.deadline * hours,
        title=f"{dollars(course.usd)}, against {dollars(outcome.optimum_usd)} with foresight",
        file_format=file.suffix[1:].lower(),
    )
    write_atomically(file, picture)


def _hours(ticks: int, problem: Problem) -> str:
    return f"{ticks * problem.traces.tick_seconds / 3600:.1f}h"


def _costs(totals: dict[str, Any]) -> str:
    rows = [
        (name, dollars(totals[key]), f"{totals[key] / (totals['optimum_usd'] or 1):.3f}")
        for key, name in _TOTALS.items()
    ]
    return table([("POLICY", "COST", "OF THE OPTIMUM"), *rows])
