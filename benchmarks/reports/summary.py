"""Formats a run's results for the terminal."""

from gpufleet.benchmarks.reports.figures import case_name, cost_text, grade_text, measured_text
from gpufleet.benchmarks.reports.grades import grade_of
from gpufleet.benchmarks.results import Results
from gpufleet.progress import duration
from gpufleet.report.text import table


def summary(results: Results) -> str:
    rows = [("TEST", "ITERATION", "STATUS", "RESULT", "GRADE", "")]
    for o in results.outcomes:
        grade = "-" if (graded := grade_of(o)) is None else f"{graded:.0f}"
        rows.append((case_name(o), str(o.iteration), o.status, measured_text(o), grade, o.reason))
    if all(outcome.status == "planned" for outcome in results.outcomes):
        return table([row[:3] for row in rows])
    closing = f"Grade: {grade_text(results)}. Time: {duration(results.ended - results.started)}."
    return f"{table(rows)}\n\n{closing}" + f" Cost: {cost_text(results)}." * bool(results.rental)
