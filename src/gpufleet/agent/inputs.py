"""Brings a job's inputs to this node, and links them into its folder."""

from __future__ import annotations

import fcntl
import time
from collections.abc import Callable
from pathlib import Path

from gpufleet.agent import workspace
from gpufleet.agent.assignment import Assignment, Input
from gpufleet.agent.layout import input_path
from gpufleet.agent.name_lists import write_names
from gpufleet.errors import GpufleetError
from gpufleet.files import remove
from gpufleet.parallel import each
from gpufleet.store import StoreError

_RETRY_SECONDS = 5


def bring(work: Assignment, say: Callable[[str], None]) -> None:
    if work.steward:  # a trial has its steward's links, and must not change what others read
        return
    inputs = [Input(*item) for item in work.inputs]
    each(lambda item: _fetch(item, work, say), [item for item in inputs if not item.is_sent])
    for link in workspace.input_links(work.job):  # an earlier run's
        link.unlink()
    write_names(work.job.inputs, [item.name for item in inputs])
    for item in inputs:
        link = work.job.work / item.name
        link.parent.mkdir(parents=True, exist_ok=True)
        remove(link)
        link.symlink_to(Path(input_path(item.source)).absolute())


def _fetch(item: Input, work: Assignment, say: Callable[[str], None]) -> None:
    from gpufleet.store.mirror import mirror

    copy = Path(input_path(item.source)).absolute()
    copy.parent.mkdir(parents=True, exist_ok=True)
    deadline = time.monotonic() + work.store_patience_seconds
    # Several jobs on one node share the copy, and only the first fetches it.
    with copy.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        while True:
            try:
                if fetched := mirror(item.source, copy):
                    say(f"fetched {fetched / 2**20:,.1f} MiB of the input {item.name}")
                return
            except GpufleetError as error:
                if not isinstance(error, StoreError) or time.monotonic() >= deadline:
                    raise GpufleetError(f"the input {item.name} is missing: {error}") from error
                say(f"waiting for the input {item.name}: {error}")
            time.sleep(_RETRY_SECONDS)
