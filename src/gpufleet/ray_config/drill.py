"""Measures profiles side by side: a cluster for each, and in it a worker for each fault."""

from collections.abc import Mapping, Sequence
from concurrent.futures import as_completed
from contextlib import ExitStack, closing
from dataclasses import asdict
from functools import partial

from gpufleet.parallel import in_background
from gpufleet.progress import counted, log, step
from gpufleet.ray_config.cluster import DrillCluster
from gpufleet.ray_config.outcomes import DrillResult, Fault, Result
from gpufleet.ray_config.settings import Value

_ROUND_SECONDS = 1.5


def run_drill(
    configs: Mapping[str, Mapping[str, Value]], faults: Sequence[Fault], rounds: int
) -> tuple[str, list[Result]]:
    """Runs the drill, and returns Ray's version and a result for each system config.

    Whatever needs the processor is done by one cluster at a time. Only the waiting overlaps.
    """
    with ExitStack() as stack:
        clusters = []
        for name, config in configs.items():
            with step(f"Starting a head and {counted(len(faults), 'worker')} for {name}"):
                clusters.append(stack.enter_context(closing(DrillCluster(name))))
                version = clusters[-1].ask("start", system_config=config, workers=len(faults))
        with step("Measuring throughput"):  # in turns, so that a busy moment falls on all alike
            rates = [
                [cluster.ask("throughput", seconds=_ROUND_SECONDS) for cluster in clusters]
                for _ in range(rounds)
            ]
        with step("Harming the workers, and waiting for Ray to notice"):
            outcomes = _harm(clusters, faults)
    return version, [
        Result(name, configs[name], own_rates, outcomes[name])
        for name, own_rates in zip(configs, zip(*rates, strict=True), strict=True)
    ]


def _harm(
    clusters: Sequence[DrillCluster], faults: Sequence[Fault]
) -> dict[str, list[DrillResult]]:
    described = [asdict(fault) for fault in faults]
    names = {
        in_background(partial(cluster.ask, "harm", faults=described)): cluster.name
        for cluster in clusters
    }
    outcomes = {}
    for future in as_completed(names):
        outcomes[names[future]] = [DrillResult(**fields) for fields in future.result()]
        log.info("  %s is done", names[future])
    return outcomes
