"""Says what the end of an attempt means to the user. Pure."""

from gpufleet.control.state import RECOVERABLE, Attempt, RunState
from gpufleet.progress import counted
from gpufleet.records.events import AttemptEnded, Concluded, EndReason, Status

CANCELLED_EXIT_CODE = 130


def verdict_on(ending: AttemptEnded) -> Concluded:
    code, node = ending.exit_code or 1, "a node" if ending.rank is None else f"rank {ending.rank}"
    verdicts: dict[EndReason, tuple[Status, int, str]] = {
        "succeeded": ("succeeded", 0, ""),
        "failed": ("failed", code, f"{node} exited with code {code}"),
        "setup-failed": ("failed", code, f"setup exited with code {code} on {node}"),
        "restore-failed": ("failed", 1, f"{node} could not prepare its checkpoints"),
        "commit-failed": ("failed", 1, f"{node} could not save a checkpoint"),
        "check-failed": ("failed", 1, f"{node} did not run as the job file says"),
        "checkpoint-damaged": ("failed", 1, f"{node} found the checkpoint damaged"),
        "store-lost": ("failed", 1, "its store stayed out of reach"),
        "preempted": ("failed", 1, f"{node} was preempted"),
        "node-lost": ("failed", 1, f"{node} was lost"),
        "node-hung": ("failed", 1, f"{node} hung"),
        "migrated": ("failed", 1, "a move was asked for"),
        "over-budget": ("over-budget", 1, "limits.budget_usd is spent"),
        "past-deadline": ("past-deadline", 1, "limits.deadline has passed"),
        "cancelled": ("cancelled", CANCELLED_EXIT_CODE, ""),
    }
    status, exit_code, detail = verdicts[ending.reason]
    if ending.error and ending.reason in ("check-failed", "commit-failed"):
        detail = f"{node} was stopped: {ending.error.removesuffix('.')}"
    elif ending.error:
        detail = f"{node} could not start the job: {ending.error}"
    elif ending.out_of_memory:
        detail += ", after its node ran out of memory; use less, or raise the fleet's memory_gib"
    return Concluded(status=status, exit_code=exit_code, detail=detail)


def cause_of(attempt: Attempt) -> str:
    assert attempt.ended
    cause = verdict_on(attempt.ended).detail
    if attempt.ended.reason == "checkpoint-damaged":
        return f"{cause}, so all ranks fall back from step {attempt.started.resumed_step}"
    return cause


def conclusion(run: RunState) -> Concluded:
    """Returns the verdict on a run whose last attempt has ended, and which no other will follow."""
    ending = run.attempts[-1].ended
    assert ending
    verdict = verdict_on(ending)
    if failed := run.sweep.counts["failed"] if ending.reason == "failed" else 0:
        detail = f"{failed} of {counted(len(run.sweep.trials), 'trial')} failed"
        return verdict.model_copy(update={"detail": detail})
    if ending.reason not in RECOVERABLE:
        return verdict
    spent = f"limits.max_attempts ({run.job.limits.max_attempts}) is used up"
    return verdict.model_copy(update={"detail": f"{verdict.detail}, and {spent}"})
