"""Tunes Python's garbage collector, for the processes that gpufleet owns."""

import atexit
import gc


def collect_rarely() -> None:
    """Makes the garbage collector run rarely.

    SDKs and catalogs make many objects that are never garbage. Scanning them is wasted time.
    """
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)
