"""Starts one drill's cluster, acts as its driver, and harms its workers, in a process of its own.

Each line of stdin names a method of Executor and gives its arguments. Each gets a line in reply.
"""

import json
import os
import signal
import sys
import time
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import asdict
from typing import Any

import psutil
import ray
from ray.cluster_utils import Cluster

from gpufleet.ray_config.outcomes import DrillResult, Fault

_NODE: dict[str, Any] = {"node_ip_address": "127.0.0.1", "object_store_memory": 80 << 20}
_BATCH = 200
_POLL_SECONDS = 0.1
_HEALTHY_SECONDS = 180  # Ray waits for ever on work that no living node can take
_AFTERMATH_SECONDS = 5  # a worker that wakes may yet give up, or be given up
_CALL_SECONDS = 60  # how long a call may take to end, once its worker's fate is known


class Victim:
    """One worker node, with an actor on it, on its way through one fault."""

    def __init__(self, node: Any, resource: str) -> None:
        self.node_id = node.node_id
        self._raylet = psutil.Process(node.all_processes["raylet"][0].process.pid)

        class Resident:
            def answer(self) -> None:
                pass

        self._actor: Any = ray.remote(num_cpus=0, resources={resource: 1})(Resident).remote()

    def call(self) -> Future[None]:
        future: Future[None] = self._actor.answer.remote().future()
        return future

    def suffer(self, fault: Fault) -> None:
        self.outcome = DrillResult(fault.kind, fault.seconds)
        self._processes = [self._raylet, *self._raylet.children(recursive=True)]
        self._started = time.monotonic()
        self._send(signal.SIGSTOP)  # before a kill too, so that none can report another's end
        if fault.kind == "kill":
            self._send(signal.SIGKILL)
        self._must_wake = fault.kind == "stall"
        self._call = self.call()
        self._call.add_done_callback(self._note_call)

    def advance(self, is_alive: bool) -> bool:
        """Moves the fault on, and tells whether there is no more to learn."""
        outcome, now = self.outcome, self._elapsed()
        if not is_alive and outcome.declared_dead_after is None:
            outcome.declared_dead_after = now
        if self._must_wake and now >= outcome.seconds:
            self._must_wake = False
            self._send(signal.SIGCONT)
        call_ended = (outcome.call_failed_after, outcome.call_answered_after) != (None, None)
        if outcome.declared_dead_after is not None:
            return call_ended or now > outcome.declared_dead_after + _CALL_SECONDS
        if outcome.kind != "stall":
            return now > outcome.seconds
        return now > outcome.seconds + (_AFTERMATH_SECONDS if call_ended else _CALL_SECONDS)

    def _note_call(self, call: Future[None]) -> None:
        if call.exception():
            self.outcome.call_failed_after = self._elapsed()
        else:
            self.outcome.call_answered_after = self._elapsed()

    def _elapsed(self) -> float:
        return round(time.monotonic() - self._started, 2)

    def _send(self, number: signal.Signals) -> None:
        for process in self._processes:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)


class Executor:
    def start(self, system_config: dict[str, Any], workers: int) -> str:
        cluster = Cluster(shutdown_at_exit=False)
        cluster.add_node(
            num_cpus=0,
            include_dashboard=False,
            include_log_monitor=False,
            no_monitor=True,
            _system_config=system_config,
            **_NODE,
        )
        ray.init(address=cluster.address, log_to_driver=False)
        self._victims = []
        for resource in (f"worker-{number}" for number in range(workers)):
            victim = Victim(cluster.add_node(resources={resource: 1}, **_NODE), resource)
            victim.call().result(_HEALTHY_SECONDS)
            self._victims.append(victim)
        self._task = ray.remote(lambda: None)
        self.throughput(1)  # starts the processes that run tasks
        return str(ray.__version__)

    def throughput(self, seconds: float) -> float:
        started, tasks = time.monotonic(), 0
        while (elapsed := time.monotonic() - started) < seconds:
            batch = [self._task.remote() for _ in range(_BATCH)]
            tasks += len(ray.get(batch, timeout=_HEALTHY_SECONDS))
        return tasks / elapsed

    def harm(self, faults: list[dict[str, Any]]) -> list[dict[str, Any]]:
        if not _living() >= {victim.node_id for victim in self._victims}:
            raise RuntimeError("Ray declared a healthy worker dead before any fault")
        for victim, fault in zip(self._victims, faults, strict=True):
            victim.suffer(Fault(**fault))
        while True:
            living = _living()
            finished = [victim.advance(victim.node_id in living) for victim in self._victims]
            if all(finished):
                return [asdict(victim.outcome) for victim in self._victims]
            time.sleep(_POLL_SECONDS)


def _living() -> set[str]:
    return {node["NodeID"] for node in ray.nodes() if node["Alive"]}


def main() -> None:
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # Ray's programs inherit it, and print
    executor = Executor()
    for line in sys.stdin:
        method, arguments = json.loads(line)
        try:
            reply = {"value": getattr(executor, method)(**arguments)}
        except TimeoutError:
            reply = {"error": "its workers did no work before any fault; were they declared dead?"}
        except Exception as error:
            reply = {"error": str(error) or repr(error)}
        print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    main()
