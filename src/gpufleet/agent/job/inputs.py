"""Brings a job's inputs to this node, and links them into its folder."""

from __future__ import annotations

import fcntl
from collections.abc import Callable
from itertools import repeat
from pathlib import Path

from gpufleet.agent.assignment import Assignment, Input
from gpufleet.agent.job import workspace
from gpufleet.agent.job.input_copies import claim, copy_path
from gpufleet.agent.job.name_lists import write_names
from gpufleet.errors import GpufleetError
from gpufleet.files import remove
from gpufleet.parallel import each
from gpufleet.retries import retry
from gpufleet.store import StoreError, open_store

UNKNOWN = "unknown-"
"""Starts the version of a bucket that the operator could not list. The first node settles it."""
_RETRY_SECONDS = 5
_Count = Callable[[str, int], None]


class InputChanged(GpufleetError):
    def __init__(self, name: str) -> None:
        super().__init__(
            f"the input {name} has changed since the run was submitted. Its checkpoints are kept: "
            "run the job with --resume to go on with the new data, or with --fresh to start anew"
        )


def bring(
    work: Assignment, say: Callable[[str], None], count: _Count = lambda source, size: None
) -> None:
    """Links the inputs into the work folder. `count` hears of the bytes that were fetched."""
    if work.worker:  # a trial has its worker's links, and must not change what others read
        return
    inputs = [Input(*item) for item in work.inputs]
    versions = each(
        lambda item: item.version if item.is_sent else _fetch(item, work, say, count), inputs
    )
    for link in workspace.input_links(work.job):  # an earlier run's
        link.unlink()
    write_names(work.job.inputs, [item.name for item in inputs])
    for item, version in zip(inputs, versions, strict=True):
        claim(item.source, version, work.attempt, is_whole=True)
        link = work.job.work / item.name
        link.parent.mkdir(parents=True, exist_ok=True)
        remove(link)
        link.symlink_to(Path(copy_path(item.source, version)).absolute())


def expected_version(item: Input, found: str, store: str | None) -> str:
    """Returns the version that the run is held to. An unknown one becomes the first one found."""
    if not item.version.startswith(UNKNOWN):
        return item.version
    if store is None:  # then no attempt builds on another's work
        return found
    return open_store(store).set_once(f"inputs/{item.version}", found.encode()).decode()


def _fetch(item: Input, work: Assignment, say: Callable[[str], None], count: _Count) -> str:
    """Returns the version that the node now has."""
    try:
        return retry(
            lambda: _fetch_once(item, work, say, count),
            StoreError,
            repeat(_RETRY_SECONDS),
            seconds=work.store_patience_seconds,
            on_retry=lambda error, _: say(f"waiting for the input {item.name}: {error}"),
        )
    except InputChanged:
        raise
    except GpufleetError as error:
        raise GpufleetError(f"the input {item.name} is missing: {error}") from error


def _fetch_once(item: Input, work: Assignment, say: Callable[[str], None], count: _Count) -> str:
    from gpufleet.store.mirror import mirror, objects_at, version_of

    objects = list(objects_at(item.source))
    version = version_of(objects)
    if version != expected_version(item, version, work.store):
        raise InputChanged(item.name)
    if claim(item.source, version, work.attempt):
        return version
    copy = Path(copy_path(item.source, version)).absolute()
    # Several jobs on one node share the copy, and only the first fetches it.
    with copy.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if fetched := mirror(item.source, copy, objects):
            count(item.source, fetched)
            if version_of(objects_at(item.source)) != version:
                raise InputChanged(item.name)
            say(f"fetched {fetched / 2**20:,.1f} MiB of the input {item.name}")
    return version
