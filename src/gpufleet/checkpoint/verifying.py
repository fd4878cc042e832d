"""Reads everything that the checkpoints need, to find damage before a restore does."""

from typing import NamedTuple

from gpufleet.checkpoint import manifest
from gpufleet.checkpoint.download import download
from gpufleet.checkpoint.entries import Checkpoint, Part
from gpufleet.checkpoint.errors import Damaged
from gpufleet.checkpoint.log import Log
from gpufleet.checkpoint.manifest import Places
from gpufleet.checkpoint.restoring import Damage, unreadable_entry
from gpufleet.store import Store


class Report(NamedTuple):
    sound: tuple[Checkpoint, ...]
    damaged: tuple[Damage, ...]

    @property
    def ok(self) -> bool:
        return not self.damaged


def verify(store: Store, log: Log) -> Report:
    history = log.read()
    live = history.live_parts()
    checked: Places = {}

    def check(part: Part) -> None:
        places = manifest.load(store, part).places
        new = {digest: place for digest, place in places.items() if checked.get(digest) != place}
        download(store, new, lambda chunks: checked.update({d: new[d] for d in chunks}), live)

    sound, damaged = [], []
    for checkpoint in history.checkpoints:
        reasons = []
        for part in checkpoint.parts:
            try:
                check(part)
            except Damaged as error:
                reasons.append(str(error))
        if not reasons:
            sound.append(checkpoint)
        elif checkpoint in log.read().checkpoints:  # or else it was pruned meanwhile
            damaged.append(Damage(checkpoint.id, checkpoint.step, "; ".join(reasons)))
    return Report(tuple(sound), (*damaged, *map(unreadable_entry, history.unreadable)))
