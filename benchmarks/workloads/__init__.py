"""Finds workloads by name: ours, and those that other packages offer through an entry point."""

from functools import cache
from importlib.metadata import EntryPoint, entry_points

from gpufleet.benchmarks.workloads.base import Workload
from gpufleet.errors import BadInput, did_you_mean

ENTRY_POINT_GROUP = "gpufleet.workloads"

# Each name's module, which has a class of that name and is imported when it is asked for.
_BUILT_IN = {
    "AllReduce": "all_reduce",
    "ChakraReplay": "chakra",
    "Fio": "fio",
    "Iperf3": "iperf3",
    "Matmul": "devices",
    "MemoryBandwidth": "devices",
    "MpiTransfer": "transfers",
    "NcclTest": "nccl",
    "NeMoLauncher": "nemo",
    "PyTorchTransfer": "transfers",
    "RayParameterServer": "transfers",
    "RayTransfer": "transfers",
    "Shell": "shell",
    "Sleep": "sleep",
    "SlurmContainer": "shell",
    "TensorFlowTransfer": "transfers",
    "Training": "training",
    "UCCTest": "ucc",
}


def workload_names() -> list[str]:
    return sorted({*_BUILT_IN, *entry_points(group=ENTRY_POINT_GROUP).names}, key=str.lower)


@cache
def workload_named(name: str) -> Workload:
    entry = _entry_point(name)
    try:
        workload = entry.load()()
    except Exception as error:
        raise BadInput(f'the workload "{name}" ({entry.value}) does not load: {error}') from error
    if not isinstance(workload, Workload):
        raise BadInput(f'the workload "{name}" ({entry.value}) is not a subclass of Workload')
    return workload


def _entry_point(name: str) -> EntryPoint:
    if name in _BUILT_IN:
        return EntryPoint(name, f"{__name__}.{_BUILT_IN[name]}:{name}", ENTRY_POINT_GROUP)
    offered = {entry.value: entry for entry in entry_points(group=ENTRY_POINT_GROUP, name=name)}
    if not offered:
        known = workload_names()
        hint = did_you_mean(name, known) or f"; there are {', '.join(known)}"
        raise BadInput(f'there is no workload "{name}"{hint}')
    if len(offered) > 1:
        raise BadInput(f'several packages offer a workload "{name}": {", ".join(sorted(offered))}')
    return offered.popitem()[1]
