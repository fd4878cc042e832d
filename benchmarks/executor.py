"""Carries a plan out: does what the schedule decides, and tells it what happens."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from queue import Empty, SimpleQueue

from gpufleet.benchmarks.plan import Iteration, ScenarioPlan
from gpufleet.benchmarks.reports.figures import case_name, measured_text
from gpufleet.benchmarks.results import IterationResult, Results
from gpufleet.benchmarks.runners.base import Execution, Runner
from gpufleet.benchmarks.schedule import Kill, Schedule, Start
from gpufleet.benchmarks.verdicts import Verdict
from gpufleet.parallel import in_background
from gpufleet.progress import log

_CANCEL_POLL_SECONDS = 0.1
_SAVE_SECONDS = 5


class Executor:
    def __init__(self, plan: ScenarioPlan, runner: Runner, folder: Path) -> None:
        self._plan, self._runner, self._folder = plan, runner, folder
        self._schedule = Schedule(plan)
        self._events: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._under_way: dict[str, Execution] = {}
        self._outcomes: dict[str, IterationResult] = {}
        self._cut_short: set[str] = set()
        self._started = self._saved = time.time()
        self._has_news = False

    def execute(self, cancel: threading.Event) -> Results:
        while True:
            if cancel.is_set():
                self._schedule.stop("the run was cancelled")
            for action in self._schedule.advance(time.time()):
                if isinstance(action, Start):
                    self._start(*action)
                    continue
                if not self._schedule.stopped_because:
                    self._cut_short.add(action.run.entry.id)
                if isinstance(action, Kill):
                    self._under_way[action.run.entry.id].kill(action.reason)
                else:
                    self._record(action.run, status="killed", reason=action.reason)
            if self._schedule.is_over:
                return self._results(self._schedule.stopped_because or "")
            self._await_an_event()

    def _await_an_event(self) -> None:
        due = self._schedule.next_due or float("inf")
        try:
            self._events.get(timeout=min(max(due - time.time(), 0), _CANCEL_POLL_SECONDS))()
        except Empty:
            # In a quiet moment, so that a controller that dies leaves what it has found.
            if self._has_news and self._saved + _SAVE_SECONDS < time.time() < due - 1:
                with suppress(OSError):
                    self._results("the run was cut off").write(self._folder)
                self._saved, self._has_news = time.time(), False

    def _start(self, run: Iteration, nodes: tuple[str, ...]) -> None:
        execution = Execution(run, nodes, lambda p: self._events.put(partial(self._began, p)))
        self._under_way[run.entry.id] = execution

        def perform() -> None:
            try:
                verdict = self._runner.perform(execution)
            except Exception as error:
                verdict = Verdict("failed", str(error) or repr(error))
            self._events.put(partial(self._ended, execution, verdict))

        in_background(perform)

    def _began(self, execution: Execution) -> None:
        run = execution.run
        self._schedule.started(run.entry.id, execution.started or time.time())
        log.info("%s started on %s", _title(run.planned()), ", ".join(execution.nodes))

    def _ended(self, execution: Execution, verdict: Verdict) -> None:
        run, started = execution.run, execution.started
        ended = execution.ended or time.time()
        del self._under_way[run.entry.id]
        self._schedule.ended(run.entry.id, ended, failed=verdict.status in ("failed", "skipped"))
        times = {"started": started, "ended": started and max(started, ended)}
        self._record(run, **verdict.for_outcome(), **times, nodes=execution.nodes)

    def _record(self, run: Iteration, **found: object) -> None:
        self._outcomes[run.folder] = outcome = run.planned().model_copy(update=found)
        self._has_news = True
        detail = measured_text(outcome) if outcome.measurement else outcome.reason
        log.info("%s %s%s", _title(outcome), outcome.status, f": {detail}" * bool(detail))

    def _results(self, why_the_rest_never_ran: str) -> Results:
        outcomes = dict(self._outcomes)
        for run in self._plan.foreseen():
            if run.folder not in outcomes and run.entry.id not in self._cut_short:
                skipped = {"status": "skipped", "reason": why_the_rest_never_ran}
                outcomes[run.folder] = run.planned().model_copy(update=skipped)
        order = {entry.id: index for index, entry in enumerate(self._plan.scenario.entries)}
        listed = sorted(outcomes.values(), key=lambda o: (order[o.id], o.iteration, o.step or 0))
        return self._plan.results(listed, self._started, time.time())


def _title(outcome: IterationResult) -> str:
    return case_name(outcome) + f" (iteration {outcome.iteration})" * bool(outcome.iteration)
