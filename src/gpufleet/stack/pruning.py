"""Works out what can leave a stack's state while machines are still ending. Pure."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from gpufleet.clouds.resources import has_role
from gpufleet.stack.state import Resource, needed_by


def without(resources: Sequence[Resource], urns: Collection[str]) -> list[Resource]:
    """Returns the other resources with no reference to these, as a refresh would leave them."""
    parents = {r["urn"]: r["parent"] for r in resources if r["urn"] in urns}

    def others(dependencies: Sequence[str] | None) -> list[str]:
        return [urn for urn in dependencies or () if urn not in urns]

    def detached(resource: Resource) -> Resource:
        kept = {k: v for k, v in resource.items() if k != "deletedWith" or v not in urns}
        if kept.get("parent") in parents:
            kept["parent"] = parents[kept["parent"]]
        if "dependencies" in kept:
            kept["dependencies"] = others(kept["dependencies"])
        if by_property := kept.get("propertyDependencies"):
            kept["propertyDependencies"] = {k: others(v) for k, v in by_property.items()}
        return kept

    return [detached(resource) for resource in resources if resource["urn"] not in urns]


def placement_groups(members: Sequence[Resource]) -> list[Resource]:
    return [member for member in members if has_role(member["type"], "placement group")]


def held_by_machines(members: Sequence[Resource]) -> list[Resource]:
    """Returns a fleet's parts that a cloud will not delete until its machines have ended."""
    return placement_groups(members) + [m for m in members if has_role(m["type"], "network")]


def deletions_to_defer(
    steps: Sequence[Mapping[str, Any]], resources: Sequence[Resource], held: Collection[str]
) -> set[str]:
    """Returns the planned deletions of held parts, and of whatever those need."""
    deleted = {step["urn"] for step in steps if step["op"] == "delete"}
    return deleted & needed_by(deleted.intersection(held), resources)
