"""Picks ports for programs that must be told theirs long before they listen."""

from __future__ import annotations

import random
import socket
from itertools import islice

from gpufleet.errors import GpufleetError

# Below those that kernels hand to outgoing connections, and below torchrun's defaults.
PORTS = range(20_000, 29_000)


def free_ports(count: int, among: range = PORTS) -> list[int]:
    """Picks free ports at random.

    Other jobs on this machine may have been told ports that are still free.
    """
    found = list(islice(filter(_is_free, random.sample(among, len(among))), count))
    if len(found) < count:
        raise GpufleetError(f"too few ports from {among[0]} to {among[-1]} are free")
    return found


def _is_free(port: int) -> bool:
    """Tells whether the port can be bound on every address.

    It tries without SO_REUSEADDR, which the job's program may not set.
    """
    with socket.socket() as probe:
        try:
            probe.bind(("", port))
        except OSError:
            return False
    return True
