"""Measures a short data-parallel training run."""

from collections.abc import Sequence

from pydantic import Field, PositiveFloat, PositiveInt

from gpufleet.benchmarks.results import Measurement
from gpufleet.benchmarks.workloads.arguments import Arguments, Count, Whole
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


class TrainingArguments(Arguments):
    steps: Count = 30
    warmup_steps: Whole = 5
    batch_size: Count = 8
    layers: Count | None = None
    width: Count | None = Field(None, multiple_of=64)
    sequence_length: Count | None = None


class _Result(Result):
    device: Device
    ranks: PositiveInt
    seconds: PositiveFloat
    sequence_length: PositiveInt
    parameters: PositiveInt


class Training(Workload):
    name = "Training"

    def needs(self, setting: Setting) -> Needs:
        return TORCH

    def command(self, setting: Setting) -> Command:
        refuse_extra_args(setting)
        args = TrainingArguments.of(setting)
        return program("training", args.model_dump() | {"gpus": setting.gpus_per_node})

    def parse(self, setting: Setting, outputs: Sequence[Output]) -> Measurement:
        refuse_failed_programs(outputs)
        args, result = TrainingArguments.of(setting), _Result.printed_in(first(outputs))
        rate = args.steps * args.batch_size * result.ranks / result.seconds
        return Measurement(
            metric=f"training throughput on {result.device}",
            value=rate,
            unit="samples/s",
            details={
                "tokens_per_second": rate * result.sequence_length,
                "step_ms": 1000 * result.seconds / args.steps,
                "parameters": result.parameters,
                "ranks": result.ranks,
            },
        )
