"""Measures how long `probe report` takes on a million records, as a whole process.

Run it with `python -m perf.probe_report`. The file takes about 480 MB.
"""

import argparse
import random
import sys
import tempfile
from pathlib import Path

from gpufleet.fleet.probe.logbook import as_line
from gpufleet.fleet.probe.places import Candidate
from gpufleet.fleet.probe.trial import Trial
from gpufleet.market.offer import Offer
from gpufleet.spec.terms import Gpu
from perf.measure import Row, report, sample

GPUFLEET = Path(sys.executable).with_name("gpufleet")
PARSE_ONLY = "import json, sys\nfor line in open(sys.argv[1]): json.loads(line)"
OFFERS = [
    Offer(cloud, region, zone, machine, Gpu("T4"), "on-demand", 0.53, on_demand_usd_per_hour=0.53)
    for cloud, region, zones, machine in (
        ("aws", "us-east-1", [f"use1-az{n}" for n in range(1, 7)], "g4dn.xlarge"),
        ("gcp", "us-central1", [f"us-central1-{c}" for c in "abcf"], "n1-standard-4"),
    )
    for zone in zones
]


def write_records(path: Path, count: int) -> None:
    """Writes made-up trials, in the lines that `probe run` writes. One in ten fails."""
    chance, at = random.Random(0), 1.7e9
    with path.open("wb") as file:
        for number in range(count):
            offer, seconds = OFFERS[number % len(OFFERS)], chance.lognormvariate(3, 0.5)
            trial = Trial(offer, 1, seconds, seconds + chance.uniform(10, 40))
            if chance.random() < 0.1:
                trial = Trial(offer, 1, failure="capacity", error=f"no room for request {number}")
            at += chance.expovariate(1 / 60)
            file.write(as_line(trial, Candidate(offer, 0.16), at, 0.01))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--records", type=int, default=1_000_000)
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "probes.jsonl")
        write_records(path, options.records)
        command = [GPUFLEET, "probe", "report", path]
        target = 10 if options.records == 1_000_000 else None
        cases = [
            ("gpufleet probe report", command, target),
            ("gpufleet probe report --json", [*command, "--json"], target),
            ("gpufleet probe report --html", [*command, "--html", Path(folder, "a.html")], target),
            ("baseline: json.loads of each line", [sys.executable, "-c", PARSE_ONLY, path], None),
        ]
        rounds = [[sample(command) for _, command, _ in cases] for _ in range(options.runs)]
    print(f"{options.records:,} records")
    by_case = zip(cases, zip(*rounds, strict=True), strict=True)
    report([Row(name, samples, seconds) for (name, _, seconds), samples in by_case])


if __name__ == "__main__":
    main()
