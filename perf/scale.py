"""Measures how a run's phases and its controller grow with the fleet, and a preview with it.

Run it with `python -m perf.scale`. The smallest fleet is the baseline. Local nodes
share this machine's cores, so whatever real nodes would do side by side adds up here.
"""

import argparse
import re
import tempfile
import time
from pathlib import Path

import psutil

from gpufleet.clouds.local import destroy_folder
from gpufleet.records.runs import RunRecord
from gpufleet.stack.backend import Backend
from perf.measure import Row, report, sample
from perf.preview import FLEET, PREVIEW
from tests.review.support import OHIO, commit, stack
from tests.support.recovery import counting_job, node_ids, wait_at
from tests.support.workspace import Workspace

PHASES = {
    "launch, s": ("LaunchStarted", "FleetReady"),
    "deploy, s": ("FleetReady", "Deployed"),
    "destroy, s": ("Collected", "Released"),
}


def one_run(user: Workspace, nodes: int) -> dict[str, float]:
    counting_job(user, {"nodes": nodes, "market": "spot"}, stops=[3, 3], end=3)
    run = user.start("run", "job.yaml")
    run.wait_for("Sending the code")
    started = time.perf_counter()
    wait_at(run, 1, 3, nodes)
    figures = {"start and first commit, s": time.perf_counter() - started}

    doomed, started = node_ids(user)[-1], time.perf_counter()
    destroy_folder(doomed)
    wait_at(run, 2, 3, nodes)
    figures["recovery, s"] = time.perf_counter() - started

    status = Path(f"/proc/{run.process.pid}/status").read_text()
    figures["controller, MiB"] = int(re.search(r"VmHWM:\s*(\d+)", status)[1]) / 1024
    figures["controller, threads"] = int(re.search(r"Threads:\s*(\d+)", status)[1])
    figures["controller, CPU s"] = sum(psutil.Process(run.process.pid).cpu_times()[:2])
    for node in node_ids(user):
        Path(node, ".gpufleet/jobs/job/work/proceed").touch()
    if run.finish():
        raise SystemExit(run.stderr)

    journal = RunRecord(Backend((user.home / "state").as_uri()).records, "job", 1).journal
    first = {type(event).__name__: event.at for event in reversed(journal.events)}
    return {name: first[end] - first[start] for name, (start, end) in PHASES.items()} | figures


def one_preview(nodes: int) -> Row:
    with tempfile.TemporaryDirectory() as folder:
        user = Workspace(folder)
        stack(user, "train", {**FLEET, "nodes": nodes - 1}, OHIO)
        commit(user.root)
        stack(user, "train", {**FLEET, "nodes": nodes}, OHIO)
        return Row(
            f"preview, one node added to make {nodes}", [sample(PREVIEW, user.root, user.env)]
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, nargs="*", default=[4, 16, 64])
    parser.add_argument("--previews", type=int, nargs="*", default=[4, 64, 256])
    options, columns = parser.parse_args(), []
    for nodes in options.nodes:
        with tempfile.TemporaryDirectory() as folder:
            user = Workspace(folder)
            try:
                columns.append({"nodes": nodes} | one_run(user, nodes))
            finally:
                user.kill_everything()
    for name in columns[0] if columns else ():
        print(f"{name:28}", *(f"{column[name]:8.1f}" for column in columns))
    report([one_preview(nodes) for nodes in options.previews])


if __name__ == "__main__":
    main()
