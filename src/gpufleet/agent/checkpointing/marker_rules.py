"""Decides from the nodes' reports which of a marker's steps are whole. Pure.

A marker speaks for one process, and others may still be writing, on its node or on another. So a
node's part counts only when it has as many files as it had for the steps before.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

# Until a node has been quiet through two steps, and for this long, it may only be late.
SILENT_SECONDS = 10
_STEPS_COMPARED = 2


class Part(NamedTuple):
    """What one node has of one step."""

    files: int = 0
    revision: int = 0
    """It rises whenever a file is added or written."""
    has_marker: bool = False
    """The marker has appeared here in this attempt, or was restored. It may be gone since."""
    is_settled: bool = True
    """Its files are closed, and have not changed for a while."""
    is_lost: bool = False
    """It is torn, or its marker or all of its files have been deleted."""
    is_new: bool = False
    """Its marker was written in this attempt."""
    is_deleted: bool = False


class Report(NamedTuple):
    parts: Mapping[int, Part]
    has_finished: bool = False
    """The node's job has exited with 0 by itself, so nothing more will come."""


class Decision(NamedTuple):
    withdraw: list[int]
    """These were committed, and more of their files have come or are missing."""
    commit: int | None


def decide(
    nodes: Sequence[Report], committed: Mapping[int, Sequence[Part]], marked_seconds: float
) -> Decision:
    """Picks the newest whole step, and the committed ones that were not whole after all.

    `committed` has each step's parts at its commit. `marked_seconds` counts from the first marker.
    """
    marked = marked_steps(nodes)
    settled = [step for step in marked if all(part.is_settled for part in parts_of(step, nodes))]
    trusts_silence = len(settled) > 1 and marked_seconds >= SILENT_SECONDS

    def has_every_file(step: int, parts: Sequence[Part], trusts_silence: bool) -> bool:
        earlier = [each for each in marked if each < step]
        return all(
            _is_complete(part, node, earlier, trusts_silence)
            for part, node in zip(parts, nodes, strict=True)
        )

    withdraw = [
        step
        for step, parts in committed.items()
        if _revisions(parts) != _revisions(parts_of(step, nodes))
        or not has_every_file(step, parts, True)
    ]
    newest = max((step for step in committed if step not in withdraw), default=-1)
    whole = (
        step
        for step in reversed(settled)
        if step > newest and any(part.is_new for part in parts_of(step, nodes))
        if not any(part.is_lost for part in parts_of(step, nodes))
        if has_every_file(step, parts_of(step, nodes), trusts_silence)
    )
    return Decision(withdraw, next(whole, None))


def marked_steps(nodes: Sequence[Report]) -> list[int]:
    return sorted({step for node in nodes for step, part in node.parts.items() if part.has_marker})


def parts_of(step: int, nodes: Sequence[Report]) -> list[Part]:
    return [node.parts.get(step, Part()) for node in nodes]


def _is_complete(part: Part, node: Report, earlier: Sequence[int], trusts_silence: bool) -> bool:
    counts = [node.parts.get(step, Part()).files for step in earlier]
    usual = max(counts[-_STEPS_COMPARED:], default=0)
    if node.has_finished:
        return True
    if usual or part.files:
        return part.files >= usual
    # One that has written two steps in a row is no silent node, but a slow or a dead one.
    return trusts_silence and not any(map(all, pairwise(counts)))


def _revisions(parts: Sequence[Part]) -> list[int]:
    return [part.revision for part in parts]
