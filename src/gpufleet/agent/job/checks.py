"""Checks that a job runs as its file says: with its trainer's hook, and as one world."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from gpufleet.agent.assignment import Assignment
from gpufleet.agent.job.interface import needs_one_world

_POLL_SECONDS = 2
# A job may well take a few steps by itself before it joins the others.
ALONE_SECONDS = 120
_SAVES = {"huggingface": "checkpoint-*/trainer_state.json", "lightning": "*.ckpt"}
_DEEPEST_SAVE = 4
_CALLS = {"huggingface": "Trainer.train()", "lightning": "Trainer.fit()"}
_ALONE = (
    "this node trained alone, though `engine: torchrun` joins {nodes} nodes. Start the trainer "
    "with torchrun or `accelerate launch`, and have it join the process group. If each node "
    "should work by itself, remove the engine."
)
_UNATTACHED = (
    "checkpoint.trainer could not attach: no Python of the job was seen to call {call}, so nothing "
    "was committed. Python must start without -I, -E or -S, and a script that sets PYTHONPATH "
    "must keep its value, as in PYTHONPATH=src:$PYTHONPATH."
)


class JobChecks:
    def __init__(self, work: Assignment) -> None:
        self._work = work
        # Under a cluster's engine, the trainer may run on any node.
        runs_the_trainer = work.rank == 0 and (work.engine in (None, "torchrun") or work.nodes == 1)
        self._trainer = work.trainer if runs_the_trainer else None
        self._has_met = False
        self._is_over = False

    def watch(self, fail: Callable[[str], None]) -> None:
        """Stops the job as soon as it is sure to fail a check, since its nodes bill meanwhile."""
        earlier_saves = self._saves()
        while not self._is_over and (self._awaits_the_hook() or self._awaits_the_world()):
            self._has_met = self._has_met or (self._awaits_the_world() and self._is_connected())
            is_unattached = self._saves() - earlier_saves and self._awaits_the_hook()
            if (is_unattached or self._seconds_alone() > ALONE_SECONDS) and (why := self._fault()):
                fail(why)
                return
            time.sleep(_POLL_SECONDS)

    def fault_at_the_end(self) -> str | None:
        """Says why a job that exited with 0 is no success."""
        self._is_over = True
        return self._fault()

    def _fault(self) -> str | None:
        if self._awaits_the_hook():
            return _UNATTACHED.format(call=_CALLS[str(self._trainer)])
        if not self._awaits_the_world():
            return None
        has_met = self._has_met or self._has_seen("launched") or self._is_connected()
        if self._has_seen("alone") or (self._has_seen("torch") and not has_met):
            return _ALONE.format(nodes=self._work.nodes)
        return None

    def _has_seen(self, fact: str) -> bool:
        return (self._work.attempt.facts / fact).exists()

    def _awaits_the_hook(self) -> bool:
        return bool(self._trainer) and not self._has_seen("trainer")

    def _awaits_the_world(self) -> bool:
        return needs_one_world(self._work) and not self._has_seen("joined")

    def _seconds_alone(self) -> float:
        with suppress(FileNotFoundError):
            return time.time() - (self._work.attempt.facts / "alone").stat().st_mtime
        return 0

    def _saves(self) -> set[Path]:
        if not self._awaits_the_hook():
            return set()
        patterns = ["*/" * depth + _SAVES[str(self._trainer)] for depth in range(_DEEPEST_SAVE)]
        folder = self._work.checkpoint_folder
        return {path for pattern in patterns for path in folder.glob(pattern)}

    def _is_connected(self) -> bool:
        """Looks for the rendezvous, which shows a launcher that our hooks did not reach."""
        port = f":{int(self._work.env['PET_MASTER_PORT']):04X}"
        for table in Path("/proc/net").glob("tcp*"):
            for _, own, peer, *_ in map(str.split, table.read_text().splitlines()[1:]):
                if peer.endswith(port) or (own.endswith(port) and not peer.endswith(":0000")):
                    return True
        return False
