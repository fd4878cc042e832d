"""Commands about jobs."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click

from gpufleet.cli import options, sweeps
from gpufleet.cli.output import job_lines_to_stderr, job_lines_to_stdout, print_json
from gpufleet.errors import BadInput
from gpufleet.progress import log

if TYPE_CHECKING:
    from gpufleet.control.controller_node.building import NewControllerNode
    from gpufleet.control.lineage import Inheritance
    from gpufleet.control.state import RunState
    from gpufleet.control.submission import RunPlan, Submission
    from gpufleet.records.runs import RunRecord


@click.command(short_help="Run a job on a fleet that is built for it.")
@click.argument("job", type=click.Path(path_type=Path))
@options.output
@options.flag("--detach", "-d", help="Go on in the background.")
@click.option(
    "--controller",
    type=click.Choice(["here", "cloud"]),
    default="here",
    help="`cloud` leaves the run to a small node, so that this machine may be shut.",
)
@options.flag("--dry-run", help="Only check and price it.")
@options.yes
@options.flag("--resume", help="Carry on the last run, though its job, code or inputs differ.")
@click.option(
    "--from-step", type=click.IntRange(0), metavar="N", help="Resume from this checkpoint."
)
@options.flag("--fresh", help="Cancel an unfinished run, and start from zero.")
@options.flag("--force-setup", help="Run `setup` even on nodes where it would be skipped.")
@options.clouds
@options.wait
@options.catalog
@options.json
def run(
    job: Path,
    output: Path | None,
    detach: bool,
    controller: str,
    dry_run: bool,
    yes: bool,
    resume: bool,
    from_step: int | None,
    fresh: bool,
    force_setup: bool,
    clouds: tuple[str, ...],
    wait: float | None,
    catalog: Path | None,
    json: bool,
) -> None:
    """Build a fleet, run the job file JOB on it, fetch the outputs and destroy the fleet."""
    from gpufleet.cli import controlling
    from gpufleet.control.lineage import Wish
    from gpufleet.control.shutdown import cancel_run, wind_up_the_last
    from gpufleet.control.submission import Submission

    if fresh and (resume or from_step is not None):
        raise BadInput(f"give {'--resume' if resume else '--from-step'} or --fresh, not both")
    submission = Submission(job, output, clouds, force_setup=force_setup)
    backend, earlier, survey = submission.backend, submission.unfinished(), None
    if earlier and not fresh and from_step is None and not dry_run:
        if force_setup:
            raise BadInput(
                f"{earlier.name} is unfinished, and --force-setup is for a new run. "
                f"Run `gpufleet down {earlier.name}` first, or pass --fresh."
            )
        if controller == "cloud":
            _require_a_controller_node(earlier)
        record = _reattach(submission, earlier, resume)
    else:
        submission.check()
        inherited = submission.inheritance(Wish(resume, fresh, from_step, dry_run))
        controller_node = (
            _new_controller_node(submission, inherited, catalog) if controller == "cloud" else None
        )
        plan = submission.plan(catalog, wait or 0)
        _present(submission, plan, ask=not (yes or dry_run))
        if dry_run:
            _report_plan(submission, plan, json)
            return
        if earlier:
            with controlling.saying_what_bills(earlier):
                ended = cancel_run(backend, earlier, job_lines_to_stderr)
            log.info("%s", controlling.summary(ended))
        else:
            wind_up_the_last(backend, submission.key)
        if controller_node:
            left = controlling.leave_to(
                controller_node,
                lambda: submission.submit(plan, inherited, controller_node.node),
                backend,
            )
            report_and_exit(left, json)
        record, survey = submission.submit(plan, inherited), plan.survey
    if detach or controller == "cloud":
        report_and_exit(controlling.detach(backend, record, output), json)
    report_and_exit(controlling.drive(backend, record, output, survey), json)


@click.command(short_help="Carry on a run, or follow it.")
@options.name
@options.output
@options.json
def attach(name: str, output: Path | None, json: bool) -> None:
    """Carry on the run NAME if its controller has gone, or else follow it to its end."""
    from gpufleet.cli import controlling
    from gpufleet.control import names
    from gpufleet.stack.lookup import current_backend

    backend = current_backend()
    report_and_exit(controlling.drive(backend, names.require_run(backend, name), output), json)


@click.command()
@options.name
@options.flag("--follow", "-f", help="Go on until the job ends.")
@click.option("--node", type=int, metavar="RANK", help="Only this node.")
@click.option("--trial", type=int, metavar="N", help="Only this trial of a sweep.")
def logs(name: str, follow: bool, node: int | None, trial: int | None) -> None:
    """Print a run's output, during the run or after it."""
    from gpufleet.control import names
    from gpufleet.control.views.logs import show_logs
    from gpufleet.stack.lookup import current_backend

    record = names.require_run(current_backend(), name)
    show_logs(record, job_lines_to_stdout, follow=follow, rank=node, trial=trial)


def _reattach(submission: Submission, earlier: RunRecord, resume: bool) -> RunRecord:
    from gpufleet.control.state import replay

    unfinished = replay(earlier.journal.events)
    if not resume and (change := submission.change_since(unfinished)):
        raise BadInput(
            f"{unfinished.submitted.run_id} is unfinished, and {change} has changed "
            "since. Pass --resume to carry it on as submitted, or --fresh to cancel it."
        )
    log.info("Reattaching to %s", unfinished.submitted.run_id)
    return earlier


def _require_a_controller_node(earlier: RunRecord) -> None:
    """A new one could not log in to the nodes that are up."""
    from gpufleet.control.controller_node import lock

    if not lock.is_held(earlier):
        raise BadInput(
            f"{earlier.name} is unfinished, and only a new run can go to a controller in the "
            f"cloud. Carry it on here with `gpufleet attach {earlier.name}`; or run `gpufleet down "
            f"{earlier.name}` and then this again, which resumes from its checkpoint."
        )


def _new_controller_node(
    submission: Submission, inherited: Inheritance | None, catalog: Path | None
) -> NewControllerNode:
    from gpufleet.cli.consent import announce
    from gpufleet.control.controller_node.building import NewControllerNode

    if catalog:
        raise BadInput("a controller in the cloud fetches its own prices; leave out --catalog")
    resumes_from = [inherited.store] if inherited else submission.trial_plan.stores
    controller_node = NewControllerNode(
        submission.backend, submission.key, submission.job, resumes_from
    )
    announce(controller_node.name, controller_node.proposal)
    log.info(
        "That node counts towards the budget. Its role may build and remove fleets, as you may."
    )
    return controller_node


def _present(submission: Submission, plan: RunPlan, *, ask: bool) -> None:
    from gpufleet.cli.consent import agree_to_launch, announce

    job, proposal = submission.job, plan.proposal
    if proposal:
        announce(job.name, proposal)
        if job.matrix:
            sweeps.announce(job, submission.trial_plan, proposal.offer.gpu)
        if proposal.nodes > 1 and not plan.has_shared_files and "GPUFLEET_SHARED" in job.run:
            log.warning(
                "the fleet has no shared_storage, so each node has its own $GPUFLEET_SHARED"
            )
        if proposal.offer.market == "spot":
            _warn_about_spot(submission)
    if job.fleet:
        agree_to_launch(job.fleet, proposal, ask=ask)


def _warn_about_spot(submission: Submission) -> None:
    if not submission.seems_to_commit():
        log.warning(
            "nothing in this job calls gpufleet-commit, so a preemption would restart it from zero"
        )
    if (fleet := submission.job.fleet) and fleet.shared_storage == "scratch":
        log.info("The shared files are scratch: a move to another region would lose them.")


def _report_plan(submission: Submission, plan: RunPlan, json: bool) -> None:
    if not json:
        print("Dry run: nothing was created.")
        return
    report: dict[str, object] = {
        "name": submission.job.name,
        "status": "planned",
        "exit_code": None,
        "usd": 0,
        "attempts": [],
    }
    if proposal := plan.proposal:
        report |= {
            "nodes": proposal.nodes,
            "usd_per_hour": proposal.offer.usd_per_hour * proposal.nodes,
            "simulated": proposal.offer.simulated,
            "placement": proposal.offer.as_json(),
        }
    if trials := submission.trial_plan.trials:
        report["trials"] = [
            {
                "trial": trial.number,
                "values": trial.values,
                "status": "finished" if trial.result else "planned",
            }
            for trial in trials
        ]
    print_json(report)


def report_and_exit(run: RunState, json: bool) -> None:
    from gpufleet.cli.controlling import as_json, summary

    if json:
        log.info("%s", summary(run))
        print_json(as_json(run) | sweeps.trials_as_json(run))
    else:
        print(sweeps.with_trials(run, summary(run)))
    sys.exit(run.verdict.exit_code if run.verdict else 0)


COMMANDS = (run, attach, logs)
