"""Measures how late a dependent test starts, and how long a dry run of 1,000 tests takes.

Run it with `python -m perf.bench`. Each test prints the time, so a delay runs from one
test's last act to the next one's first. The baselines are a loop that polls every second, as
CloudAI's does, and reading the same file with tomllib and writing as many scripts.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

from perf.measure import Row, Sample, report, sample
from tests.support.workspace import Workspace

CLOCK = "date +%s.%N"
BARE_DRY_RUN = """
import pathlib, sys, tempfile, tomllib
out = pathlib.Path(tempfile.mkdtemp(dir="."))
for test in tomllib.loads(pathlib.Path(sys.argv[1]).read_text())["Tests"]:
    (out / test["id"] / "0").mkdir(parents=True)
    (out / test["id"] / "0" / "script.sh").write_text(repr(test))
"""


def chain(settings: list[str]) -> str:
    entries = [
        f'[[Tests]]\nid = "t{n}"\n{own}\n'
        + f'[[Tests.dependencies]]\ntype = "start_post_comp"\nid = "t{n - 1}"\ntime = 0\n' * (n > 0)
        for n, own in enumerate(settings)
    ]
    return 'name = "chain"\n' + "".join(entries)


def delays(printed: list[str]) -> list[Sample]:
    times = [list(map(float, text.split())) for text in printed]
    return [Sample(after[0] - before[-1], 0) for before, after in pairwise(times)]


def conducted(user: Workspace, commands: list[str], *where: str) -> list[Sample]:
    shell = 'test_template_name = "Shell"\ncmd_args.cmd = '
    user.write("chain.toml", chain([shell + json.dumps(command) for command in commands]))
    done = user.json("bench", "run", *where, "--test-scenario", "chain.toml")
    folders = [Path(done["output_dir"], test["folder"]) for test in done["tests"]]
    return delays([(folder / "stdout.txt").read_text() for folder in folders])


def polled(commands: list[str]) -> list[Sample]:
    printed = []
    for command in commands:
        child = subprocess.Popen(["bash", "-c", command], stdout=subprocess.PIPE, text=True)
        while child.poll() is None:
            time.sleep(1)
        printed.append(child.communicate()[0])
    return delays(printed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=15)
    parser.add_argument("--tests", type=int, default=1000)
    args = parser.parse_args()
    lengths = random.Random(0)
    commands = [f"{CLOCK}; sleep {lengths.random():.2f}; {CLOCK}" for _ in range(args.runs + 1)]
    with tempfile.TemporaryDirectory() as folder:
        user = Workspace(folder)
        for scheduler in ("standalone", "slurm"):
            user.write(f"{scheduler}.toml", f'name = "here"\nscheduler = "{scheduler}"\n')
        user.stack("pair", nodes=2)
        user.gpufleet("up", "--stack", "pair", "--yes")
        alone = conducted(user, commands, "--system-config", "standalone.toml")
        on_fleet = conducted(user, commands, "--stack", "pair")
        nccl = 'test_template_name = "NcclTest"\nnum_nodes = 2\ncmd_args.iters = {}'
        user.write("many.toml", chain([nccl.format(n + 1) for n in range(args.tests)]))
        ours = ["gpufleet", "bench", "dry-run", "--system-config=slurm.toml"]
        ours.append("--test-scenario=many.toml")
        dry, bare = (
            [sample(command, user.root, user.env) for _ in range(min(args.runs, 5))]
            for command in (ours, [sys.executable, "-c", BARE_DRY_RUN, "many.toml"])
        )
    report(
        [
            Row("a dependent test's delay, standalone", alone, 0.2),
            Row("the same, on a local fleet", on_fleet, 0.2),
            Row("baseline: polling every second", polled(commands)),
            Row(f"dry run of {args.tests:,} NCCL tests for Slurm", dry, 2),
            Row("baseline: tomllib, and a file for each", bare),
        ]
    )


if __name__ == "__main__":
    main()
