"""Gets a checkpoint's files back."""

import errno
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from gpufleet.checkpoint import manifest
from gpufleet.checkpoint.building import Builder
from gpufleet.checkpoint.download import download
from gpufleet.checkpoint.entries import Checkpoint, Part
from gpufleet.checkpoint.errors import Conflict, Damaged
from gpufleet.checkpoint.manifest import Item
from gpufleet.checkpoint.target import Target
from gpufleet.checkpoint.union import Union, unite
from gpufleet.errors import BadInput, GpufleetError
from gpufleet.progress import counted, log
from gpufleet.store import Store


class Damage(NamedTuple):
    id: int
    step: int | None
    """None if the log entry itself is damaged."""
    reason: str

    def __str__(self) -> str:
        what = f"entry {self.id} of the log" if self.step is None else f"step {self.step}"
        return f"{what}: {self.reason}"


class Restored(NamedTuple):
    checkpoint: Checkpoint
    foreign: frozenset[str]
    """The relative paths that the rank had not saved itself."""
    kept: Path | None
    """Where the target's other files went, if it had any."""
    skipped: tuple[Damage, ...] = ()
    items: Sequence[Item] = ()

    @property
    def step(self) -> int:
        return self.checkpoint.step


def unreadable_entry(slot: int) -> Damage:
    return Damage(slot, None, "it is damaged, and may have been a checkpoint")


def files_for(store: Store, checkpoint: Checkpoint, rank: int | None) -> Union:
    parts = checkpoint.parts
    if checkpoint.per_node and (rank is not None or checkpoint.nodes > 1):
        parts = tuple(part for part in parts if part.rank == rank)
        if not parts:
            raise BadInput(
                f"step {checkpoint.step} was saved per node; "
                f"name a rank from 0 to {checkpoint.nodes - 1}"
            )
    try:
        files = unite(((part.rank, manifest.load(store, part)) for part in parts), rank)
    except Conflict as error:
        raise Damaged(str(error)) from error
    if files.differing and rank is None:
        log.warning(
            "the ranks differ in %s, such as %s; name a rank to get its own",
            counted(len(files.differing), "file"),
            min(files.differing),
        )
    return files


def write_out(
    store: Store, files: Union, target: Target, live: Sequence[Part], discard: bool
) -> Path | None:
    try:
        with target.staging(private=files.mode is not None) as staging:
            builder = Builder(staging, files.items, files.places)
            download(store, builder.wanted, builder.write, live)
            builder.finish()
            replaced = None if discard else {item.path for item in files.items}
            return target.replace_with(staging, replaced, files.mode)
    except OSError as error:
        reason = error.strerror or str(error)
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            reason = f"the disk is full ({reason}); it needs {files.bytes:,} bytes free"
        raise GpufleetError(f"cannot restore into {target.path}: {reason}") from error
