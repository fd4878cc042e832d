"""Reads the steps of `pulumi preview --json`. Pure."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, get_args

from gpufleet.review.replacements import changed_paths
from gpufleet.review.report import Mode, Operation, ResourceChange

Step = Mapping[str, Any]
Resource = Mapping[str, Any]

_OPERATIONS = get_args(Operation)


@dataclass(frozen=True)
class PulumiPlan:
    mode: Mode
    changes: Sequence[ResourceChange] = ()
    declared: Sequence[Resource] = ()
    """Everything that exists after the change, with its inputs."""
    drift: Sequence[str] = ()
    notes: Sequence[str] = ()
    failure: str | None = None
    existing: Sequence[Resource] | None = None
    """Everything that exists before the change, or None if that is not known."""
    is_complete: bool = True
    """False if the program may declare more than `declared` holds."""


def name_of(resource: Resource) -> str:
    return str(resource["urn"]).split("::", 3)[3]


def declared_in(steps: Iterable[Step]) -> list[Resource]:
    """Returns the resources that the steps leave in place, with parents before their children."""
    kept = (step for step in steps if step["op"] in ("same", "create", "update", "replace"))
    return [step["newState"] for step in kept if "newState" in step]


def changes_in(steps: Sequence[Step]) -> list[ResourceChange]:
    """Returns the changes to cloud resources, the most harmful first."""
    found = [
        ResourceChange(
            operation=step["op"],
            type=resource["type"],
            name=name_of(resource),
            properties=_causes(step),
        )
        for step in steps
        if step["op"] in _OPERATIONS
        and _is_in_a_cloud(resource := step.get("newState") or step["oldState"])
    ]
    return sorted(found, key=lambda each: (_OPERATIONS.index(each.operation), each.type, each.name))


def deletion_of(resources: Iterable[Resource]) -> list[Step]:
    return [{"op": "delete", "oldState": each} for each in resources if not each.get("external")]


def drift_in(recorded: Sequence[Resource], steps: Sequence[Step]) -> list[str]:
    """Returns a line for each resource that is gone or was changed by hand.

    After a refresh, a step's old state is what the cloud has. Only what the program sets is
    compared, since a cloud fills in and reorders the rest as it likes.
    """
    planned = [step for step in steps if step["op"] != "refresh" and "oldState" in step]
    actual = {step["oldState"].get("id"): step["oldState"] for step in planned}
    by_urn = {step["oldState"]["urn"]: step["oldState"] for step in planned}
    found = []
    for resource in filter(_is_in_a_cloud, recorded):
        if resource.get("external") or resource.get("pendingReplacement"):
            continue
        # An alias gives a resource another URN.
        if not (now := by_urn.get(resource["urn"]) or actual.get(resource.get("id"))):
            found.append(f"{name_of(resource)} is gone")
            continue
        was, became = (_as_set(each, resource.get("inputs") or {}) for each in (resource, now))
        if changed := {_top(path) for path in changed_paths(was, became)}:
            found.append(f"{name_of(resource)} was changed by hand: {', '.join(sorted(changed))}")
    return found


def _as_set(resource: Resource, inputs: Iterable[str]) -> Any:
    outputs = resource.get("outputs") or {}
    return _canonical({key: outputs.get(key) for key in inputs})


def _canonical(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: plain for key, item in value.items() if (plain := _canonical(item))}
    if isinstance(value, list):
        return sorted(map(_canonical, value), key=lambda item: json.dumps(item, sort_keys=True))
    return value


def _is_in_a_cloud(resource: Resource) -> bool:
    return bool(resource.get("custom")) and not resource["type"].startswith("pulumi:")


def _causes(step: Step) -> tuple[str, ...]:
    detail = step.get("detailedDiff") or {}
    if step["op"] == "update":
        return tuple(sorted(detail or step.get("diffReasons") or ()))
    if step["op"] != "replace":
        return ()
    forcing = [path for path, diff in detail.items() if "replace" in diff["kind"]]
    tops = {_top(path) for path in forcing}
    more = (path for path in step.get("replaceReasons") or () if _top(path) not in tops)
    return tuple(sorted({*forcing, *more}))


def _top(path: str) -> str:
    return re.split(r"[.\[]", path)[0]
