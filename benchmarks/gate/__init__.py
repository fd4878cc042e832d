"""Runs the acceptance gate: a short scenario that a fleet's nodes must pass before a job starts."""

import itertools
import threading
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from gpufleet.benchmarks import sweep
from gpufleet.benchmarks.gate.verdict import Group, Reading, pairs, single_out
from gpufleet.benchmarks.modes import run_on_fleet
from gpufleet.benchmarks.results import IterationResult
from gpufleet.benchmarks.scenario import Entry, Scenario, Test
from gpufleet.benchmarks.schemas.library import load_scenario
from gpufleet.benchmarks.workloads import workload_named
from gpufleet.errors import BadInput, GpufleetError
from gpufleet.spec.accept import Accept
from gpufleet.spec.inventory import Inventory
from gpufleet.stack.access import FleetAccess
from gpufleet.stack.process import Cancelled
from gpufleet.stack.pulumi_cli import Stack

TIME_LIMIT_SECONDS = 600


class NotAccepted(GpufleetError):
    """The fleet failed, and no node can be told from the rest."""


def rejected_ranks(
    accept: Accept,
    stack: Stack,
    access: FleetAccess,
    folder: Path,
    cancel: threading.Event,
    trusted: Collection[int] = (),
) -> dict[int, str]:
    """Runs the gate, and returns the ranks that it rejects, with the reasons.

    Each pass leaves its report in a numbered folder.
    """
    nodes = len(access.inventory.nodes)
    folders = (path for n in itertools.count(1) if not (path := folder / str(n)).exists())

    def measure(entry: Entry, groups: Sequence[Group]) -> list[Reading]:
        entries = tuple(_pinned(entry, group, turn) for turn, group in enumerate(groups))
        scenario = Scenario(f"accept {entry.id}", entries, stop_on_failure=False)
        outcomes = {
            o.id: o for o in run_on_fleet(stack, access, scenario, next(folders), cancel).outcomes
        }
        if cancel.is_set():
            raise Cancelled("cancelled")
        return [_reading(group, outcomes[e.id]) for group, e in zip(groups, entries, strict=True)]

    for entry in entries_of(accept) if accept.scenario else _built_in(access.inventory):
        if not (groups := _groups(entry.num_nodes[0], nodes)):
            continue
        rejected = single_out(
            groups,
            partial(measure, entry),
            min_ratio=accept.min_ratio,
            ideal=entry.ideal_perf,
            trusted=trusted,
        )
        if len(rejected) == nodes > 1:
            raise NotAccepted(f"on every node, {entry.id} {rejected[0]}. See {folder}")
        if rejected:
            return {rank: f"{entry.id} {why}" for rank, why in rejected.items()}
    return {}


def entries_of(accept: Accept) -> Sequence[Entry]:
    """Returns the entries of the user's scenario. Raises BadInput if the gate cannot run one."""
    entries = load_scenario(accept.scenario).entries if accept.scenario else ()
    for entry in entries:
        workload_named(entry.test.workload)
        if entry.nodes or sweep.size(entry) != 1:
            raise BadInput(entry.complaint("the gate chooses the nodes itself, and runs no sweep"))
    return entries


def _built_in(fleet: Inventory) -> list[Entry]:
    network = Entry("network", Test("network", "Iperf3", {"seconds": 3}), num_nodes=(2,))
    if fleet.simulated:
        return []  # its nodes are one machine, and would only measure one another's load
    if not fleet.gpu:
        return [network]
    size = min(len(fleet.nodes), 2)
    all_reduce = Entry("all-reduce", Test("all-reduce", "AllReduce"), num_nodes=(size,))
    return [Entry("matmul", Test("matmul", "Matmul")), network, all_reduce]


def _groups(size: int, nodes: int) -> list[Group]:
    if size == 1:
        return [(rank,) for rank in range(nodes)]
    return pairs(nodes) if size == 2 else [tuple(range(nodes))]


def _pinned(entry: Entry, group: Group, turn: int) -> Entry:
    return replace(
        entry,
        id=f"{entry.id}-{turn}",
        nodes=tuple(f"node-{rank}" for rank in group),
        dependencies=(),
        iterations=1,
        time_limit=entry.time_limit or TIME_LIMIT_SECONDS,
        weight=1,
    )


def _reading(group: Group, outcome: IterationResult) -> Reading:
    if outcome.status != "passed":
        return Reading(group, failure=outcome.reason or outcome.status)
    measured = outcome.measurement
    return Reading(group, measured.value, measured.unit) if measured else Reading(group, 1)
