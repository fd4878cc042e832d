"""Measures each node's own speed: its slowest GPU's, or its CPU's where it has none."""

from collections.abc import Sequence
from statistics import fmean
from typing import ClassVar, Literal

from pydantic import Field, PositiveFloat

from gpufleet.benchmarks.results import Measurement
from gpufleet.benchmarks.workloads.arguments import Arguments, Count, Whole
from gpufleet.benchmarks.workloads.base import Command, Needs, Output, Setting, Workload
from gpufleet.benchmarks.workloads.reading import from_every_node
from gpufleet.benchmarks.workloads.shipping import (
    TORCH,
    Device,
    Result,
    program,
    refuse_extra_args,
    refuse_failed_programs,
)


class _Repeats(Arguments):
    iters: Count = 30
    warmup_iters: Whole = 5


class MatmulArguments(_Repeats):
    size: Count | None = None
    dtype: Literal["float16", "bfloat16", "float32"] | None = None


class MemoryArguments(_Repeats):
    size_mb: Count | None = None


class _Result(Result):
    device: Device
    rates: list[PositiveFloat] = Field(min_length=1)


class _PerDevice(Workload):
    arguments: ClassVar[type[Arguments]]
    measure: ClassVar[str]
    metric: ClassVar[str]
    unit: ClassVar[str]
    unit_in_names: ClassVar[str]

    def needs(self, setting: Setting) -> Needs:
        return TORCH

    def command(self, setting: Setting) -> Command:
        refuse_extra_args(setting)
        own = {"measure": self.measure, "gpus": setting.gpus_per_node}
        return program("devices", self.arguments.of(setting).model_dump() | own)

    def parse(self, setting: Setting, outputs: Sequence[Output]) -> Measurement:
        refuse_failed_programs(outputs)
        results = {o.node: _Result.printed_in(o) for o in from_every_node(outputs, setting.nodes)}
        rates = [rate for result in results.values() for rate in result.rates]
        kinds = sorted({result.device for result in results.values()})
        return Measurement(
            metric=f"{self.metric} of the slowest {' or '.join(kinds)}",
            value=min(rates),
            unit=self.unit,
            per_node={node: min(result.rates) for node, result in results.items()},
            details={f"mean_{self.unit_in_names}": fmean(rates), "devices": len(rates)},
        )


class Matmul(_PerDevice):
    name = "Matmul"
    arguments = MatmulArguments
    measure, metric, unit, unit_in_names = "matmul", "matmul rate", "TFLOP/s", "tflop_per_second"


class MemoryBandwidth(_PerDevice):
    name = "MemoryBandwidth"
    arguments = MemoryArguments
    measure, metric, unit, unit_in_names = "copy", "memory bandwidth", "GB/s", "gb_per_second"
