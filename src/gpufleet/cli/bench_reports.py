"""Defines the commands that read finished benchmark runs."""

from __future__ import annotations

import sys
from json import dumps
from pathlib import Path
from typing import TYPE_CHECKING

import click

from gpufleet.cli import options
from gpufleet.cli.output import print_json, table
from gpufleet.errors import BadInput

if TYPE_CHECKING:
    from gpufleet.benchmarks.reports.comparison import Row, Standing

_runs = click.argument("runs", nargs=-1, required=True, type=click.Path(path_type=Path))


@click.command(short_help="Set runs side by side, and fail on a regression.")
@_runs
@click.option(
    "--tolerance",
    type=click.FloatRange(0, 100),
    default=5,
    show_default=True,
    metavar="PERCENT",
    help="A smaller fall is no regression.",
)
@options.json
def compare(runs: tuple[Path, ...], tolerance: float, json: bool) -> None:
    """Compare the folders RUNS by performance per dollar. The first is the baseline."""
    from gpufleet.benchmarks.reports import comparison
    from gpufleet.benchmarks.results import Results

    if len(runs) < 2:
        raise BadInput("name at least two runs; the first is the baseline")
    rows = comparison.compare([Results.read(run) for run in runs], tolerance / 100)
    regressions = [
        f"{row.test} {standing.regression} in {run}"
        for row in rows
        for run, standing in zip(runs, row.standings, strict=True)
        if standing.regression
    ]
    if json:
        tests = [
            {"id": row.test, "unit": row.unit, "runs": [each._asdict() for each in row.standings]}
            for row in rows
        ]
        print_json({"runs": list(map(str, runs)), "tests": tests, "regressions": regressions})
    else:
        cells = [(row.test, *(_cell(row, each) for each in row.standings)) for row in rows]
        print(table([("TEST", *(run.resolve().name for run in runs)), *cells]), end="\n\n")
        print(table([[f"Regression: {line}"] for line in regressions]) or "No regression.")
    sys.exit(bool(regressions))


@click.command(short_help="Print measured speeds for a fleet's `throughput`.")
@_runs
@click.option("--test", required=True, metavar="ID", help="The test that is most like your work.")
@options.json
def throughput(runs: tuple[Path, ...], test: str, json: bool) -> None:
    """Print the line that makes `select` rank the GPUs of RUNS by cost per unit of work."""
    from gpufleet.benchmarks.reports.comparison import throughput_by_gpu
    from gpufleet.benchmarks.results import Results

    measured = dumps(throughput_by_gpu([Results.read(run) for run in runs], test))
    print(measured if json else f"throughput: {measured}")


def _cell(row: Row, standing: Standing) -> str:
    from gpufleet.benchmarks.reports.figures import amount

    text = amount(standing.value, row.unit)
    if standing.per_dollar is not None:
        text += f", {amount(standing.per_dollar)} per $/h"
    return text if standing.change is None else f"{text} ({standing.change:+.1%})"
