"""Hands trials to free GPUs in the background, so that they go on while a node is replaced.

All that it holds is rebuilt from the journal and the nodes by whichever controller comes next.
"""

import threading
from collections.abc import Callable
from concurrent.futures import Future

from gpufleet.control.attempt import ranks
from gpufleet.control.state import RECOVERABLE, RunState
from gpufleet.control.sweep.context import Context
from gpufleet.control.sweep.packing import free_slots, slots_per_node
from gpufleet.control.sweep.trial_attempt import TrialAttempt
from gpufleet.control.sweep.workers import Worker
from gpufleet.progress import log
from gpufleet.records.events import AttemptEnded, EndReason, NodeRef
from gpufleet.store import StoreError

ROUND_SECONDS = 0.05


class Dispatcher:
    def __init__(self, context: Context, halted: Callable[[], EndReason | None]) -> None:
        self.halt: AttemptEnded | None = None
        """Why the sweep stops before its trials are done."""
        self._context, self._halted = context, halted
        self._workers: dict[NodeRef, Worker] = {}
        self._attempts: dict[int, tuple[TrialAttempt, Future[None]]] = {}
        self._lock = threading.Lock()
        self._round()
        context.in_background(self._go_on)

    @property
    def workers(self) -> list[Worker]:
        """Returns the workers of the nodes that still bill."""
        with self._lock:
            return [
                self._worker(node_ref) for node_ref in self._context.run().sweep.node_refs.values()
            ]

    @property
    def is_quiet(self) -> bool:
        with self._lock:
            return not self._attempts

    @property
    def outage(self) -> StoreError | None:
        """Returns a store's error that a trial is waiting out, if there is one."""
        with self._lock:
            return next(
                filter(None, (attempt.outage for attempt, _ in self._attempts.values())), None
            )

    def withdraw_the_spent(self) -> list[Worker]:
        """Retires and returns the workers that are lost, and the run's own that are idle.

        None of them gets another trial.
        """
        workers = self.workers
        with self._lock:
            run, busy = (
                self._context.run(),
                {attempt.worker for attempt, _ in self._attempts.values()},
            )
            # Trials that a doomed node is still saving will soon need somewhere to go.
            has_a_slot = [
                trial.number in self._attempts
                and self._attempts[trial.number][0].worker.takes_trials
                for trial in run.sweep.unfinished
            ]
            for worker in workers:
                ending = worker.ending
                is_idle = run.owns_fleet and all(has_a_slot)
                if worker not in busy and (ending.reason in RECOVERABLE if ending else is_idle):
                    worker.is_retiring = True
            return [each for each in workers if each.is_retiring and each not in busy]

    def _go_on(self) -> None:
        while True:
            self._context.pause(ROUND_SECONDS)
            self._round()

    def _round(self) -> None:
        workers = self.workers
        with self._lock:
            self._attempts = {n: held for n, held in self._attempts.items() if not held[1].done()}
            run = self._context.run()
            self._stop_if_over(run, workers)
            for trial in run.sweep.those("running"):
                if trial.number not in self._attempts:  # an earlier controller started it
                    started = trial.starts[-1].started
                    self._begin(trial.number, started.node_ref, started.slot)
            if not self._context.stop_order:
                self._place_the_waiting(
                    run, [each.node_ref for each in workers if each.takes_trials]
                )

    def _place_the_waiting(self, run: RunState, node_refs: list[NodeRef]) -> None:
        taken = {
            slot_ref for attempt, _ in self._attempts.values() if (slot_ref := attempt.slot_ref)
        }
        waiting = [
            trial for trial in run.sweep.those("waiting") if trial.number not in self._attempts
        ]
        waiting.sort(key=lambda trial: not trial.starts)
        for trial, slot_ref in zip(
            waiting, free_slots(node_refs, slots_per_node(run), taken), strict=False
        ):
            self._begin(trial.number, *slot_ref)

    def _stop_if_over(self, run: RunState, workers: list[Worker]) -> None:
        halted = self._halted()
        if not (self.halt or run.verdict):
            endings = (each.ending for each in workers if each.ending)
            fatal = next((end for end in endings if end.reason not in RECOVERABLE), None)
            if self._context.has_lost_its_store:
                fatal = AttemptEnded(reason="store-lost")
            self.halt = AttemptEnded(reason=halted) if halted else fatal
            if self.halt:
                log.info("Stopping the trials")
        if self.halt or run.verdict:
            reason = halted or (self.halt.reason if self.halt else None)
            order = ranks.stop_order([], reason if reason in ranks.FINAL else "cancelled")
            self._context.stop_order = order

    def _begin(self, number: int, node_ref: NodeRef, slot: int) -> None:
        attempt = TrialAttempt(self._context, self._worker(node_ref), number, slot)
        self._attempts[number] = attempt, self._context.in_background(attempt.take)

    def _worker(self, node_ref: NodeRef) -> Worker:
        if node_ref not in self._workers:
            self._workers[node_ref] = Worker(self._context, node_ref)
            self._workers[node_ref].begin()
        return self._workers[node_ref]
