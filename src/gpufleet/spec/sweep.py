"""Defines a job's `matrix`: the variables whose every combination is one trial."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from itertools import product
from typing import TYPE_CHECKING, Annotated

from pydantic import AfterValidator

from gpufleet.clouds import provider_of
from gpufleet.clouds.provider import ListsMachines
from gpufleet.spec.document import KeyPath
from gpufleet.spec.fields import Count, Many, Text, Variable, not_empty
from gpufleet.spec.terms import Gpu

if TYPE_CHECKING:
    from gpufleet.spec.job import Job

MAX_TRIALS = 1000
# Every trial is written into the journal, and each value must fit in an environment variable.
MAX_VALUE_CHARACTERS = 4096
DEVICES = "CUDA_VISIBLE_DEVICES"
_SET_FOR_EACH_TRIAL = (DEVICES, "MASTER_PORT")


def _usable(values: tuple[str, ...]) -> tuple[str, ...]:
    if twice := [value for value, count in Counter(values).items() if count > 1]:
        raise ValueError(f'"{twice[0]:.60}" is listed twice; for repeats, add a SEED variable')
    if any(len(value) > MAX_VALUE_CHARACTERS for value in values):
        raise ValueError(f"a value is longer than the limit of {MAX_VALUE_CHARACTERS:,} characters")
    return not_empty(values)


def _not_too_large(matrix: dict[str, tuple[str, ...]]) -> dict[str, tuple[str, ...]]:
    if not matrix:
        raise ValueError("has no variable; write one with its values, as in {LR: [0.1, 0.01]}")
    if (trials := math.prod(map(len, matrix.values()))) > MAX_TRIALS:
        count = f"{trials:,}" if trials < 10**12 else "over a trillion"
        raise ValueError(f"makes {count} trials; the limit is {MAX_TRIALS:,}")
    return matrix


Matrix = Annotated[
    dict[Variable, Annotated[Many[Text], AfterValidator(_usable)]], AfterValidator(_not_too_large)
]
GpusPerTrial = Count


def combinations(matrix: Matrix) -> list[dict[str, str]]:
    """Returns every combination of the matrix's values. The last variable changes fastest."""
    return [dict(zip(matrix, values, strict=True)) for values in product(*matrix.values())]


def trials_per_node(job: Job, gpu: Gpu | None) -> int:
    """Returns how many trials a node runs at once, which is one if it has no GPU."""
    return math.ceil(gpu.number) // (job.gpus_per_trial or 1) if gpu else 1


def misfit(job: Job, gpu: Gpu | None) -> str | None:
    """Returns why no trial fits on a node with these GPUs, or None if one does."""
    if job.gpus_per_trial and not (gpu and trials_per_node(job, gpu)):
        return f"gpus_per_trial is {job.gpus_per_trial}, but a node has {gpu or 'no GPU'}"
    return None


def conflicts(job: Job) -> Iterator[tuple[KeyPath, str]]:
    """Yields what the rest of the job file cannot have beside a matrix, or without one."""
    if job.matrix is None:
        if job.gpus_per_trial:
            yield ("gpus_per_trial",), 'gpus_per_trial needs a "matrix" beside it'
        return
    if job.engine:
        yield ("engine",), 'engine cannot be combined with "matrix": a trial has part of one node'
    if job.ports:
        yield ("ports",), 'ports cannot be combined with "matrix": each trial gets $MASTER_PORT'
    for section, names in (("env", job.env), ("secrets", job.secrets)):
        for name in (name for name in names if name in job.matrix):
            yield ("matrix", name), f'{name} is in both "{section}" and "matrix"'
    for section, given in (("env", job.env), ("secrets", job.secrets), ("matrix", job.matrix)):
        for name in (name for name in _SET_FOR_EACH_TRIAL if name in given):
            yield (section, name), f'{name} cannot be in "{section}": each trial gets its own'
    if not job.stack:
        for gpu in _kinds_of_node(job):
            if why := misfit(job, gpu):
                yield ("gpus_per_trial",), why


def nodes_for(job: Job, trials: int) -> int:
    """Returns how many nodes of the job's own fleet these trials can keep busy."""
    per_node = min(trials_per_node(job, gpu) for gpu in _kinds_of_node(job))
    return min(job.fleet.nodes if job.fleet else 1, math.ceil(trials / per_node))


def _kinds_of_node(job: Job) -> tuple[Gpu | None, ...]:
    if job.fleet is None:
        return (None,)
    listers = [p for p in map(provider_of, job.fleet.clouds) if isinstance(p, ListsMachines)]
    return job.fleet.gpu or tuple(gpu for p in listers for gpu in p.gpus(job.fleet)) or (None,)
