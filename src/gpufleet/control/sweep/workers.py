"""Keeps in touch with one node of a sweep: starts its worker, and hears of its trials."""

import math
import shlex
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from gpufleet.clouds import provider_of
from gpufleet.clouds.first_boot import Expiry
from gpufleet.control.attempt import collect, ranks
from gpufleet.control.attempt.client import AgentClient
from gpufleet.control.attempt.liveness import ROUND_SECONDS, Liveness
from gpufleet.control.attempt.monitor import has_a_dead_agent
from gpufleet.control.attempt.ranks import RankState
from gpufleet.control.limits import limit_for_nodes
from gpufleet.control.log_lines import LogLines
from gpufleet.control.sweep.assignments import for_worker
from gpufleet.control.sweep.context import Context
from gpufleet.control.sweep.views import as_worker, fleet_at, node_at
from gpufleet.parallel import in_background
from gpufleet.progress import log
from gpufleet.records.events import AttemptEnded, NodeRef
from gpufleet.remote.connection import CommandFailed
from gpufleet.stack.access import NodeGone

# sshd allows ten sessions on a connection, and the poll must always find one free.
_CALLS_AT_ONCE = 6
_GLANCE_SECONDS = 0.05
# A node that shuts down or runs out of memory kills our calls before the cloud has a word on it.
_PAUSES_AFTER_A_FAILURE = (1, 4)

_Result = TypeVar("_Result")


class Vanished(Exception):
    """The node has gone or hung, so only the store can say more."""


class Worker:
    def __init__(self, context: Context, node_ref: NodeRef) -> None:
        run = context.run()
        self.node_ref, self.node = node_ref, node_at(run, node_ref)
        self.access = context.access(fleet_at(run, node_ref))
        self.client = AgentClient(self.access, self.node, run, node_ref.attempt)
        self.state = RankState()
        self.trials: dict[str, RankState] = {}
        """By attempt name, until they are dismissed."""
        self.vanished = threading.Event()
        self.is_retiring = False
        self._context = context
        self._liveness = Liveness(
            self.access, [self.client], run.job.limits.hung_after, context.waits.store_outage
        )
        self._calls = threading.Semaphore(_CALLS_AT_ONCE)
        self._hearing = threading.Lock()
        self._setup_lines: LogLines | None = None
        self._is_receiving_code = False
        self._timer_set_to: float | None = None

    @property
    def takes_trials(self) -> bool:
        noticed = any(trial.noticed for trial in self.trials.values())
        return self.state.phase == "running" and not (noticed or self.is_retiring)

    @property
    def ending(self) -> AttemptEnded | None:
        if not self.state.over:
            return None
        return ranks.ending([self.state], None).model_copy(update={"rank": self.node_ref.rank})

    @property
    def silence(self) -> float:
        return self._liveness.silence(self.node_ref.rank)

    def begin(self) -> None:
        self._context.in_background(self._follow)
        self._context.in_background(self._watch_liveness)

    def call(self, action: Callable[[], _Result]) -> _Result:
        """Makes a call to the node, and returns its result.

        Raises once the node has vanished. A call to a node that hangs may never return, so the
        caller does not wait for that.
        """

        def in_turn() -> _Result:
            with self._calls:
                self.wait_until(lambda: True)
                return self._persist(action)

        self.wait_until(lambda: True)
        self.wait_until((done := in_background(in_turn)).done)
        if isinstance(done.exception(), NodeGone):
            self.wait_until(lambda: False)  # the poll is about to hear the same
        return done.result()

    def wait_until(self, condition: Callable[[], bool]) -> None:
        while not self.vanished.is_set():
            self._context.require_open()
            if condition():
                return
            self.vanished.wait(_GLANCE_SECONDS)
        raise Vanished

    def keep_log(self) -> None:
        view, context = as_worker(self._context.run(), self.node_ref), self._context
        arguments = view, context.record, self.client, context.delivery.folder
        try:
            self.call(partial(collect.from_the_node, *arguments))
        except (Vanished, CommandFailed):
            collect.from_the_store(*arguments)

    def _persist(self, action: Callable[[], _Result]) -> _Result:
        for pause in _PAUSES_AFTER_A_FAILURE:
            with suppress(CommandFailed):
                return self._across_connections(action)
            self._context.pause(pause)
        if has_a_dead_agent(self.client):
            self._context.reinstall()
        return self._across_connections(action)

    def _across_connections(self, action: Callable[[], _Result]) -> _Result:
        try:
            return self.client.persist(action, math.inf)
        except CommandFailed as error:
            self.access.give_up_if_hopeless(self.node, error)
            raise

    def _follow(self) -> None:
        known = None
        try:
            while not self.vanished.is_set() and self._has_joined():
                known = self._persist(partial(self._poll, known))
        except NodeGone as gone:
            self._lose(self._liveness.last_word(self.node_ref.rank, gone.state))

    def _poll(self, known: Any) -> Any:
        context, run = self._context, self._context.run()
        context.require_open()
        stop, limit = context.stop_order, limit_for_nodes(run, time.time())
        request = {"known": known, "limit": limit, "stop": stop and stop._asdict()}
        report = self.client.ask("poll", request)
        state = RankState.of({**report["states"]["steward"], "pulse": report["pulse"]})
        if state.pulse != self.state.pulse or state.phase in ("new", "ended"):
            self._liveness.heard(self.node_ref.rank)
        self._show_setup(state)
        if state.vanished:
            self._lose(state)
        self._note(state, report["states"]["trials"])
        if state.phase == "new" and not context.stop_order:
            self._start()
        elif (
            state.phase == "running"
            and run.owns_fleet
            and provider_of(self.access.inventory.cloud).poweroff
        ):
            self._set_the_timer(run.bill.stop_at)
        return report["states"]

    def _note(self, state: RankState, trials: dict[str, Any]) -> None:
        """Notes a poll's reply. A late one must not bring back a node that has been given up."""
        with self._hearing:
            if not self.vanished.is_set():
                self.trials = {name: RankState.of(told) for name, told in trials.items()}
                self.state = state

    def _start(self) -> None:
        context, self._is_receiving_code = self._context, True
        self._setup_lines = self._setup_lines or LogLines(self.node_ref.rank, context.show)
        try:
            work = for_worker(context.run(), self.node_ref)
            self._persist(partial(self.client.start, work, context.code()))
        except CommandFailed as error:
            log.error("could not start the job: %s", error)
            self._lose(RankState("ended", "setup", 1))
        finally:
            self._is_receiving_code = False

    def _show_setup(self, state: RankState) -> None:
        if (lines := self._setup_lines) and state.phase != "new":
            for item in self.client.watch(follow=False):
                if isinstance(item, bytes):
                    lines.feed(item)
            if state.phase != "setup":
                lines.finish()
                self._setup_lines = None

    def _set_the_timer(self, stop_at: float | None) -> None:
        """Sets the node's expiry timer to a new stop time.

        What a released node would have cost buys the others more time.
        """
        if stop_at and stop_at != self._timer_set_to:
            [(path, text)] = (f for f in Expiry(stop_at=int(stop_at)).files().items() if f[1])
            # In one step, since a file that was left empty would mean no stop time at all.
            write = f"printf %s {shlex.quote(text)} > {path}.new && mv {path}.new {path}"
            command = shlex.join(["sudo", "-n", "sh", "-c", write])
            if self.access.connection(self.node).run(command).exit_code:
                log.warning("node %d keeps its earlier stop time", self.node_ref.rank)
            self._timer_set_to = stop_at

    def _watch_liveness(self) -> None:
        while self._has_joined() and not self.vanished.wait(ROUND_SECONDS):
            self._context.require_open()
            if self._is_receiving_code:
                self._liveness.heard(self.node_ref.rank)
            for _, fate in self._liveness.look_into([self.node_ref.rank]):
                self._lose(fate)
        self._lose(RankState("lost"))

    def _has_joined(self) -> bool:
        return self.node_ref in self._context.run().sweep.node_refs.values()

    def _lose(self, fate: RankState) -> None:
        with self._hearing:
            if not (self.vanished.is_set() or self.state.over):
                self.state = replace(fate, interrupted=self.state.interrupted or fate.interrupted)
            self.vanished.set()
