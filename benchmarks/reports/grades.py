"""Computes grades from 0 to 100, by CloudAI's formulas. Pure."""

from collections.abc import Iterable
from statistics import fmean
from typing import NamedTuple

from gpufleet.benchmarks.results import IterationResult, Results


class EntryGrade(NamedTuple):
    id: str
    weight: float
    mean: float
    """Over its iterations and steps. One that failed or was skipped counts as 0."""


def grade_of(outcome: IterationResult) -> float | None:
    """Returns a test's grade, or None unless it passed. With no ideal to reach, a pass is 100."""
    if outcome.status != "passed":
        return None
    if not (outcome.measurement and outcome.ideal_perf):
        return 100.0
    return min(max(100 * outcome.measurement.value / outcome.ideal_perf, 0.0), 100.0)


def entry_grades(results: Results) -> list[EntryGrade]:
    """Returns each entry's mean grade.

    It leaves out a test that the scenario itself cut short, which says nothing about the fleet.
    """
    judged = (o for o in results.outcomes if o.status not in ("planned", "killed"))
    return [
        EntryGrade(name, outcomes[0].weight, fmean(grade_of(o) or 0 for o in outcomes))
        for name, outcomes in _by_entry(judged).items()
    ]


def overall_grade(results: Results) -> float | None:
    """Returns the weighted mean grade: None if nothing ran, and 0 if no test has a weight."""
    if not (entries := entry_grades(results)):
        return None
    weights = sum(entry.weight for entry in entries)
    return sum(entry.mean * entry.weight for entry in entries) / weights if weights else 0.0


def _by_entry(outcomes: Iterable[IterationResult]) -> dict[str, list[IterationResult]]:
    grouped: dict[str, list[IterationResult]] = {}
    for outcome in outcomes:
        grouped.setdefault(outcome.id, []).append(outcome)
    return grouped
