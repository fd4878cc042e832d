"""Proves that a bucket's server refuses to overwrite when it is asked to."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from gpufleet.errors import BadInput
from gpufleet.store.base import AlreadyExists, StoreError

_only_ending = threading.Event()


class UnsafeStore(BadInput):
    """The server lets every racing writer win. It is no StoreError, since no retry can help."""

    def __init__(self, url: str) -> None:
        super().__init__(
            f"{url} cannot hold state or checkpoints: its server ignores conditional writes "
            "(If-None-Match on S3), so two writers could overwrite each other. Use a server "
            "that enforces them, or a folder."
        )


def refuses_to_overwrite(
    create: Callable[[str, bytes], None], delete: Callable[[str], None]
) -> bool:
    """Creates one key twice, and tells whether the second try was refused."""
    key = f".gpufleet-proof-{os.urandom(8).hex()}"
    create(key, b"1")
    try:
        create(key, b"2")
    except AlreadyExists:
        return True
    finally:
        with suppress(StoreError):  # a writer may have no right to delete
            delete(key)
    return False


@contextmanager
def only_ending() -> Iterator[None]:
    """Lets this process write to a store that fails the proof, so that what bills can be ended."""
    _only_ending.set()
    try:
        yield
    finally:
        _only_ending.clear()


def is_only_ending() -> bool:
    return _only_ending.is_set()
