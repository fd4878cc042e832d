"""Reads what `pulumi stack history` prints. It also knows of plain `pulumi up` and `destroy`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from gpufleet.spec.fleet import Fleet
from gpufleet.spec.placement import Placement
from gpufleet.spec.stack_file import FLEET_KEY, PLACEMENT_KEY

NODES_LEFT = "gpufleet leaves this many nodes: "
EVERYTHING = "gpufleet destroys everything"


@dataclass(frozen=True)
class Update:
    kind: str
    """`update`, `destroy` or `refresh`. A refresh that notes the nodes left counts as a destroy."""
    succeeded: bool
    started: float
    ended: float
    fleet: Fleet | None
    placement: Placement | None
    nodes_left: int = 0
    """After a destroy of ours that spared some."""
    deleted_files: bool = False
    """It was a destroy of ours that spared nothing. Any other leaves the kept files."""


def parse_history(entries: Sequence[Mapping[str, Any]]) -> list[Update]:
    """Returns the updates that have ended, oldest first."""
    return [_update(entry) for entry in reversed(entries) if entry.get("endTime")]


def _update(entry: Mapping[str, Any]) -> Update:
    config = entry.get("config") or {}
    try:
        fleet = Fleet.model_validate(config[FLEET_KEY]["objectValue"])
        placement = Placement.model_validate(config[PLACEMENT_KEY]["objectValue"])
    except (KeyError, ValueError):
        fleet, placement = None, None
    started, ended = (
        datetime.fromisoformat(entry[k]).timestamp() for k in ("startTime", "endTime")
    )
    left = entry.get("message", "").partition(NODES_LEFT)[2]
    return Update(
        "destroy" if left else entry["kind"],
        entry["result"] == "succeeded",
        started,
        ended,
        fleet,
        placement,
        int(left) if left.isdigit() else 0,
        entry.get("message") == EVERYTHING,
    )
