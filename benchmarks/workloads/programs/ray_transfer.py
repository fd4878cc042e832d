"""Times Ray actors that each send one shard to each server. One of each is a plain transfer."""

import time
from types import SimpleNamespace
from typing import Any

import numpy as np

from .harness import VALUES_PER_MB, fail, report_transfers, run
from .ray_cluster import ray_node, resource_of
from .team import PATIENCE_SECONDS, Team


class Worker:
    def __init__(self, values: int, shards: int) -> None:
        self._shards = np.array_split(np.zeros(values, np.float32), shards)

    def fill(self, value: int) -> None:
        for shard in self._shards:
            shard.fill(value)

    def shard(self, number: int) -> Any:
        return self._shards[number]


class Server:
    def receive(self, *shards: Any) -> None:
        self._shards = shards

    def count(self, value: int) -> int:
        shards, self._shards = self._shards, ()
        return sum(int((shard == value).sum()) for shard in shards)


def placement(workers: int, servers: int, nodes: int) -> tuple[list[int], list[int]]:
    """Returns a node for each worker and each server.

    With too few nodes, workers still share none with servers, unless there is only one.
    """
    if nodes == 1:
        return [0] * workers, [0] * servers
    for_workers = min(workers, max(1, nodes * workers // (workers + servers)))
    return (
        [number % for_workers for number in range(workers)],
        [for_workers + number % (nodes - for_workers) for number in range(servers)],
    )


def measure(ray: Any, args: SimpleNamespace, nodes: int) -> None:
    def actor(kind: type, rank: int, *arguments: int) -> Any:
        on_node = ray.remote(num_cpus=0, resources={resource_of(rank): 0.001})
        return on_node(kind).remote(*arguments)

    values = args.size_mb * VALUES_PER_MB
    counts = getattr(args, "num_workers", 1), getattr(args, "num_ps", 1)
    worker_ranks, server_ranks = placement(*counts, nodes)
    workers = [actor(Worker, rank, values, len(server_ranks)) for rank in worker_ranks]
    servers = [actor(Server, rank) for rank in server_ranks]
    ray.get([server.receive.remote() for server in servers], timeout=PATIENCE_SECONDS)

    def transfer(number: int) -> float:
        ray.get([worker.fill.remote(number + 1) for worker in workers], timeout=PATIENCE_SECONDS)
        started = time.perf_counter()
        receipts = [
            server.receive.remote(*(worker.shard.remote(index) for worker in workers))
            for index, server in enumerate(servers)
        ]
        ray.get(receipts)
        seconds = time.perf_counter() - started
        right = ray.get([server.count.remote(number + 1) for server in servers])
        if sum(right) != values * len(workers):
            fail(f"transfer {number} arrived with wrong values")
        return seconds

    report_transfers(args, transfer)


def main(args: SimpleNamespace) -> None:
    team = Team()
    with ray_node(team, store_bytes=(100 + 3 * args.total_mb) * 10**6) as head:
        if team.rank == 0:
            import ray

            with ray.init(head, log_to_driver=False, _node_ip_address=team.address):
                measure(ray, args, team.size)
        team.share()


if __name__ == "__main__":
    run(main)
