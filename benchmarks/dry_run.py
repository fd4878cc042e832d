"""Writes the folders and scripts of a run, and runs nothing."""

import time
from pathlib import Path
from posixpath import normpath

from gpufleet.benchmarks.place import Place
from gpufleet.benchmarks.plan import Iteration, ScenarioPlan
from gpufleet.benchmarks.results import Results
from gpufleet.benchmarks.scripts import batch
from gpufleet.benchmarks.scripts.on_nodes import NodeFolder, named_for_rank, scripts_for

_ANY_PORT = 29_500


def dry_run(plan: ScenarioPlan, folder: Path) -> Results:
    outcomes = []
    for run in plan.foreseen():
        nodes = run.step.demand.first_choice()
        for name, text in _files(plan.place, run, nodes, folder).items():
            path = folder / run.folder / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text, "utf-8")
        outcomes.append(run.planned().model_copy(update={"nodes": nodes}))
    results = plan.results(outcomes, now := time.time(), now)
    results.write(folder)
    return results


def _files(place: Place, run: Iteration, nodes: tuple[str, ...], folder: Path) -> dict[str, str]:
    files = batch.programs(run)
    if place.scheduler == "slurm":
        return files | batch.batch_files(place, run, nodes)
    roots = {n: f"{place.run_path(n, 'RUN')}/work" if place.inventory else folder for n in nodes}
    for part in run.step.parts:
        node_folders = [
            NodeFolder(n, normpath(f"{roots[n]}/{run.folder}/{part.folder}")) for n in nodes
        ]
        for rank, scripts in enumerate(scripts_for(place, part, node_folders, _ANY_PORT)):
            for name, text in scripts.texts.items():
                files[f"{part.folder}/{named_for_rank(name, rank)}"] = text
    return files
