"""Reads what a job's runs have left, for the checks."""

import json
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from gpufleet.checkpoint import Repository, entries, layout
from gpufleet.control.attempt.verdicts import verdict_on
from gpufleet.control.state import RunState, replay
from gpufleet.control.sweep.views import as_trial
from gpufleet.records.runs import RunRecord
from gpufleet.store import open_store
from perf.campaign import trainer
from perf.campaign.checks import Arrival, Checkpoints, Ending
from perf.campaign.plan import NODES
from perf.campaign.world import World


def notes_in(world: World, what: str) -> list[list]:
    """Returns the run, attempt, part and time of each of the trainer's notes of a kind."""
    lines = (world.shared_folder / trainer.NOTES_FILE).read_text().split("\n")[:-1]
    return [json.loads(line)[1:] for line in lines if line.startswith(f'["{what}"')]


def arrivals(world: World, run: RunState, *, is_given_up: bool) -> Iterator[Arrival]:
    run_id, finished = run.submitted.run_id, defaultdict(list)
    for noted_run, attempt, part, at in notes_in(world, "finished"):
        if noted_run.partition(".")[0] == run_id:
            finished[attempt, part if run.job.matrix else None].append(at)
    if run.job.matrix:
        for trial in (each for each in run.sweep.trials.values() if each.starts):
            ends = [at for (_, part), [at] in finished.items() if part == trial.number]
            has_succeeded = trial.state == "succeeded"
            yield _arrival(run, trial.number, int(trial.plan.values["STEPS"]), has_succeeded, ends)
    else:
        ends = [max(times) for times in finished.values() if len(times) == NODES]
        for rank in range(NODES):
            has_succeeded = run.verdict.status == "succeeded" and not is_given_up
            yield _arrival(run, rank, int(run.job.env["STEPS"]), has_succeeded, ends)


def _arrival(run: RunState, part: int, steps: int, succeeded: bool, ends: list[float]) -> Arrival:
    folder, undisturbed = run.submitted.output / str(part), trainer.undisturbed(part, steps)
    files = trainer.last_outputs(undisturbed[-1], "LARGE" in run.job.env and part == 0)
    return Arrival(
        f"part {part} of {run.submitted.run_id}",
        _content(folder / trainer.RESULT).decode().split(),
        undisturbed,
        [name for name, content in files.items() if _content(folder / name) != content],
        succeeded,
        max(ends, default=None),
    )


def _content(path: Path) -> bytes:
    return path.read_bytes() if path.is_file() and not path.is_symlink() else b""


def endings(world: World, runs: Sequence[RunState]) -> Iterator[Ending]:
    ends = [*(run.submitted.at for run in runs[1:]), time.time()]
    for run, end in zip(runs, ends, strict=True):
        failed = [trial.result for trial in run.sweep.those("failed")]
        causes = [f"{verdict_on(result.ending).detail} {result.note}" for result in failed]
        is_the_trials = causes and run.attempts[-1].ended.reason == "failed"
        yield Ending(
            run.submitted.run_id,
            run.verdict.status,
            causes if is_the_trials else [*causes, run.verdict.detail],
            run.submitted.at,
            run.verdict.at,
            world.spent(run.submitted.at, end),
            run.job.limits.budget_usd,
            run.job.limits.deadline,
        )


def checkpoints(records: Sequence[RunRecord], said: str) -> list[Checkpoints]:
    """Returns what the runs show of the job's checkpoints, or of each trial's in a sweep.

    `said` is what the controllers have shown. A trial's log is only in the records.
    """
    runs = [replay(record.journal.events) for record in records]
    if not runs[0].job.matrix:
        return [_checkpoints(runs, said)]
    found = []
    for number in runs[0].sweep.trials:
        views = [as_trial(run, run.sweep.trials[number]) for run in runs]
        logs = (
            record.store.get(record.of_trial(number).log_key(attempt.started.number, 0)) or b""
            for record, view in zip(records, views, strict=True)
            for attempt in view.attempts
        )
        found.append(_checkpoints(views, b"".join(logs).decode()))
    return found


def _checkpoints(runs: Sequence[RunState], said: str) -> Checkpoints:
    urls = [attempt.started.store for run in runs for attempt in run.attempts]
    logs = [
        [entries.decode(store.read(f"{layout.LOG}/{slot}")) for slot in store.children(layout.LOG)]
        for store in map(open_store, set(urls))
    ]
    kept = Repository(urls[-1]).checkpoints(final=True) if urls else []
    has_a_final = any(each.final for each in kept)
    if not kept:
        return Checkpoints(said, 0, has_a_final, logs)
    with tempfile.TemporaryDirectory(prefix="campaign-") as folder:
        restored = Repository(urls[-1]).restore(Path(folder, "restored"))
    return Checkpoints(said, restored.step, has_a_final, logs)
