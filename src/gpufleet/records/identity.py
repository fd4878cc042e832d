"""Keeps what is set once and then trusted: the backend's id, and each machine's host keys."""

import os
from collections.abc import Sequence

from gpufleet.store import Store

_BACKEND_ID = "backend-id"


def backend_id(store: Store) -> str:
    """Returns the id that tells this state's cloud resources from those of any other state."""
    known = store.get(_BACKEND_ID) or store.set_once(_BACKEND_ID, os.urandom(8).hex().encode())
    return known.decode().strip()


def pinned_host_keys(store: Store, machine_id: str) -> tuple[str, ...]:
    return tuple((store.get(f"host-keys/{machine_id}") or b"").decode().splitlines())


def pin_host_keys(store: Store, machine_id: str, keys: Sequence[str]) -> tuple[str, ...]:
    """Pins a machine's host keys, and returns those that stand: the first pin wins.

    They are kept by machine and not by address, which clouds reuse.
    """
    pinned = store.set_once(f"host-keys/{machine_id}", "\n".join(keys).encode())
    return tuple(pinned.decode().splitlines())
