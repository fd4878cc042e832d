"""Checks what must hold after a job's runs, whatever struck them. Pure."""

import errno
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gpufleet.checkpoint.entries import Checkpoint, Entry, Takeover

_SAVED_OR_BEGUN = re.compile(r"checkpoint of step (\d+) is saved|attempt (\S+) begins at (\d+)")
_NAMES_A_FULL_DISK = re.compile(rf"exited with code {errno.ENOSPC}\b|No space left|disk is full")
_LOSSES = ("notice", "preemption", "capacity", "zombie", "stop", "limit")
_OUTAGES = ("store", "partition", "deletion")
_LONGEST_RETRY_SECONDS = 30
_SHARE_THAT_REACHES_A_LIMIT = 0.6


class Harm(NamedTuple):
    kind: str
    start: float
    end: float


class Arrival(NamedTuple):
    """What one run has brought home of one rank or trial."""

    name: str
    digests: Sequence[str]
    undisturbed: Sequence[str]
    missing: Sequence[str]
    """The outputs that are absent or differ, but for the digests."""
    has_succeeded: bool
    """As gpufleet reports it."""
    finished_at: float | None
    """As the job itself has noted it. For a rank, that is when all ranks had finished."""


class Ending(NamedTuple):
    """How one run has ended."""

    name: str
    status: str
    causes: Sequence[str]
    """What gpufleet gave as the cause of the run's failure, or of each trial's."""
    start: float
    end: float
    usd: float
    """By the cloud's ledger."""
    budget_usd: float | None = None
    deadline: float | None = None


class Checkpoints(NamedTuple):
    """What became of the checkpoints of the job, or of one trial."""

    said: str
    """Its logs, in order."""
    restored_step: int
    """What a restore from its last store gives."""
    has_a_final: bool
    logs: Sequence[Sequence[Entry | None]]
    """Of each store that it has used."""


class Aftermath(NamedTuple):
    harms: Sequence[Harm]
    grace_seconds: float
    arrivals: Sequence[Arrival]
    endings: Sequence[Ending]
    checkpoints: Sequence[Checkpoints]
    billing: Sequence[str]


def violations(aftermath: Aftermath) -> list[str]:
    checks = (_results, _durability, _fencing, _outputs, _budget, _billing, _endings)
    return [violation for check in checks for violation in check(aftermath)]


def _results(aftermath: Aftermath) -> Iterator[str]:
    for each in aftermath.arrivals:
        if each.digests != each.undisturbed[: len(each.digests)]:
            yield f"result: {each.name} differs from the undisturbed one"


def _durability(aftermath: Aftermath) -> Iterator[str]:
    for said, restored_step, has_a_final, _ in aftermath.checkpoints:
        durable, begun = 0, set()
        for saved, attempt, step in _SAVED_OR_BEGUN.findall(said):
            if saved:
                durable = max(durable, int(saved))
            elif attempt not in begun:  # each rank says so, and logs are repeated
                begun.add(attempt)
                if int(step) < durable:
                    yield f"durability: {attempt} began at {step}, though {durable} was saved"
        if restored_step < durable:
            yield f"durability: the store gives {restored_step}, though {durable} was saved"
        if "the final checkpoint is saved" in said and not has_a_final:
            yield "durability: the store has no final checkpoint, though one was saved"


def _fencing(aftermath: Aftermath) -> Iterator[str]:
    for log in (log for each in aftermath.checkpoints for log in each.logs):
        in_force = None
        for entry in log:
            if isinstance(entry, Takeover):
                in_force = entry.attempt
            elif isinstance(entry, Checkpoint) and entry.attempt != in_force:
                yield f"fencing: {entry.attempt} committed step {entry.step} in {in_force}'s turn"


def _outputs(aftermath: Aftermath) -> Iterator[str]:
    """Yields a complaint for each part that finished and lacks outputs.

    A job that was lost as it finished may be run again, but must not pass for a success.
    """
    for each in aftermath.arrivals:
        missing = [*each.missing, *["some digests"] * (len(each.digests) < len(each.undisturbed))]
        was_safe = each.finished_at and not _was_lost_before_it_was_safe(each, aftermath)
        if missing and (each.has_succeeded or was_safe):
            yield f"outputs: {each.name} finished, and lacks {', '.join(missing)}"


def _was_lost_before_it_was_safe(arrival: Arrival, aftermath: Aftermath) -> bool:
    grace, harms = aftermath.grace_seconds, sorted(aftermath.harms, key=lambda harm: harm.start)
    since, safe_at = arrival.finished_at - grace, arrival.finished_at + grace
    for kind, start, end in harms:
        if kind in _OUTAGES and start <= safe_at and end >= since:
            safe_at = max(safe_at, end + _LONGEST_RETRY_SECONDS + grace)
    return any(kind in _LOSSES and start <= safe_at and end >= since for kind, start, end in harms)


def _budget(aftermath: Aftermath) -> Iterator[str]:
    for run in aftermath.endings:
        if run.budget_usd and run.usd > run.budget_usd:
            yield f"budget: {run.name} cost {run.usd / run.budget_usd:.1%} of it"


def _billing(aftermath: Aftermath) -> Iterator[str]:
    if aftermath.billing:
        yield f"billing: {', '.join(aftermath.billing)}"


def _endings(aftermath: Aftermath) -> Iterator[str]:
    for run in aftermath.endings:
        struck = {h.kind for h in aftermath.harms if h.start <= run.end and h.end >= run.start}
        if not _is_warranted(run, struck):
            yield f"ending: {run.name} is {run.status} for no good reason: {'; '.join(run.causes)}"


def _is_warranted(run: Ending, struck: set[str]) -> bool:
    share = _SHARE_THAT_REACHES_A_LIMIT
    match run.status:
        case "over-budget":
            return bool(run.budget_usd) and run.usd >= share * run.budget_usd
        case "past-deadline":
            return bool(run.deadline) and run.end - run.start >= share * run.deadline
        case "failed" if "deletion" not in struck:
            return "disk" in struck and all(map(_NAMES_A_FULL_DISK.search, run.causes))
        case "failed" | "cancelled":
            return "deletion" in struck
    return run.status == "succeeded"
