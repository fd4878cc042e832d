"""Tells the user of trials as they come and go."""

from gpufleet.control.state import RECOVERABLE
from gpufleet.control.sweep.progress import Sweep, Trial
from gpufleet.control.sweep.results import described
from gpufleet.progress import log
from gpufleet.records.events import AttemptEnded, EndReason, TrialEnded
from gpufleet.spec.job import Limits

_CAUSES: dict[EndReason, str] = {
    "restore-failed": "it could not be prepared",
    "commit-failed": "it could not save a checkpoint",
    "checkpoint-damaged": "its checkpoint is damaged",
    "preempted": "its node was preempted",
    "node-lost": "its node was lost",
    "node-hung": "its node hung",
}


def why_it_failed(ending: AttemptEnded, limits: Limits) -> str:
    """Returns why a trial failed, or an empty string where the exit code says it all."""
    if ending.error:
        was_stopped = ending.reason in ("check-failed", "commit-failed")
        return f"it {'was stopped' if was_stopped else 'could not be started'}: {ending.error}"
    spent = f", and limits.max_attempts ({limits.max_attempts}) is used up"
    return _CAUSES.get(ending.reason, "") + spent * (ending.reason in RECOVERABLE)


def announce_start(trial: Trial) -> None:
    started = trial.starts[-1].started
    step = started.attempt.resumed_step
    how = "starts" if step is None else f"resumes from step {step}"
    values = described(trial.plan.values)
    log.info("Trial %d %s on node %d: %s", trial.number, how, started.node_ref.rank, values)


def announce_end(sweep: Sweep, end: TrialEnded, last_lines: list[str]) -> None:
    reason, total = end.ending.reason, len(sweep.trials)
    progress = f"{total - len(sweep.unfinished)} of {total} finished"
    if not end.finished:
        log.info("Trial %d is interrupted: %s", end.trial, _CAUSES.get(reason, "the run is ending"))
    elif reason == "succeeded":
        log.info("Trial %d succeeded (%s)", end.trial, progress)
        if end.note:
            log.warning("trial %d: %s", end.trial, end.note)
    else:
        exited = reason == "failed" and not end.ending.error
        exit_ = f"it exited with code {end.ending.exit_code}" if exited else ""
        why = "; ".join(filter(None, [exit_, end.note]))
        lines = "".join(f"\n    {line}" for line in last_lines)
        log.warning("trial %d failed (%s): %s%s", end.trial, progress, why, lines)
