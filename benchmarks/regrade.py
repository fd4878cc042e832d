"""Reads a run's folder again, by a scenario. The run may be CloudAI's, or one made by hand."""

from functools import partial
from pathlib import Path

from gpufleet.benchmarks import verdicts
from gpufleet.benchmarks.plan import Iteration, Part, ScenarioPlan
from gpufleet.benchmarks.results import RESULTS_FILE, IterationResult, Results
from gpufleet.benchmarks.scripts.batch import EXIT_CODE
from gpufleet.benchmarks.verdicts import Exit, Verdict
from gpufleet.errors import BadInput


def regrade(plan: ScenarioPlan, folder: Path) -> Results:
    """Returns the results in a run's folder, judged again by the plan's scenario.

    Weights and ideals are the scenario's. What did not pass when it ran stays as it was.
    """
    before = Results.read(folder) if (folder / RESULTS_FILE).exists() else None
    known = {outcome.folder: outcome for outcome in before.outcomes} if before else {}
    outcomes = []
    for entry in plan.scenario.entries:
        for run in plan.runs(entry):
            is_there = run.folder in known or (folder / run.folder).is_dir()
            if run.iteration and not is_there and (before or not entry.iterations):
                break
            outcomes.append(_outcome(run, known.get(run.folder), folder / run.folder))
    if not any((folder / outcome.folder).is_dir() for outcome in outcomes):
        raise BadInput(f"{folder} holds no test of the scenario {plan.scenario.name}")
    if before:
        return before.model_copy(update={"outcomes": tuple(outcomes)})
    return plan.results(outcomes, at := folder.stat().st_mtime, at)


def _outcome(run: Iteration, before: IterationResult | None, folder: Path) -> IterationResult:
    planned = run.planned()
    before = before or planned
    nodes = before.nodes or tuple(f"rank {rank}" for rank in range(run.step.demand.count))
    found = {key: getattr(before, key) for key in ("status", "reason", "started", "ended", "nodes")}
    if before.status in ("planned", "passed"):
        parts = [part for part in run.step.parts if part.role == "test" or _ran(part, folder)]
        found |= verdicts.with_hooks(parts, partial(_judge, nodes, folder)).for_outcome()
    return planned.model_copy(update=found)


def _ran(part: Part, folder: Path) -> bool:
    return (folder / part.folder / "stdout.txt").exists()


def _judge(nodes: tuple[str, ...], folder: Path, part: Part) -> Verdict:
    if not _ran(part, folder):
        return Verdict("failed", "it left no stdout.txt")
    code = verdicts.text_of(folder / part.folder / EXIT_CODE).strip()
    bad_exit = Exit(None, int(code)) if code.isdecimal() and int(code) else None
    return verdicts.judge(part, nodes, folder / part.folder, bad_exit)
