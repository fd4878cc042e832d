"""Finds out what has become of ranks that have fallen silent.

SSH can fail with the node in good health. So a node is lost only on the cloud's word, and hung
only when its heartbeat in the store has stopped too. With no clear answer, we wait, but for a store
only as long as the rest of the run would.
"""

import time
from collections.abc import Iterator, Sequence

from gpufleet.clouds import MachineState
from gpufleet.clouds.base import has_ended
from gpufleet.control.attempt import ranks
from gpufleet.control.attempt.client import AgentClient
from gpufleet.control.attempt.ranks import RankState
from gpufleet.control.backoff import StoreOutage
from gpufleet.progress import duration, log
from gpufleet.stack.access import FleetAccess
from gpufleet.store import StoreError

SUSPECT_AFTER_SECONDS = 5
ROUND_SECONDS = 2


class Liveness:
    def __init__(
        self,
        access: FleetAccess,
        clients: Sequence[AgentClient],
        hung_after: float,
        outage: StoreOutage,
    ):
        self._outage = outage
        self._access, self._hung_after = access, hung_after
        self._clients = {client.rank: client for client in clients}
        self._heard_at = dict.fromkeys(self._clients, time.monotonic())
        self._alive_at = dict(self._heard_at)
        self._stored_heartbeats = dict.fromkeys(self._clients, 0.0)
        self._doubted: set[int] = set()

    def heard(self, rank: int) -> None:
        self._heard_at[rank] = self._alive_at[rank] = time.monotonic()
        self._doubted.discard(rank)

    def silence(self, rank: int) -> float:
        return time.monotonic() - self._heard_at[rank]

    def look_into(self, watched: Sequence[int]) -> Iterator[tuple[int, RankState]]:
        for rank in watched:
            if self.silence(rank) > SUSPECT_AFTER_SECONDS and (fate := self._fate(rank)):
                yield rank, fate

    def last_word(self, rank: int, state: MachineState) -> RankState:
        """Returns the end of a node that is gone. It waits a while for the store to tell that."""
        phase: ranks.Phase = "preempted" if state == "preempted" else "lost"
        while True:
            try:
                stored = self._clients[rank].stored_state()
            except StoreError as error:
                if self._outage.has_lasted_too_long(error):
                    return RankState(phase)
                self._doubt(rank, str(error))
                time.sleep(ROUND_SECONDS)
            else:
                self._outage.end()
                return ranks.last_word(stored, phase)

    def _fate(self, rank: int) -> RankState | None:
        client = self._clients[rank]
        state = self._access.state_of(client.node)
        if has_ended(state, self._access.inventory.cloud, time.time() - client.node.created_at):
            return self.last_word(rank, state)
        if state != "running":
            self._doubt(rank, "the cloud cannot tell what has become of it")
            return None
        try:
            stored = client.stored_state()
        except StoreError as error:
            if self._outage.has_lasted_too_long(error) and self.silence(rank) > self._hung_after:
                log.warning("node %d stays silent, and its store out of reach", rank)
                return RankState("hung")
            self._doubt(rank, str(error))
            return None
        self._outage.end()
        if stored and stored.pulse != self._stored_heartbeats[rank]:
            self._stored_heartbeats[rank], self._alive_at[rank] = stored.pulse, time.monotonic()
        if not client.artifacts or time.monotonic() - self._alive_at[rank] < self._hung_after:
            return None
        log.warning("node %d has given no sign of life for %s", rank, duration(self._hung_after))
        if stored and stored.saved and stored.exit_code == 0:  # all that it made is in the store
            return ranks.last_word(stored, "hung")
        return RankState("hung")

    def _doubt(self, rank: int, why: str) -> None:
        self._alive_at[rank] = time.monotonic()
        if rank not in self._doubted:
            self._doubted.add(rank)
            log.warning("node %d is silent, and is left alone for now: %s", rank, why)
