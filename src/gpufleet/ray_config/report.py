"""Presents a drill's results as rows and as JSON."""

from collections.abc import Sequence
from dataclasses import asdict
from statistics import median
from typing import Any

from gpufleet.ray_config.outcomes import DrillResult, Result


def rows(results: Sequence[Result]) -> list[list[str]]:
    headings = ["PROFILE", *map(_heading, results[0].outcomes), "FALSE DEATHS", "TASKS/S"]
    return [headings, *map(_row, results)]


def described(result: Result) -> dict[str, Any]:
    return {
        "profile": result.profile,
        "system_config": result.system_config,
        "seconds_to_detect": {
            outcome.kind: outcome.declared_dead_after
            for outcome in result.outcomes
            if outcome.kind != "stall"
        },
        "false_deaths": result.false_deaths,
        "tasks_per_second": round(median(result.tasks_per_second)),
        "tasks_per_second_by_round": [round(rate) for rate in result.tasks_per_second],
        "faults": [
            asdict(outcome) | {"false_death": outcome.is_false_death} for outcome in result.outcomes
        ],
    }


def _heading(outcome: DrillResult) -> str:
    if outcome.kind == "stall":
        return f"STALL {outcome.seconds:g}s"
    return f"{outcome.kind.upper()} SEEN"


def _row(result: Result) -> list[str]:
    rates = result.tasks_per_second
    stalls = sum(outcome.kind == "stall" for outcome in result.outcomes)
    return [
        result.profile,
        *map(_cell, result.outcomes),
        f"{result.false_deaths} of {stalls}",
        f"{median(rates):.0f} ({min(rates):.0f}-{max(rates):.0f})",
    ]


def _cell(outcome: DrillResult) -> str:
    dead_after = outcome.declared_dead_after
    if outcome.kind != "stall":
        return f"not in {outcome.seconds:g}s" if dead_after is None else f"{dead_after:.1f}s"
    if dead_after is not None:
        return f"dead at {dead_after:.1f}s"
    return "call lost" if outcome.is_false_death else "survived"
