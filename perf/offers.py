"""Measures how quickly `offers` and `--help` answer, as whole processes.

Run it with `python -m perf.offers CATALOG`, where CATALOG holds gcp/vms.csv.
"""

import argparse
import csv
import sys
import tempfile
from pathlib import Path

from perf.measure import Row, report, sample

BIN = Path(sys.executable).parent
READ_ONLY = "import csv, sys; rows = list(csv.DictReader(open(sys.argv[1])))"


def multiplied(catalog: Path, times: int, folder: Path) -> Path:
    """Writes a catalog with the same machines in `times` as many regions, and returns its folder.

    So the matches grow with the rows.
    """
    (folder / "gcp").mkdir()
    with (catalog / "gcp/vms.csv").open() as source, (folder / "gcp/vms.csv").open("w") as sink:
        reader = csv.DictReader(source)
        writer = csv.DictWriter(sink, reader.fieldnames or [])
        writer.writeheader()
        for row in reader:
            for copy in range(times):
                writer.writerow(
                    row | {key: f"c{copy}-{row[key]}" for key in ("Region", "AvailabilityZone")}
                )
    return folder


def offers(catalog: Path) -> list[str | Path]:
    return [BIN / "gpufleet", "offers", "--catalog", catalog, "--gpu", "T4:1", "--json"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("catalog", type=Path)
    parser.add_argument("--runs", type=int, default=15)
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        large = multiplied(options.catalog, 10, Path(folder))
        cases: list[tuple[str, list[str | Path], float | None, float | None]] = [
            ("gpufleet offers", offers(options.catalog), 0.35, 80),
            ("gpufleet offers, ten times the rows", offers(large), None, None),
            (
                "baseline: csv.DictReader of the same file",
                [sys.executable, "-c", READ_ONLY, options.catalog / "gcp/vms.csv"],
                None,
                None,
            ),
            ("gpufleet --help", [BIN / "gpufleet", "--help"], 0.2, None),
            ("baseline: pyinfra --help", [BIN / "pyinfra", "--help"], None, None),
        ]
        # In turns, so that a busy moment falls on every case alike.
        rounds = [[sample(command) for _, command, _, _ in cases] for _ in range(options.runs)]
    by_case = zip(cases, zip(*rounds, strict=True), strict=True)
    report([Row(name, samples, seconds, mib) for (name, _, seconds, mib), samples in by_case])


if __name__ == "__main__":
    main()
