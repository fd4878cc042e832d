"""Starts an engine's daemons on this node, and keeps them running."""

from __future__ import annotations

import signal
import subprocess
import time
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress

from gpufleet.agent.clusters.engine import Engine
from gpufleet.agent.clusters.mpi import Mpi
from gpufleet.agent.clusters.ray import Ray
from gpufleet.agent.clusters.slurm import Slurm
from gpufleet.agent.processes import ProcessTree
from gpufleet.errors import GpufleetError

ENGINES: Mapping[str, type[Engine]] = {"ray": Ray, "mpi": Mpi, "slurm": Slurm}
POLL_SECONDS = 0.05
PATIENCE_SECONDS = 600
_STARTS = 5
# A daemon that has run for this long was sound, so its starts are counted afresh.
_SOUND_SECONDS = 300
_LOG_LINES = 15


class Daemons:
    def __init__(self, engine: Engine, environment: Mapping[str, str], tree: ProcessTree) -> None:
        self._engine, self._environment, self._tree = engine, environment, tree
        self._commands = engine.daemons()
        self._running: dict[str, subprocess.Popen[bytes]] = {}
        self._started_at: dict[str, float] = {}
        self._starts = Counter[str]()
        self._created_at = time.monotonic()

    @property
    def pids(self) -> set[int]:
        return {self._running[name].pid for name in self._commands if name in self._running}

    def keep_running(self) -> None:
        """Starts each daemon that is not running.

        A Ray worker that was taken for dead exits, and so rejoins.
        """
        self._tree.reap()
        for name, command in self._commands.items():
            if name not in self._running or self._running[name].returncode is not None:
                self._count_a_start(name)
                self._start(name, command)

    def cluster_is_ready(self) -> bool:
        """Tells whether every node has joined, and raises if that takes too long.

        The check fails for as long as the head is starting, so only time limits it.
        """
        if time.monotonic() - self._created_at > PATIENCE_SECONDS:
            raise self._failure("some nodes did not join", *self._running)
        check = self._running.get("readiness")
        if check is None or check.returncode:
            self._start("readiness", self._engine.readiness())
        return check is not None and check.returncode == 0

    def stop(self, seconds: float) -> None:
        """Stops only the daemons, so that Slurm's jobs outlive a change of its nodes."""
        for child in reversed(self._running.values()):
            if child.returncode is None:
                child.send_signal(signal.SIGTERM)
                with suppress(subprocess.TimeoutExpired):
                    child.wait(seconds)
                child.kill()

    def _count_a_start(self, name: str) -> None:
        if name in self._running:
            if time.monotonic() - self._started_at[name] > _SOUND_SECONDS:
                self._starts[name] = 0
            if self._starts[name] >= _STARTS:
                raise self._failure(f"{name} keeps exiting", name)
            print(f"gpufleet: {name} exited, and is started again", flush=True)
        self._starts[name] += 1
        self._started_at[name] = time.monotonic()

    def _start(self, name: str, command: list[str]) -> None:
        with (self._engine.folder / f"{name}.log").open("ab") as log:
            self._running[name] = self._tree.start(
                command, env=self._environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )

    def _failure(self, why: str, *names: str) -> GpufleetError:
        member = self._engine.member
        lines = [f"{member.engine} is not up on rank {member.rank}: {why}"]
        for name in names:
            said = (self._engine.folder / f"{name}.log").read_text(errors="replace").splitlines()
            lines += [f"  {name}: {line}" for line in said[-_LOG_LINES:]]
        return GpufleetError("\n".join(lines))
