"""Runs ncluster's benchmarks, which send float32 values with MPI, PyTorch, Ray or TensorFlow."""

import re
from collections.abc import Sequence
from dataclasses import replace
from statistics import median
from typing import ClassVar

from gpufleet.agent.clusters import ray
from gpufleet.benchmarks.results import Measurement, Point
from gpufleet.benchmarks.workloads.arguments import Arguments, Count, Whole
from gpufleet.benchmarks.workloads.base import Command, Needs, Output, Setting, Unusable, Workload
from gpufleet.benchmarks.workloads.reading import NUMBER, first, only_line, quoted, whole_lines
from gpufleet.benchmarks.workloads.shipping import (
    TORCH,
    program,
    refuse_extra_args,
    refuse_failed_programs,
)
from gpufleet.errors import BadInput

_TRANSFER = re.compile(
    rf"(?:0 )?(\d+)/(\d+) (?:sent|added) (\d+) MBs in {NUMBER} ms: ({NUMBER}) MB/second"
)
_SUMMARY = rf"min: +({NUMBER}), median: +({NUMBER}), mean: +({NUMBER})"
_LARGEST_MESSAGE_MB = 2000  # of MPI and of TensorFlow's gRPC


class TransferArguments(Arguments):
    size_mb: Count = 100
    iters: Count = 11
    warmup_iters: Whole = 1
    """They are among `iters`."""

    @property
    def total_mb(self) -> int:
        return self.size_mb


class ShardedArguments(TransferArguments):
    shards: Count = 1


class PyTorchArguments(TransferArguments):
    iters: Count = 10


class ParameterServerArguments(TransferArguments):
    size_mb: Count = 10
    num_workers: Count = 2
    num_ps: Count = 2

    @property
    def total_mb(self) -> int:
        return self.size_mb * self.num_workers


class _Transfer(Workload):
    module: ClassVar[str]
    arguments: ClassVar[type[TransferArguments]] = TransferArguments
    is_pairwise: ClassVar[bool] = True

    def command(self, setting: Setting) -> Command:
        refuse_extra_args(setting)
        args = self.arguments.of(setting)
        if self.is_pairwise and setting.nodes > 2:
            raise BadInput(f"{self.name} runs on 2 nodes or on 1, and the test has {setting.nodes}")
        if args.warmup_iters >= args.iters:
            raise BadInput(f"cmd_args.iters is {args.iters}; use more than warmup_iters")
        if isinstance(args, ShardedArguments) and args.size_mb > _LARGEST_MESSAGE_MB * args.shards:
            raise BadInput(f"cmd_args.shards is too few: one holds {_LARGEST_MESSAGE_MB} MB")
        return program(self.module, args.model_dump() | {"total_mb": args.total_mb})

    def parse(self, setting: Setting, outputs: Sequence[Output]) -> Measurement:
        refuse_failed_programs(outputs)
        args, lines = self.arguments.of(setting), whole_lines(first(outputs).stdout)
        summary = only_line(lines, _SUMMARY, "the line of min, median and mean")
        rate = median(_rates(lines, args)[args.warmup_iters :])
        min_ms, median_ms, mean_ms = map(float, summary.groups())
        point = Point(
            size_bytes=args.total_mb * 10**6, gb_per_second=rate / 1000, latency_us=median_ms * 1000
        )
        return Measurement(
            metric="median transfer rate" + (" within one node" if setting.nodes == 1 else ""),
            value=rate,
            unit="MB/s",
            curve=(point,),
            details={"min_ms": min_ms, "median_ms": median_ms, "mean_ms": mean_ms},
        )


def _rates(lines: Sequence[str], args: TransferArguments) -> list[float]:
    rates: list[float] = []
    for line in lines:
        if " MBs in " in line or "MB/second" in line:
            match = _TRANSFER.fullmatch(line)
            due = [len(rates), args.iters, args.total_mb]
            if not match or list(map(int, match.groups()[:3])) != due:
                raise Unusable(f"the output is garbled or interleaved at {quoted(line)}")
            rates.append(float(match[4]))
    if len(rates) != args.iters:
        raise Unusable(f"the output has {len(rates)} of {args.iters} transfers")
    return rates


class MpiTransfer(_Transfer):
    name = "MpiTransfer"
    module = "mpi_transfer"
    arguments = ShardedArguments

    def needs(self, setting: Setting) -> Needs:
        launcher = {} if setting.scheduler == "slurm" else {"mpirun": "openmpi-bin"}
        return Needs(apt=launcher, pip={"mpi4py": "mpi4py", "numpy": "numpy"})

    def command(self, setting: Setting) -> Command:
        return replace(super().command(setting), launch="mpi", ranks_per_node=2 // setting.nodes)


class PyTorchTransfer(_Transfer):
    name = "PyTorchTransfer"
    module = "torch_transfer"
    arguments = PyTorchArguments

    def needs(self, setting: Setting) -> Needs:
        return TORCH


class TensorFlowTransfer(_Transfer):
    name = "TensorFlowTransfer"
    module = "tensorflow_transfer"
    arguments = ShardedArguments

    def needs(self, setting: Setting) -> Needs:
        return Needs(pip={"tensorflow": "tensorflow"})


class RayTransfer(_Transfer):
    name = "RayTransfer"
    module = "ray_transfer"

    def needs(self, setting: Setting) -> Needs:
        return Needs(pip={"ray": ray.REQUIREMENT, "numpy": "numpy"})


class RayParameterServer(RayTransfer):
    name = "RayParameterServer"
    arguments = ParameterServerArguments
    is_pairwise = False
