"""Times MPI's Send from rank 0 to rank 1."""

import sys
import time
from types import SimpleNamespace

import numpy as np
from mpi4py import MPI

from .harness import VALUES_PER_MB, report_transfers, run

world = MPI.COMM_WORLD


def abort(reason: str) -> None:
    """Prints the reason and ends both ranks. One that merely exits leaves the other waiting."""
    print(f"error: {reason}", file=sys.stderr, flush=True)
    world.Abort(1)


def main(args: SimpleNamespace) -> None:
    if world.size != 2:
        abort(f"there must be 2 ranks, and MPI has {world.size}")
    values = np.zeros(args.size_mb * VALUES_PER_MB, np.float32)
    shards = np.array_split(values, args.shards)
    receipt = bytearray(1)

    def send(number: int) -> float:
        values.fill(number + 1)
        world.Barrier()
        started = time.perf_counter()
        for shard in shards:
            world.Send(shard, 1)
        world.Recv(receipt, 1)  # a Send returns while its end is still in a buffer
        return time.perf_counter() - started

    if world.rank == 0:
        report_transfers(args, send, prefix="0 ")
        return
    for number in range(args.iters):
        world.Barrier()
        for shard in shards:
            world.Recv(shard, 0)
        world.Send(receipt, 0)
        if (values != number + 1).any():
            abort(f"transfer {number} arrived with wrong values")


if __name__ == "__main__":
    run(main)
