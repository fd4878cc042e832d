"""Starts a program, and prints its results and failures."""

import json
import signal
import statistics
import sys
import time
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NoReturn

VALUES_PER_MB = 250_000  # of float32


def run(main: Callable[[SimpleNamespace], None]) -> None:
    """Calls `main` with the only argument, a JSON object that the workload has checked."""
    for number in (signal.SIGTERM, signal.SIGHUP):  # so that what was started gets stopped
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    main(SimpleNamespace(**json.loads(sys.argv[1])))


def fail(reason: str) -> NoReturn:
    sys.exit(f"error: {reason}")


def say(line: str) -> None:
    """Prints a line in one write, so that other output cannot land inside it."""
    sys.stdout.write(f"{line}\n")
    sys.stdout.flush()


def report(**result: Any) -> None:
    say(f"result: {json.dumps(result)}")


def timed(action: Callable[[], object]) -> float:
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


def report_transfers(
    args: SimpleNamespace, transfer: Callable[[int], float], verb: str = "sent", prefix: str = ""
) -> None:
    """Prints what ncluster's benchmarks print. `transfer` makes the nth, and gives its seconds."""
    times_ms = []
    for number in range(args.iters):
        seconds = transfer(number)
        times_ms.append(1000 * seconds)
        say(
            f"{prefix}{number:03d}/{args.iters} {verb} {args.total_mb} MBs "
            f"in {times_ms[-1]:.1f} ms: {args.total_mb / seconds:.2f} MB/second"
        )
    counted = times_ms[args.warmup_iters :]
    median, mean = statistics.median(counted), statistics.fmean(counted)
    say(f"min: {min(counted):8.2f}, median: {median:8.2f}, mean: {mean:8.2f}")
