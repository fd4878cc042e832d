"""Builds the scenario that runs when none is named."""

from collections.abc import Collection
from dataclasses import replace

from gpufleet.benchmarks.place import Place
from gpufleet.benchmarks.scenario import Dependency, Entry, Scenario, Test

_TIME_LIMIT_SECONDS = 900
_ON_EVERY_NODE = {
    "network": "Iperf3",
    "storage": "Fio",
    "matmul": "Matmul",
    "memory": "MemoryBandwidth",
    "all-reduce": "AllReduce",
    "training": "Training",
}
_ON_A_PAIR = {
    "mpi": "MpiTransfer",
    "pytorch": "PyTorchTransfer",
    "ray": "RayTransfer",
    "tensorflow": "TensorFlowTransfer",
}
# The local cloud's nodes are the user's own machine, and their figures are only a trial.
_BRIEFLY: dict[str, dict[str, object]] = {
    "Iperf3": {"seconds": 1, "warmup_seconds": 0},
    "Fio": {"size": "16M", "seconds": 1, "warmup_seconds": 0, "direct": False},
}


def built_in(place: Place, without: Collection[str] = ()) -> Scenario:
    """Returns the built-in scenario, whose tests run in turn so that none disturbs the next."""
    nodes = len(place.nodes) or 1
    wanted = _ON_EVERY_NODE | (_ON_A_PAIR if nodes > 1 else {})
    lighter = _BRIEFLY if place.inventory and place.inventory.simulated else {}
    entries: list[Entry] = []
    for id_, workload in wanted.items():
        test = Test(id_, workload, lighter.get(workload, {}))
        entry = Entry(id_, test, time_limit=_TIME_LIMIT_SECONDS, weight=1)
        after = tuple(Dependency("start_post_comp", last.id) for last in entries[-1:])
        if id_ not in without:
            size = 2 if id_ in _ON_A_PAIR else nodes
            entries.append(replace(entry, dependencies=after, num_nodes=(size,)))
    return Scenario("built-in", tuple(entries), stop_on_failure=False)
