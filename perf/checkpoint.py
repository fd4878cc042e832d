"""Measures the speed and memory of saving and restoring checkpoints, beside other tools.

Run it with `python -m perf.checkpoint [speed] [s3] [large] [files]`. Every figure is a
whole command on incompressible data that is in the page cache. gpufleet syncs for itself, and so
does `restic backup`; the other commands are followed by `sync`. `large` needs 30 GiB of free disk.
"""

import argparse
import os
import shlex
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from gpufleet.agent.ports import free_ports
from perf.measure import Row, Sample, report, sample

MAX_MIB = 256
ENVIRONMENT = {
    "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    "RESTIC_PASSWORD": "benchmark",
    "AWS_ACCESS_KEY_ID": "testing",
    "AWS_SECRET_ACCESS_KEY": "testing",
    "AWS_EC2_METADATA_DISABLED": "true",
}


class Bench:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.samples: dict[str, list[Sample]] = defaultdict(list)

    def run(self, line: str) -> Sample:
        os.sync()  # no command pays for the one before it
        return sample(["sh", "-ec", line], self.folder, ENVIRONMENT | {"HOME": str(self.folder)})

    def time(self, name: str, line: str) -> None:
        # A VM hands free memory back to its host, and whichever command takes it next pays dearly.
        self.run(f"{shlex.quote(sys.executable)} -c 'bytes([1]) * (2 << 30)'")
        self.samples[name].append(self.run(line))

    def median(self, name: str) -> float:
        return statistics.median(each.seconds for each in self.samples[name])

    def fill(self, files: int, bytes_each: int) -> None:
        for number in range(files):
            path = self.folder / "data" / f"{number // 1000}" / f"{number}"
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("wb") as file:
                for offset in range(0, bytes_each, 1 << 20):
                    file.write(os.urandom(min(1 << 20, bytes_each - offset)))

    def round_trip(self, label: str, store: str = "store") -> None:
        store = shlex.quote(store)
        self.time(f"{label}: save", f"gpufleet checkpoint save data {store} --step 1")
        self.time(f"{label}: save again", f"gpufleet checkpoint save data {store} --step 2")
        self.time(f"{label}: restore", f"gpufleet checkpoint restore {store} out")
        self.run("diff -r data out; rm -rf out store")

    def rows(self, target_seconds: dict[str, float] | None = None) -> list[Row]:
        targets = {name: round(seconds, 2) for name, seconds in (target_seconds or {}).items()}
        return [
            Row(name, samples, targets.get(name), None if "baseline" in name else MAX_MIB)
            for name, samples in self.samples.items()
        ]


def speed(bench: Bench, runs: int) -> list[Row]:
    copy, backup, restore = (
        "baseline: cp, sync",
        "baseline: restic backup",
        "baseline: restic restore",
    )
    bench.fill(1, 1 << 30)
    for _ in range(runs):
        bench.round_trip("1 GiB")
        bench.time(copy, "cp -R data out; sync")
        bench.run("rm -rf out; restic --repo store init")
        bench.time(backup, "restic --repo store backup data")
        bench.time(restore, "restic --repo store restore latest --target out; sync")
        bench.run("rm -rf out store")
    save_seconds = min(bench.median(backup) / 3, bench.median(copy) * 2)
    return bench.rows({"1 GiB: save": save_seconds, "1 GiB: restore": bench.median(restore) / 3})


def s3(bench: Bench, runs: int) -> list[Row]:
    bench.fill(1, 1 << 30)
    for _ in range(runs):
        with moto() as endpoint:
            remote = f"\":s3,provider=Other,env_auth,region=us-east-1,endpoint='{endpoint}':b00\""
            bench.run(f"rclone mkdir {remote}")
            bench.round_trip("1 GiB, moto", f"s3://b00/ours?region=us-east-1&endpoint={endpoint}")
            bench.time("baseline: rclone copy to moto", f"rclone copy data {remote}/theirs")
            bench.time("baseline: rclone copy back", f"rclone copy {remote}/theirs out; sync")
            bench.run("rm -rf out")
    return bench.rows()


def large(bench: Bench, runs: int) -> list[Row]:
    bench.fill(1, 10 << 30)
    bench.round_trip("10 GiB")
    return bench.rows()


def files(bench: Bench, runs: int) -> list[Row]:
    bench.fill(100_000, 4096)
    bench.round_trip("100,000 files of 4 KiB")
    return bench.rows()


@contextmanager
def moto() -> Iterator[str]:
    """Runs a moto server, and yields its URL.

    It has a process of its own: a child's peak memory counts its parent's at the fork.
    """
    address = "127.0.0.1", free_ports(1)[0]
    command = [sys.executable, "-m", "moto.server", "-H", address[0], "-p", str(address[1])]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            while not _listens(address):
                if server.poll() is not None:
                    raise SystemExit("moto did not start; run: scripts/setup dev")
                time.sleep(0.1)
            yield f"http://{address[0]}:{address[1]}"
        finally:
            server.terminate()


def _listens(address: tuple[str, int]) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(address) == 0


def main() -> None:
    suites = {suite.__name__: suite for suite in (speed, s3, large, files)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help="all, if none is named")
    parser.add_argument("--runs", type=int, default=3, help="of speed and s3")
    parser.add_argument("--folder", help="on the disk to measure (default: the temporary folder)")
    arguments = parser.parse_args()
    chosen = arguments.suites or list(suites)
    if unknown := set(chosen) - set(suites):
        parser.error(f"there is no suite {min(unknown)}; use {', '.join(suites)}")
    for suite, tool in (("speed", "restic"), ("s3", "rclone")):
        if suite in chosen and not shutil.which(tool):
            raise SystemExit(f"{suite} needs {tool}; run: sudo apt-get install {tool}")
    rows = []
    for name in chosen:
        with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
            rows += suites[name](Bench(Path(folder)), arguments.runs)
    report(rows)


if __name__ == "__main__":
    main()
