"""Driving a run from a terminal: signals, the bill on the way out, and the closing summary."""

import shlex
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from gpufleet.cli.interrupts import cancel_on_interrupt
from gpufleet.cli.output import job_lines_to_stderr, price
from gpufleet.control.attempt.collect import submitted_here
from gpufleet.control.attempt.resuming import newest_checkpoint
from gpufleet.control.controller import Controller
from gpufleet.control.controller_node import lock
from gpufleet.control.controller_node.building import NewControllerNode
from gpufleet.control.ports import forwarding
from gpufleet.control.shutdown import cancel_run, wind_up
from gpufleet.control.state import RunState, Step, next_step, replay
from gpufleet.control.views.logs import show_logs
from gpufleet.control.views.status import is_controlled
from gpufleet.errors import GpufleetError
from gpufleet.home import home
from gpufleet.market.appraisal import Survey
from gpufleet.progress import duration, log
from gpufleet.records.runs import RunRecord
from gpufleet.stack.backend import Backend
from gpufleet.stack.process import Cancelled


def drive(
    backend: Backend, record: RunRecord, output: Path | None, survey: Survey | None = None
) -> RunState:
    with saying_what_bills(record):
        lock.outlast(backend, record, job_lines_to_stderr)
        if is_controlled(run := replay(record.journal.events)):
            log.info("Another process drives %s. Ctrl-C here only stops watching.", record.name)
            show_logs(record, job_lines_to_stderr, follow=True)
            while is_controlled(run):
                time.sleep(0.2)
        elif not run.finished and not submitted_here(run):
            log.warning(
                "taking over %s's run: its outputs come here, and Ctrl-C cancels it",
                run.submitted.owner,
            )
        with cancel_on_interrupt() as cancel, forwarding(record, backend.records):
            Controller(
                backend, record, job_lines_to_stderr, cancel=cancel, output=output, survey=survey
            ).drive()
        return wind_up(backend, record, output)


def leave_to(
    controller_node: NewControllerNode, submit: Callable[[], RunRecord], backend: Backend
) -> RunState:
    """The run is submitted only once its controller node stands. If that fails, neither is left."""
    record = None
    controller_node.make_room()
    with cancel_on_interrupt() as cancel:
        try:
            built = controller_node.build(cancel)
            if not cancel.is_set():
                record = submit()
            if record and not cancel.is_set():
                controller_node.hand_over(built, record)
            if record is None or cancel.is_set():
                raise Cancelled("cancelled")
        except Exception:
            _take_back(controller_node, record, backend)
            raise
    log.info("The controller runs on %s, so this machine may be shut.", built.nodes[0].id)
    log.info("When the run is over, fetch its outputs with: gpufleet attach %s", record.name)
    return replay(record.journal.events)


def _take_back(
    controller_node: NewControllerNode, record: RunRecord | None, backend: Backend
) -> None:
    """Only warns, so as not to hide the error that led here."""
    try:
        if record:
            record.request_cancel()
        controller_node.give_up(record)
        if record:
            cancel_run(backend, record, job_lines_to_stderr)
    except GpufleetError as error:
        log.warning("%s\nSomething may still bill; see `gpufleet status`.", error)


def detach(backend: Backend, record: RunRecord, output: Path | None) -> RunState:
    """Leaves the run to a controller in the background, once that has taken hold."""
    run = replay(record.journal.events)
    controller_log = home() / "controllers" / f"{run.submitted.run_id}.log"
    controller_log.parent.mkdir(parents=True, exist_ok=True)
    with saying_what_bills(record), controller_log.open("ab") as sink:
        if is_controlled(run) or lock.is_held(record):
            return run
        child = subprocess.Popen(
            [sys.executable, "-P", "-m", "gpufleet", "attach", run.submitted.run_id]
            + (["--output", str(output)] if output else []),
            env=backend.environment(),
            stdin=subprocess.DEVNULL,
            stdout=sink,
            stderr=sink,
            start_new_session=True,
        )
        while not is_controlled(run) and child.poll() is None:
            time.sleep(0.05)
        record.journal.catch_up()
        if child.returncode is not None and not replay(record.journal.events).finished:
            raise GpufleetError(f"the controller did not start; see {controller_log}")
    log.info("The controller runs in the background, and writes to %s", controller_log)
    return replay(record.journal.events)


@contextmanager
def saying_what_bills(record: RunRecord) -> Iterator[None]:
    """However the block ends, the user hears of a run that it left unfinished."""
    try:
        yield
    except BaseException as error:
        reported = isinstance(error, GpufleetError | OSError)
        if reported:
            log.error("%s", error)
        if not (run := replay(record.journal.events)).finished:
            log.warning("%s", _still_billing(run))
        if reported:
            raise SystemExit(1) from error
        raise


def _still_billing(run: RunState) -> str:
    name = run.job.name
    rate = run.bill.usd_per_hour and price(run.bill.usd_per_hour, run.simulated)
    lines = [
        f"{name} is unfinished"
        + (f", and its fleet is still billing {rate} an hour." if rate else "."),
        f"  To carry on:  gpufleet attach {name}",
        f"  To end it:    gpufleet down {name}",
    ]
    if next_step(run) in (Step.SUPERVISE, Step.COLLECT):
        lines.append("  Both take --output DIR. `down --discard-outputs` needs no node to answer.")
    return "\n".join(lines)


def summary(run: RunState) -> str:
    now, verdict = time.time(), run.verdict
    if verdict is None:
        name = run.job.name
        return f"{run.submitted.run_id} is under way. Follow it with: gpufleet logs -f {name}"
    cost = price(run.usd(now), run.simulated)
    outcome = {"cancelled": "was cancelled", "over-budget": "stopped", "past-deadline": "stopped"}
    lines = [
        f"{run.job.name} {outcome.get(verdict.status, verdict.status)}"
        + (f": {verdict.detail}." if verdict.detail else "."),
        f"Time: {duration(run.seconds(now))}. Cost: {cost}.",
    ]
    if run.job.outputs and run.collected and run.collected.output:
        lines.append(f"Outputs: {run.collected.output}")
    if run.store and (saved := newest_checkpoint(run)):
        what = "the folder as the job left it," if saved.final else f"step {saved.step}"
        lines.append(f"Checkpoint: {what} in {run.store}")
        if verdict.status == "succeeded":
            rank = " --rank 0" * (saved.per_node and saved.nodes > 1)
            lines.append(
                f"  To get it: gpufleet checkpoint restore {shlex.quote(run.store)} FOLDER{rank}"
            )
        else:
            lines.append("Run the job again to go on from there.")
    if not run.owns_fleet:
        lines.append(
            f"The stack {run.submitted.stack} is left up, and bills until it is destroyed."
        )
    return "\n".join(lines)


def as_json(run: RunState) -> dict[str, Any]:
    now, current = time.time(), next_step(run)
    output = run.collected.output if run.collected else run.submitted.output
    return {
        "name": run.job.name,
        "run_id": run.submitted.run_id,
        "status": run.verdict.status if run.verdict else current and current.value,
        "exit_code": run.verdict and run.verdict.exit_code,
        "usd": round(run.usd(now), 6),
        "simulated": run.simulated,
        "seconds": round(run.seconds(now), 3),
        "output": output and str(output),
        "checkpoint_store": run.store,
        "attempts": [
            {
                "zone": attempt.started.zone,
                "market": attempt.started.market,
                "resumed_step": attempt.started.resumed_step,
                "end_reason": attempt.ended and attempt.ended.reason,
            }
            for attempt in run.attempts
        ],
    }
