"""Compares runs side by side, by what a dollar buys. Pure."""

from collections.abc import Sequence
from typing import NamedTuple

from gpufleet.benchmarks.reports.figures import Case, cases
from gpufleet.benchmarks.results import Results
from gpufleet.errors import BadInput, did_you_mean

TOLERANCE = 0.05


class Standing(NamedTuple):
    """One test in one run."""

    value: float | None
    per_dollar: float | None
    """A node's part of the value, for each dollar that the node costs in an hour."""
    change: float | None
    regression: str | None


class Row(NamedTuple):
    test: str
    unit: str
    standings: list[Standing]


def compare(runs: Sequence[Results], tolerance: float = TOLERANCE) -> list[Row]:
    """Returns a row for each test, which compares every run with the first.

    It compares by the dollar where both have a price, and otherwise by value.
    """
    by_name = [{case.name: case for case in cases(run)} for run in runs]
    for number, others in enumerate(by_name[1:], 2):
        if not by_name[0].keys() & others.keys():
            raise BadInput(f"run {number} has no test in common with the first")
    rows = []
    for name in dict.fromkeys(name for found in by_name for name in found):
        found = [(run, named.get(name)) for run, named in zip(runs, by_name, strict=True)]
        unit = next((case.unit for _, case in found if case and case.unit), "")
        rows.append(Row(name, unit, [_standing(*found[0], *each, tolerance) for each in found]))
    return rows


def throughput_by_gpu(runs: Sequence[Results], test: str) -> dict[str, float]:
    """Returns a fleet's `throughput` from one test.

    Of two runs on the same GPUs, the later counts.
    """
    measured, units = {}, set()
    for run in sorted(runs, key=lambda run: run.started):
        named = {case.name: case for case in cases(run)}
        where = f"{run.scenario} on {run.system}"
        if not (run.rental and run.rental.gpu):
            raise BadInput(f"{where} did not run on a fleet with GPUs")
        if test not in named:
            hint = did_you_mean(test, list(named)) or f"; it has {', '.join(named)}"
            raise BadInput(f'{where} has no test "{test}"{hint}')
        if not (named[test].passed and (value := named[test].value_of_one_node)):
            raise BadInput(f"{test} did not pass with a measurement in {where}")
        measured[run.rental.gpu] = float(f"{value:.4g}")
        units.add(named[test].unit)
    if len(units) > 1:
        raise BadInput(f"{test} was measured in different units: {', '.join(sorted(units))}")
    return measured


def _standing(
    base_run: Results, base: Case | None, run: Results, case: Case | None, tolerance: float
) -> Standing:
    was_good = bool(base and base.passed)
    if case is None or not case.passed:
        trouble = "did not pass" if case else "is missing"
        return Standing(None, None, None, trouble if was_good else None)
    value, per_dollar = case.value, _per_dollar(run, case)
    if not (base and was_good and base.value) or case is base:
        return Standing(value, per_dollar, None, None)
    if value is None or case.unit != base.unit:
        return Standing(value, per_dollar, None, f"no longer measures {base.unit}")
    before = _per_dollar(base_run, base)
    change = (per_dollar / before if per_dollar and before else value / base.value) - 1
    fell = f"fell by {-change:.0%}" + " for each dollar" * bool(per_dollar and before)
    return Standing(value, per_dollar, change, fell if change < -tolerance else None)


def _per_dollar(run: Results, case: Case) -> float | None:
    price, share = run.rental and run.rental.usd_per_hour, case.value_of_one_node
    return share / price if price and share is not None else None
