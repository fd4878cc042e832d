"""Measures storage, with fio on every node at once."""

import json
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from statistics import fmean
from typing import Any, Literal

from pydantic import BaseModel, NonNegativeFloat, ValidationError

from gpufleet.benchmarks.results import Measurement
from gpufleet.benchmarks.workloads.arguments import (
    Arguments,
    Count,
    Size,
    Text,
    Whole,
    image_needs,
    shell_line,
)
from gpufleet.benchmarks.workloads.base import Command, Needs, Output, Setting, Unusable, Workload
from gpufleet.benchmarks.workloads.reading import from_every_node, refuse_failures
from gpufleet.errors import BadInput

_AGGREGATES: Mapping[str, Callable[[list[float]], float]] = {
    "sum": sum,
    "mean": fmean,
    "min": min,
    "max": max,
    "first": lambda figures: figures[0],
}
_METRICS = {"bw": ("bandwidth", "MB/s"), "iops": ("IOPS", "1/s"), "latency": ("1/latency", "1/s")}


class _OwnJob(Arguments):
    directory: Text | None = None
    rw: Literal["readwrite", "read", "write", "randrw", "randread", "randwrite"] = "readwrite"
    size: Size = "256M"
    bs: Size = "1M"
    numjobs: Count = 4
    direct: bool = True
    seconds: Count = 10
    warmup_seconds: Whole = 2


class FioArguments(_OwnJob):
    """CloudAI's keys. Its `args` or `job_file` take the place of our job."""

    args: dict[str, Any] = {}  # noqa: RUF012
    job_file: Text | None = None
    fio_binary: Text = "fio"
    docker_image_url: str = ""
    num_tasks_per_node: Count = 1
    metric_operation: Literal["all", "read", "write", "trim", "first"] = "all"
    metric_name: Literal["bw", "iops", "latency"] = "bw"
    metric_aggregate: Literal["sum", "mean", "min", "max", "first"] = "sum"

    @property
    def is_users_job(self) -> bool:
        return bool(self.args or self.job_file)


class _Latency(BaseModel, allow_inf_nan=False):
    mean: NonNegativeFloat


class _Operation(BaseModel, allow_inf_nan=False):
    io_bytes: int
    bw_bytes: NonNegativeFloat
    iops: NonNegativeFloat
    lat_ns: _Latency

    def figure(self, metric: str) -> float:
        """Returns a metric's value. More is better, so latency is inverted."""
        speed = 1e9 / self.lat_ns.mean if self.lat_ns.mean else 0
        return {"bw": self.bw_bytes / 1e6, "iops": self.iops, "latency": speed}[metric]


class _Job(BaseModel):
    jobname: str
    error: int
    read: _Operation
    write: _Operation
    trim: _Operation


class _Report(BaseModel):
    jobs: list[_Job]


class Fio(Workload):
    name = "Fio"

    def needs(self, setting: Setting) -> Needs:
        args = FioArguments.of(setting)
        if args.docker_image_url or args.fio_binary != "fio":
            return image_needs(args.docker_image_url)
        return Needs(apt={"fio": "fio"})

    def command(self, setting: Setting) -> Command:
        args = FioArguments.of(setting)
        if args.is_users_job and (ours := args.model_fields_set & _OwnJob.model_fields.keys()):
            raise BadInput(f"cmd_args.{min(ours)} does nothing beside args or job_file")
        if taken := {"output", "output-format"} & {key.lstrip("-") for key in args.args}:
            raise BadInput(f"cmd_args.args.{min(taken)} would hide the report that is graded")
        options = args.args if args.is_users_job else _own_options(args)
        words = [args.fio_binary, "--output-format=json", *_flags(options)]
        line = shell_line([*words, *filter(None, [args.job_file])], setting)
        folder = None if args.is_users_job else args.directory or setting.shared_path or "."
        if folder:
            line = _in_scratch_folder(line, folder)
        if args.num_tasks_per_node > 1:
            line = _side_by_side(line, args.num_tasks_per_node)
        mounts = [path for path in (folder, args.job_file) if path and path.startswith("/")]
        return Command(line, image=args.docker_image_url or None, mounts=mounts)

    def parse(self, setting: Setting, outputs: Sequence[Output]) -> Measurement:
        refuse_failures(outputs, r"^fio: .*(\berr=|error|terminating on signal)|^mktemp: |: cd: ")
        args = FioArguments.of(setting)
        done = {
            output.node: list(_operations(output, args.num_tasks_per_node))
            for output in from_every_node(outputs, setting.nodes)
        }
        figures = {node: _figures(node, operations, args) for node, operations in done.items()}
        details: dict[str, float] = {}
        for kind, operation in (pair for operations in done.values() for pair in operations):
            for name, metric in ((f"{kind}_mb_per_second", "bw"), (f"{kind}_iops", "iops")):
                details[name] = details.get(name, 0) + operation.figure(metric)
        aggregate, (metric, unit) = _AGGREGATES[args.metric_aggregate], _METRICS[args.metric_name]
        place = "shared storage" if setting.shared_path else "the run's folder"
        return Measurement(
            metric=f"{metric} of {'storage' if args.is_users_job or args.directory else place}",
            value=aggregate([figure for own in figures.values() for figure in own]),
            unit=unit,
            per_node={node: aggregate(own) for node, own in figures.items()},
            details=details,
        )


def _own_options(args: _OwnJob) -> dict[str, Any]:
    return {
        "name": "gpufleet",
        **args.model_dump(include={"rw", "size", "bs", "numjobs"}),
        "direct": int(args.direct),
        "time_based": True,
        "runtime": args.seconds,
        "ramp_time": args.warmup_seconds,
        "end_fsync": 1,
        "group_reporting": True,
    }


def _flags(options: Mapping[str, Any]) -> Iterator[str]:
    """Yields the options as fio's flags. A table repeats its option for each of its values."""
    for name, value in options.items():
        flag = name if name.startswith("-") else f"--{name}"
        for each in value.values() if isinstance(value, Mapping) else [value]:
            if isinstance(each, list):
                yield f"{flag}={','.join(map(str, each))}"
            elif each is not False:
                yield flag if each is True else f"{flag}={each}"


def _in_scratch_folder(line: str, parent: str) -> str:
    """Wraps a command to run in its own folder, so that nodes do not write each other's files."""
    make = f'scratch=$(cd -- {shlex.quote(parent)} && mktemp -d "$PWD/.fio-XXXXXX")'
    return f'({make} && trap \'rm -rf "$scratch"\' EXIT && cd "$scratch" && {line})'


def _side_by_side(line: str, copies: int) -> str:
    reports = '"fio-$GPUFLEET_RANK-"'
    return f"for n in {{1..{copies}}}; do {line} > {reports}$n & done; wait; cat {reports}*"


def _reports(output: Output) -> Iterator[_Report]:
    """Yields each JSON report in a node's output, past the notes that fio prints before it."""
    text, end = f"\n{output.stdout}", 0
    while (start := text.find("\n{", end)) >= 0:
        try:
            found, end = json.JSONDecoder().raw_decode(text, start + 1)
            yield _Report.model_validate(found)
        except (ValueError, RecursionError) as error:
            fault = "not fio's" if isinstance(error, ValidationError) else "cut short or garbled"
            raise Unusable(f"the report of {output.node} is {fault}") from error


def _operations(output: Output, copies: int) -> Iterator[tuple[str, _Operation]]:
    reports = list(_reports(output))
    if len(reports) != copies:
        raise Unusable(f"{output.node} printed {len(reports)} reports of fio, not {copies}")
    for job in (job for report in reports for job in report.jobs):
        if job.error:
            raise Unusable(f'the job "{job.jobname}" failed on {output.node}: errno {job.error}')
        kinds = {"read": job.read, "write": job.write, "trim": job.trim}
        yield from ((kind, operation) for kind, operation in kinds.items() if operation.io_bytes)


def _figures(node: str, done: list[tuple[str, _Operation]], args: FioArguments) -> list[float]:
    wanted = args.metric_operation
    chosen = done[:1] if wanted == "first" else [one for one in done if wanted in ("all", one[0])]
    if not chosen:
        raise Unusable(f'fio moved no data on {node} that counts for metric_operation "{wanted}"')
    return [operation.figure(args.metric_name) for _, operation in chosen]
