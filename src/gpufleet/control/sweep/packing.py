"""Decides which trial goes where, and which nodes a sweep still needs. Pure."""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from gpufleet.control.limits import stop_time
from gpufleet.control.state import RunState, advance
from gpufleet.records.events import AttemptEnded, NodeRef, NodesRetired
from gpufleet.spec.job import Job
from gpufleet.spec.sweep import nodes_for, trials_per_node


class Slot(NamedTuple):
    node_ref: NodeRef
    slot: int


def free_slots(node_refs: Sequence[NodeRef], slots: int, taken: Collection[Slot]) -> Iterator[Slot]:
    """Yields free slots, fullest nodes first, so that the others fall idle and can be released."""
    for node_ref in sorted(
        node_refs, key=lambda at: (-sum(slot_ref.node_ref == at for slot_ref in taken), at.rank)
    ):
        yield from (
            Slot(node_ref, slot) for slot in range(slots) if Slot(node_ref, slot) not in taken
        )


def devices(job: Job, slot: int) -> str:
    share = job.gpus_per_trial or 1
    return ",".join(str(index) for index in range(slot * share, (slot + 1) * share))


def slots_per_node(run: RunState) -> int:
    assert run.inventory
    return trials_per_node(run.job, run.inventory.gpu)


def fleet_size(run: RunState) -> int:
    """Returns how many nodes a launch asks for. A fleet that has nodes left keeps its ranks."""
    if run.inventory and run.bill.live_machines:
        return len(run.inventory.nodes)
    return max(nodes_for(run.job, len(run.sweep.unfinished)), 1)


def is_worth_mending(run: RunState) -> bool:
    """Tells whether the fleet's missing nodes should be replaced.

    A mend brings back every missing rank, so in a run's own fleet each must have work waiting.
    """
    assert run.inventory
    missing, slots = len(run.inventory.nodes) - len(run.sweep.node_refs), slots_per_node(run)
    unplaced = len(run.sweep.unfinished) - len(run.sweep.node_refs) * slots
    return missing > 0 and (unplaced > (missing - 1) * slots or not run.owns_fleet)


def retirement(run: RunState, event: NodesRetired) -> NodesRetired:
    """Returns the entry for retired nodes, with the stop time of those that are left.

    What the retired would have cost buys the others time, unless they are to be replaced.
    """
    after = advance(run, [event])
    later = None if is_worth_mending(after) else stop_time(after, event.at)
    return event.model_copy(update={"stop_at": later or run.bill.stop_at})


def outcome(run: RunState) -> AttemptEnded:
    """Returns the ending of a sweep whose trials have all finished."""
    codes = [trial.result.ending.exit_code for trial in run.sweep.those("failed") if trial.result]
    if codes:
        return AttemptEnded(reason="failed", exit_code=codes[0] or 1)
    return AttemptEnded(reason="succeeded", exit_code=0)
