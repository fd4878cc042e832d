"""Shows a sweep's table."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

import click

from gpufleet.cli import options
from gpufleet.cli.output import print_json
from gpufleet.errors import BadInput
from gpufleet.progress import counted, log

if TYPE_CHECKING:
    from gpufleet.control.state import RunState
    from gpufleet.control.sweep.trial_plan import TrialPlan
    from gpufleet.spec.job import Job
    from gpufleet.spec.terms import Gpu


@click.command(short_help="Show a sweep's trials and their metrics.")
@options.name
@options.flag("--csv", help="Print the table as CSV.")
@options.json
def trials(name: str, csv: bool, json: bool) -> None:
    """List each trial of the sweep NAME, during the run or after it."""
    from gpufleet.control import names
    from gpufleet.control.controller_node.outputs import as_fetched
    from gpufleet.control.sweep import results
    from gpufleet.stack.lookup import current_backend

    if csv and json:
        raise BadInput("give --csv or --json, not both")
    run = as_fetched(names.require_run(current_backend(), name))
    if run.job.matrix is None:
        raise BadInput(f'{name} is not a sweep: its job has no "matrix"')
    if json:
        print_json(results.as_json(run))
    elif csv:
        sys.stdout.buffer.write(results.as_csv(run))
    else:
        print(results.as_text(run))


def announce(job: Job, trial_plan: TrialPlan, gpu: Gpu | None) -> None:
    from gpufleet.spec.sweep import trials_per_node

    trials, each = counted(trial_plan.to_run, "trial"), trials_per_node(job, gpu)
    earlier = len(trial_plan.trials) - trial_plan.to_run
    done = f" The other {earlier} finished in an earlier run." if earlier else ""
    log.info("It has %s to run, %d at a time on each node.%s", trials, each, done)


def trials_as_json(run: RunState) -> dict[str, Any]:
    from gpufleet.control.sweep import results

    return {"trials": results.as_json(run)} if run.job.matrix else {}


def with_trials(run: RunState, summary: str) -> str:
    """Returns the summary, below the table of trials if the run is a sweep that has ended."""
    from gpufleet.control.sweep import results

    if run.job.matrix is None or run.verdict is None:
        return summary
    lines = [results.as_text(run), "", summary]
    if run.collected and run.collected.output:
        lines.append(f"Table: {run.collected.output / results.CSV_FILE}")
    if left := len(run.sweep.unfinished):
        lines.append(f"Unfinished trials: {left}. Run the job again to go on with those alone.")
    return "\n".join(lines)


COMMANDS = (trials,)
