"""Carries one attempt from wherever it stands to its end."""

import math
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any

from gpufleet.control.attempt import ranks
from gpufleet.control.attempt.assignments import assignment_for
from gpufleet.control.attempt.client import PATIENCE_SECONDS, AgentClient, clients_for
from gpufleet.control.attempt.liveness import ROUND_SECONDS, Liveness
from gpufleet.control.attempt.ranks import RankState, StopOrder
from gpufleet.control.backoff import StoreOutage
from gpufleet.control.code_copy import CodeCopy
from gpufleet.control.log_lines import LogLines, ShowLines
from gpufleet.control.state import RunState
from gpufleet.errors import GpufleetError
from gpufleet.parallel import in_background
from gpufleet.progress import log
from gpufleet.records.events import AttemptEnded, EndReason
from gpufleet.records.runs import RunRecord
from gpufleet.remote.connection import CommandFailed, Unreachable, last_line
from gpufleet.stack.access import FleetAccess, NodeGone
from gpufleet.store import StoreError

REPLAYED_LOG_BYTES = 16_384


def has_a_dead_agent(client: AgentClient) -> bool:
    """Tells whether a node takes commands, but its agent cannot answer the simplest call."""
    try:
        client.state()
    except GpufleetError as error:
        return isinstance(error, CommandFailed)
    return False


def _stored_state(client: AgentClient) -> RankState | None:
    with suppress(StoreError):
        return client.stored_state()
    return None


class AttemptDriver:
    """One thread follows each rank. Only the calling thread decides anything."""

    def __init__(
        self,
        run: RunState,
        record: RunRecord,
        access: FleetAccess,
        show: ShowLines,
        outage: StoreOutage | None = None,
        reinstall: Callable[[], bool] = lambda: False,
    ) -> None:
        """Prepares to follow the run's last attempt.

        `reinstall` puts the agent on the nodes again, and tells whether it could.
        """
        self._run, self._record, self._reinstall = run, record, reinstall
        self._clients = clients_for(run, access)
        self._logs = [LogLines(client.node.rank, show) for client in self._clients]
        self._states = [RankState() for _ in self._clients]
        self._liveness = Liveness(
            access, self._clients, run.job.limits.hung_after, outage or StoreOutage()
        )
        self._receiving_code: set[int] = set()
        self._news: queue.Queue[tuple[int, RankState] | BaseException] = queue.Queue()
        self._done = threading.Event()
        self.running = threading.Event()
        """Set once every rank has finished its setup."""

    def drive(
        self, code: Callable[[], CodeCopy], halt: Callable[[], EndReason | None]
    ) -> AttemptEnded:
        """Takes the attempt to its end, and returns how it ended.

        `halt` is asked often, and stops the job by naming a reason.
        """
        for client in self._clients:
            self._in_background(partial(self._follow, client, None if halt() else code))
        self._in_background(self._watch_liveness)
        try:
            ending = ranks.ending(self._states, self._direct(halt))
        finally:
            self._done.set()
        for client, state in zip(self._clients, self._states, strict=True):
            if state.vanished and (seen := client.log_as_seen()):
                self._record.store.write(self._record.log_key(client.attempt, client.rank), seen)
        if ending.exit_code and ending.rank is not None and (last := self._logs[ending.rank].last):
            log.info("The last lines of rank %d:\n    %s", ending.rank, "\n    ".join(last))
        return ending

    def _direct(self, halt: Callable[[], EndReason | None]) -> EndReason | None:
        given: StopOrder | None = None
        halted, halted_at = None, math.inf
        while not all(state.over for state in self._states):
            if halted in (None, "migrated") and (reason := halt()) and reason != halted:
                halted, halted_at = reason, time.monotonic()
            if (order := ranks.stop_order(self._states, halted)) and order != given:
                if given is None:
                    log.info("Stopping the job")
                given = order
                self._tell_all("stop", **order._asdict())
            elif not given and not self.running.is_set() and ranks.may_run(self._states):
                self.running.set()
                log.info("Running")
                self._tell_all("go", peers=self._peers())
            elif halted != "migrated" and time.monotonic() - halted_at > PATIENCE_SECONDS:
                self._give_up_on_the_silent()
            self._take_news()
        return halted

    def _peers(self) -> list[tuple[str, int, str]]:
        addresses = zip(self._clients, (state.address for state in self._states), strict=True)
        return [(client.node.private_address, *at[1:]) for client, at in addresses if at]

    def _give_up_on_the_silent(self) -> None:
        silent = [str(n) for n in self._watched() if self._liveness.silence(n) > PATIENCE_SECONDS]
        if silent:
            listed = ", ".join(silent)
            raise Unreachable(f"the job could not be stopped: no answer from rank {listed}")

    def _watched(self) -> list[int]:
        return [rank for rank, state in enumerate(self._states) if not state.over]

    def _watch_liveness(self) -> None:
        while not self._done.wait(ROUND_SECONDS):
            for rank in tuple(self._receiving_code):
                self._liveness.heard(rank)
            for fate in self._liveness.look_into(self._watched()):
                self._news.put(fate)

    def _follow(self, client: AgentClient, code: Callable[[], CodeCopy] | None) -> None:
        lines = self._logs[client.rank]
        try:
            try:
                self._start_and_watch(client, code)
            except CommandFailed:
                if not (has_a_dead_agent(client) and self._reinstall()):
                    raise
                self._start_and_watch(client, code)
        except NodeGone as gone:
            lines.finish()
            self._news.put((client.rank, self._liveness.last_word(client.rank, gone.state)))
        except CommandFailed as error:
            stored = _stored_state(client)
            if stored and stored.phase == "ended" and has_a_dead_agent(client):
                log.warning("%s; going by what it stored", error)
                self._news.put((client.rank, stored))
                return
            if stored or self._states[client.rank].phase != "new":
                raise
            log.error("could not start the job: %s", error)
            self._news.put(
                (client.rank, RankState("ended", "setup", 1, error=last_line(str(error))))
            )

    def _start_and_watch(self, client: AgentClient, code: Callable[[], CodeCopy] | None) -> None:
        if code:
            client.persist(partial(self._start, client, code), math.inf)
        # The job goes on without us, so we wait for it.
        client.persist(partial(self._watch, client), math.inf)

    def _start(self, client: AgentClient, code: Callable[[], CodeCopy]) -> None:
        if client.state().phase != "new":
            client.skip_to_last(REPLAYED_LOG_BYTES)
            return
        if client.rank == 0:
            log.info("Sending the code%s", " and running setup" if self._run.job.setup else "")
        self._receiving_code.add(client.rank)
        try:
            snapshot = code()
            client.start(assignment_for(self._run, client.rank), snapshot)
        finally:
            self._receiving_code.discard(client.rank)

    def _watch(self, client: AgentClient) -> None:
        lines, last = self._logs[client.rank], None
        for item in client.watch():
            if item != last:  # a frozen supervisor's state is repeated, with the same heartbeat
                self._liveness.heard(client.rank)
            if isinstance(item, bytes):
                lines.feed(item)
                continue
            if item.over:
                lines.finish()
            last = item
            self._news.put((client.rank, item))

    def _tell_all(self, call: str, **arguments: Any) -> None:
        def send(client: AgentClient) -> None:
            try:
                if not self._done.is_set():
                    client.send(call, arguments)
            except CommandFailed:
                # Until it starts, an attempt has no room set aside, and no job to be stopped.
                if call != "stop" or client.state().phase != "new":
                    raise
                self._news.put((client.rank, RankState("ended", interrupted=arguments["reason"])))

        def tell(client: AgentClient) -> None:
            with suppress(NodeGone):
                client.persist(partial(send, client), math.inf)

        for rank in self._watched():
            self._in_background(partial(tell, self._clients[rank]))

    def _in_background(self, action: Callable[[], None]) -> None:
        def report_failure(done: Future[None]) -> None:
            if error := done.exception():
                self._news.put(error)

        in_background(action).add_done_callback(report_failure)

    def _take_news(self) -> None:
        try:
            news = self._news.get(timeout=0.1)
        except queue.Empty:
            return
        if isinstance(news, BaseException):
            raise news
        rank, state = news
        if not self._states[rank].over:
            self._states[rank] = state
