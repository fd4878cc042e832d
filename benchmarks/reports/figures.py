"""Derives the reports' figures from a run's outcomes, and words them. Pure."""

from statistics import fmean
from typing import NamedTuple

from gpufleet.benchmarks.reports.grades import entry_grades, overall_grade
from gpufleet.benchmarks.results import IterationResult, Results
from gpufleet.clouds import provider_of
from gpufleet.progress import dollars


class Case(NamedTuple):
    """A test with one set of arguments, and its iterations."""

    name: str
    outcomes: list[IterationResult]

    @property
    def passed(self) -> bool:
        return all(outcome.status == "passed" for outcome in self.outcomes)

    @property
    def measured(self) -> list[IterationResult]:
        return [outcome for outcome in self.outcomes if outcome.measurement]

    @property
    def unit(self) -> str:
        return next((o.measurement.unit for o in self.outcomes if o.measurement), "")

    @property
    def value(self) -> float | None:
        values = [o.measurement.value for o in self.outcomes if o.measurement]
        return fmean(values) if values else None

    @property
    def per_node(self) -> dict[str, float]:
        values: dict[str, list[float]] = {}
        for outcome in self.outcomes:
            for node, value in outcome.measurement.per_node.items() if outcome.measurement else ():
                values.setdefault(node, []).append(value)
        return {node: fmean(seen) for node, seen in values.items()}

    @property
    def value_of_one_node(self) -> float | None:
        """Returns one node's mean value. Where the nodes work together, each has an equal share."""
        if per_node := self.per_node:
            return fmean(per_node.values())
        return self.value and self.value / max(len(self.outcomes[0].nodes), 1)


def cases(results: Results) -> list[Case]:
    found: dict[str, Case] = {}
    for outcome in results.outcomes:
        found.setdefault(name := case_name(outcome), Case(name, [])).outcomes.append(outcome)
    return list(found.values())


def case_name(outcome: IterationResult) -> str:
    varied = ", ".join(f"{name}={value}" for name, value in outcome.parameters.items())
    return f"{outcome.id} ({varied})" if varied else outcome.id


def usd_of(results: Results) -> float | None:
    """Returns what a run on a rented fleet cost, or None for any other run.

    Every node bills throughout, whether a test uses it or not.
    """
    if not (rental := results.rental):
        return None
    return rental.usd_per_hour * rental.nodes * (results.ended - results.started) / 3600


def cost_text(results: Results) -> str:
    if not results.rental or (usd := usd_of(results)) is None:
        return "unknown"
    return dollars(usd) + (" (simulated)" if provider_of(results.rental.cloud).simulated else "")


def grade_text(results: Results) -> str:
    if (grade := overall_grade(results)) is None:
        return "none"
    weighted = any(entry.weight for entry in entry_grades(results))
    return f"{grade:.1f} of 100" if weighted else "0, as no test has a weight"


def amount(value: float | None, unit: str = "") -> str:
    if value is None:
        return "-"
    return (f"{value:,.0f} {unit}" if abs(value) >= 1000 else f"{value:.4g} {unit}").strip()


def measured_text(outcome: IterationResult) -> str:
    measured = outcome.measurement
    return amount(measured.value, measured.unit) if measured else "-"
