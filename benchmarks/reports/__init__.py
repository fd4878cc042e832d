"""Makes grades, reports and comparisons from a run's results."""

from pathlib import Path

from gpufleet.benchmarks.reports import tables
from gpufleet.benchmarks.results import Results
from gpufleet.files import write_atomically
from gpufleet.report.spreadsheet import as_csv

PAGE_FILE = "report.html"


def write_reports(results: Results, folder: Path) -> None:
    results.write(folder)
    if all(outcome.status == "planned" for outcome in results.outcomes):
        return
    from gpufleet.benchmarks.reports.page import page

    write_atomically(folder / "performance_report.csv", as_csv(tables.grade_rows(results)))
    write_atomically(folder / "results.csv", as_csv(tables.outcome_rows(results)))
    write_atomically(folder / "curves.csv", as_csv(tables.curve_rows(results)))
    write_atomically(folder / PAGE_FILE, page(results, folder))
