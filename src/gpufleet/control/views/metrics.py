"""Reads what a watcher wants of a run beyond its status: GPU use, checkpoint and budget."""

import statistics
from concurrent.futures import Future
from dataclasses import dataclass

from gpufleet.checkpoint import Checkpoint
from gpufleet.control.attempt.resuming import newest_checkpoint
from gpufleet.control.names import require_run
from gpufleet.control.state import replay
from gpufleet.control.views.status import Status
from gpufleet.parallel import in_background
from gpufleet.spec.inventory import Inventory, Node
from gpufleet.stack.access import FleetAccess
from gpufleet.stack.backend import Backend
from gpufleet.stack.pulumi_cli import Stack

_GPU_USE = "nvidia-smi --query-gpu=utilization.gpu --format=csv,noheader,nounits"


@dataclass(frozen=True)
class Metrics:
    gpu_percent: float | None = None
    """The mean over the GPUs of the nodes that have answered."""
    checkpoint: Checkpoint | None = None
    budget_usd: float | None = None


class MetricsReader:
    """Nodes are asked in the background, so that a silent one never freezes the view."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._asked: dict[str, Future[list[int]]] = {}

    def read(self, status: Status) -> Metrics:
        if status.run_id is None:
            state = Stack(self._backend, *status.stack.split("/")).state()
            return Metrics(self._gpu_percent(state.inventory if state else None, is_busy=False))
        run = replay(require_run(self._backend, status.run_id).journal.events)
        use = self._gpu_percent(run.running_on, is_busy=bool(status.controlled))
        return Metrics(use, newest_checkpoint(run), run.job.limits.budget_usd)

    def _gpu_percent(self, fleet: Inventory | None, *, is_busy: bool) -> float | None:
        """Returns the mean use of the fleet's GPUs, or None if it is unknown or must not be asked.

        Our logins count as use, so they would keep an idle fleet from ending itself.
        """
        if not (fleet and fleet.gpu) or (fleet.idle_timeout_seconds and not is_busy):
            return None
        found = [percent for node in fleet.nodes for percent in self._last_answer(fleet, node)]
        return statistics.fmean(found) if found else None

    def _last_answer(self, fleet: Inventory, node: Node) -> list[int]:
        asked = self._asked.get(node.id)
        if asked and not asked.done():
            return []
        self._asked[node.id] = in_background(lambda: self._ask(fleet, node))
        return asked.result() if asked and not asked.exception() else []

    def _ask(self, fleet: Inventory, node: Node) -> list[int]:
        access = FleetAccess(fleet, self._backend.records)
        try:
            answer = access.connection(node).run(_GPU_USE).stdout
        finally:
            access.close()
        return [int(word) for word in answer.split() if word.isdigit()]
