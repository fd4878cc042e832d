"""Measures how near the deadline policy comes to perfect foresight, and how fast `simulate` is.

Run it with `python -m perf.simulate TRACES`, where TRACES holds aws-v100 and gcp-h100.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

from perf.measure import Row, report, sample

GPUFLEET = Path(sys.executable).with_name("gpufleet")
READ_ONLY = "import json, numpy, pathlib, sys; [json.loads(f.read_text()) for f in {files}]"
# Traces, nodes, work, deadline, restart, checkpoint GB, and the time between starts.
REFERENCE = [
    ("aws-v100", 1, "40h", "60h", "13m", 50, "30h"),
    ("gcp-h100", 1, "35h", "52h", "10m", 50, "10h"),
    ("gcp-h100", 2, "35h", "52h", "10m", 50, "10h"),
]
OTHERS = [
    ("aws-v100", 1, "11h", "13h", "7m", 10, "37h"),
    ("aws-v100", 1, "17h", "50h", "25m", 300, "37h"),
    ("gcp-h100", 1, "9h", "11h", "20m", 200, "11h"),
    ("gcp-h100", 2, "70h", "120h", "30m", 500, "11h"),
]


def simulate(traces: Path, case: tuple[str, int, str, str, str, int, str]) -> list[str | Path]:
    name, *values, _ = case
    flags = ("--nodes", "--work", "--deadline", "--restart", "--checkpoint-gb")
    given = [f"{flag}={value}" for flag, value in zip(flags, values, strict=True)]
    return [GPUFLEET, "simulate", "--traces", traces / name, *given, "--json"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", type=Path)
    parser.add_argument("--runs", type=int, default=9)
    options = parser.parse_args()

    print("Cost over the optimum: gpufleet, cheapest first, on demand; then starts and misses")
    for case in (*REFERENCE, *OTHERS):
        found = json.loads(
            subprocess.check_output([*simulate(options.traces, case), f"--every={case[-1]}"])
        )
        keys = ("usd", "cheapest_first_usd", "on_demand_usd")
        ratios = "".join(f"{found[key] / found['optimum_usd']:8.3f}" for key in keys)
        missed = sum(not start["finished"] for start in found["starts"])
        print(f"{' '.join(map(str, case)):36}{ratios}{len(found['starts']):5}{missed:3}")

    largest = REFERENCE[0]
    read = READ_ONLY.format(files="pathlib.Path(sys.argv[1]).glob('*.json')")
    baseline: list[str | Path] = [sys.executable, "-c", read, options.traces / largest[0]]
    commands = (simulate(options.traces, largest), baseline)
    ours, floor = zip(*([sample(c) for c in commands] for _ in range(options.runs)), strict=True)
    report(
        [
            Row("gpufleet simulate, with its optimum", ours, 1),
            Row("baseline: import numpy, and read the traces", floor),
        ]
    )


if __name__ == "__main__":
    main()
