"""Measures all-reduce with torch.distributed: NCCL on GPUs, and gloo without."""

from collections.abc import Sequence

from pydantic import Field, PositiveFloat, PositiveInt

from gpufleet.benchmarks.results import Measurement, Point
from gpufleet.benchmarks.workloads.arguments import Arguments, Count, Size, Whole, size_in_bytes
from gpufleet.benchmarks.workloads.base import Command, Needs, Output, Setting, Workload
from gpufleet.benchmarks.workloads.reading import first
from gpufleet.benchmarks.workloads.shipping import (
    TORCH,
    Device,
    Result,
    program,
    refuse_extra_args,
    refuse_failed_programs,
)
from gpufleet.errors import BadInput


class AllReduceArguments(Arguments):
    minbytes: Size = "1K"
    maxbytes: Size | None = None
    stepfactor: Count = Field(4, ge=2)
    iters: Count = 20
    warmup_iters: Whole = 5


class _Result(Result):
    device: Device
    ranks: int = Field(ge=2)
    seconds_by_size: list[tuple[PositiveInt, PositiveFloat]] = Field(min_length=1)


class AllReduce(Workload):
    name = "AllReduce"

    def needs(self, setting: Setting) -> Needs:
        return TORCH

    def command(self, setting: Setting) -> Command:
        refuse_extra_args(setting)
        args = AllReduceArguments.of(setting)
        smallest = size_in_bytes(args.minbytes)
        largest = size_in_bytes(args.maxbytes) if args.maxbytes else None
        if smallest < 4:
            raise BadInput(f"cmd_args.minbytes is {args.minbytes}; one value takes 4 bytes")
        if largest is not None and largest < smallest:
            raise BadInput(f"cmd_args.maxbytes is {args.maxbytes}, and minbytes {args.minbytes}")
        resolved = {"minbytes": smallest, "maxbytes": largest, "gpus": setting.gpus_per_node}
        return program("all_reduce", args.model_dump() | resolved)

    def parse(self, setting: Setting, outputs: Sequence[Output]) -> Measurement:
        refuse_failed_programs(outputs)
        result = _Result.printed_in(first(outputs))
        # As in nccl-tests: what each rank's link carries for each byte that is reduced.
        carried = 2 * (result.ranks - 1) / result.ranks
        curve = tuple(
            Point(size_bytes=size, gb_per_second=carried * size / time / 1e9, latency_us=time * 1e6)
            for size, time in result.seconds_by_size
        )
        return Measurement(
            metric=f"peak bus bandwidth on {result.device}",
            value=max(point.gb_per_second or 0 for point in curve),
            unit="GB/s",
            curve=curve,
            details={"ranks": result.ranks},
        )
