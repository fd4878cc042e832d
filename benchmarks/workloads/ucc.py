"""Runs ucc_perftest, of Unified Collective Communication."""

import re
from collections.abc import Sequence
from itertools import pairwise
from typing import Literal

from gpufleet.benchmarks.results import Measurement, Point
from gpufleet.benchmarks.workloads.arguments import (
    Arguments,
    Size,
    extra_words,
    flags,
    image_needs,
    shell_line,
    size_in_bytes,
)
from gpufleet.benchmarks.workloads.base import Command, Needs, Output, Setting, Unusable, Workload
from gpufleet.benchmarks.workloads.reading import (
    NUMBER,
    first,
    only_line,
    quoted,
    refuse_failures,
    whole_lines,
)
from gpufleet.errors import BadInput

_CELL = rf"\s+({NUMBER}|N/A)"
# Count and size; then time as avg, min and max; then bandwidth as avg, max and min.
_ROW = re.compile(rf"\s+(\d+|N/A)\s+(\d+|N/A)\s+({NUMBER})\s+{NUMBER}\s+{NUMBER}{_CELL * 3}")


class UccArguments(Arguments):
    docker_image_url: str = "nvcr.io/nvidia/pytorch:24.02-py3"
    collective: Literal[
        "allgather", "allgatherv", "allreduce", "alltoall", "alltoallv", "barrier", "bcast",
        "gather", "gatherv", "reduce", "reduce_scatter", "reduce_scatterv", "scatter", "scatterv",
        "memcpy", "reducedt", "reducedt_strided",
    ] = "alltoall"  # fmt: skip
    b: Size = "1"
    e: Size = "8M"
    gen: str | None = None


class UCCTest(Workload):
    name = "UCCTest"

    def needs(self, setting: Setting) -> Needs:
        return image_needs(UccArguments.of(setting).docker_image_url)

    def command(self, setting: Setting) -> Command:
        args = UccArguments.of(setting)
        _counts(setting, args)
        folder = "/opt/hpcx/ucc/bin/" if args.docker_image_url else ""
        words = [f"{folder}ucc_perftest", "-c", args.collective, "-b", args.b, "-e", args.e]
        words += [*flags({"gen": args.gen}), "-m", "cuda", "-F"]
        image = args.docker_image_url or None
        return Command(shell_line(words, setting), "mpi", image, needs_cuda_toolkit=True)

    def parse(self, setting: Setting, outputs: Sequence[Output]) -> Measurement:
        refuse_failures(outputs, r"\bUCC\s+ERROR\b|^UCC error|^Benchmark failed")
        args, text = UccArguments.of(setting), first(outputs).stdout
        lines = whole_lines(text)
        only_line(lines, r"\s*Count\s+Size\s+Time, us\s+.*andwidth, GB/s", "the table's heading")
        rows = [_row(line) for line in lines if re.match(r"\s+(\d|N/A)", line)]
        if not rows or not text.endswith("\n"):
            raise Unusable("the output is cut short")
        if rows[0][1] == "N/A":
            return _rate(float(rows[0][3]))
        due = _counts(setting, args)
        if not args.gen and [row[1] for row in rows] != list(map(str, due)):
            raise Unusable(
                f"the output is cut short or interleaved: {len(rows)} rows of {len(due)}"
            )
        curve = tuple(map(_point, rows))
        peaks = [point.gb_per_second for point in curve if point.gb_per_second is not None]
        if not peaks:
            return _rate(float(rows[-1][3]), curve)
        return Measurement(metric="peak bus bandwidth", value=max(peaks), unit="GB/s", curve=curve)


def _counts(setting: Setting, args: UccArguments) -> list[int]:
    """Returns the counts for which the table must have rows.

    It has no last line, so only its rows tell that it is whole.
    """
    given = {"-b": args.b, "-e": args.e, "-f": "2"} | dict(pairwise(extra_words(setting)))
    try:
        count, last, factor = (size_in_bytes(given[flag]) for flag in ("-b", "-e", "-f"))
    except ValueError as error:
        raise BadInput(f"extra_cmd_args: {error}") from error
    if count > last or factor < 2:
        raise BadInput("cmd_args.b must be at most e, and -f at least 2")
    counts = [count]
    while 0 < counts[-1] * factor <= last:
        counts.append(counts[-1] * factor)
    return counts


def _row(line: str) -> re.Match[str]:
    if row := _ROW.fullmatch(line):
        return row
    raise Unusable(f"a row is cut short or interleaved: {quoted(line)}")


def _point(row: re.Match[str]) -> Point:
    _, size, time_us, mean, _, least = row.groups()
    if size == "N/A":
        raise Unusable(f"the output of several runs is interleaved at {quoted(row[0])}")
    # For gather and scatter there is only the slowest rank's.
    bandwidth = next((float(cell) for cell in (mean, least) if cell != "N/A"), None)
    return Point(size_bytes=int(size), gb_per_second=bandwidth, latency_us=float(time_us))


def _rate(time_us: float, curve: tuple[Point, ...] = ()) -> Measurement:
    """Returns operations per second, for what has no bandwidth, such as a barrier."""
    if not time_us:
        raise Unusable("the operation took no time, so it cannot have run")
    return Measurement(metric="operations", value=1e6 / time_us, unit="1/s", curve=curve)
