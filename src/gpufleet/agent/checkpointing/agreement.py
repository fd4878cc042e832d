"""Decides which of their waiting snapshots the nodes upload next. Pure.

A job may commit faster than the store takes it, so some snapshots are skipped. If each node chose
for itself, no step might ever be whole. Rank 0 therefore chooses for all.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

MOST_WAITING = 2


class Key(NamedTuple):
    """The nodes' snapshots with one key make one checkpoint."""

    step: int
    repeat: int
    """It tells the commits of one step apart, and rises from each to the next."""


class Holding(NamedTuple):
    """One node's report."""

    waiting: Sequence[Key]
    """The oldest comes first."""
    last: Key | None
    uploading: bool
    job_is_over: bool


class UploadPlan(NamedTuple):
    drop: list[Key]
    upload: Key | None
    settled: bool
    """Nothing more will be committed or uploaded."""


def plan(nodes: Sequence[Holding]) -> UploadPlan:
    everywhere = [key for key in nodes[0].waiting if all(key in n.waiting for n in nodes)]
    # A node's newest is in nobody's way, and may yet be matched if the steps count down.
    drop = {key for node in nodes for key in node.waiting[:-1] if _passed_by(key, nodes)}
    if everywhere:
        for node in nodes:
            drop.update(node.waiting[: node.waiting.index(everywhere[-1])])
    idle = not any(node.uploading for node in nodes)
    return UploadPlan(
        sorted(drop - set(everywhere[-1:])),
        everywhere[-1] if everywhere and idle else None,
        idle and not everywhere and all(node.job_is_over for node in nodes),
    )


def displaced(waiting: Sequence[Key]) -> Key | None:
    """Picks the snapshot that gives way to a new one. A slower node may yet match the oldest."""
    return waiting[-1] if len(waiting) >= MOST_WAITING else None


def _passed_by(key: Key, nodes: Sequence[Holding]) -> bool:
    return any(n.last is not None and n.last > key and key not in n.waiting for n in nodes)
