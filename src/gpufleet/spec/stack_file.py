"""Reads gpufleet's part of a Pulumi stack file."""

from dataclasses import dataclass
from pathlib import Path

from gpufleet.errors import did_you_mean
from gpufleet.progress import log
from gpufleet.spec.document import Document, read_document
from gpufleet.spec.fleet import Fleet
from gpufleet.spec.placement import Placement
from gpufleet.spec.validation import validate

FLEET_KEY = "gpufleet:fleet"
PLACEMENT_KEY = "gpufleet:placement"


@dataclass(frozen=True)
class StackFile:
    path: Path
    fleet: Fleet
    placement: Placement | None


def read_stack_file(path: Path, *, drop_bad_placement: bool = False) -> StackFile:
    """Reads a stack file's fleet and placement. Raises InvalidFile with every error.

    `select` sets `drop_bad_placement`, since it will rewrite the placement.
    """
    document = read_document(path)
    config = document.data.get("config") if isinstance(document.data, dict) else None
    config = config if isinstance(config, dict) else {}
    _check_keys(document, list(config))
    fleet = validate(document, Fleet, ("config", FLEET_KEY)) if FLEET_KEY in config else None

    placement = None
    if config.get(PLACEMENT_KEY):
        target = Document(path, document.data) if drop_bad_placement else document
        placement = validate(target, Placement, ("config", PLACEMENT_KEY))
    document.raise_problems()
    assert fleet is not None
    return StackFile(path, fleet, placement)


def declares_a_fleet(path: Path) -> bool:
    """Tells whether a stack file has any setting of gpufleet's, even a misspelt one."""
    data = read_document(path).data
    config = data.get("config") if isinstance(data, dict) else None
    return isinstance(config, dict) and any(key.lower().startswith("gpufleet:") for key in config)


def _check_keys(document: Document, keys: list[str]) -> None:
    """Reports keys that are misplaced or misspelt.

    Keys of other namespaces belong to other programs, and are left alone.
    """
    ours = (FLEET_KEY, PLACEMENT_KEY)
    for key in keys:
        namespace, _, bare = key.lower().rpartition(":")
        if key in ours:
            continue
        if (
            key == "aws:profile"
        ):  # only Pulumi's default provider reads it, and fleets have their own
            log.warning(
                '%s: "aws:profile" does not apply to the fleet; set AWS_PROFILE', document.path
            )
        if namespace in ("", "gpufleet") and bare in Fleet.model_fields:
            document.complain(("config", key), f'"{key}" must be indented under "{FLEET_KEY}"')
        elif namespace == "gpufleet" or (bare in ("fleet", "placement") and FLEET_KEY not in keys):
            hint = did_you_mean(f"gpufleet:{bare}", ours)
            document.complain(("config", key), f'unknown key "{key}"{hint}')
    if FLEET_KEY not in keys:
        document.complain(("config",), f'the file needs "config" with "{FLEET_KEY}" under it')
