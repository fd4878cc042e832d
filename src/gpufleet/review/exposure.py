"""Finds what a declared resource leaves open, unencrypted or untagged. Pure."""

from collections.abc import Iterator, Sequence

from gpufleet.clouds.resources import resource_rules
from gpufleet.review.steps import Resource

_BILLED = ("Instance", "Volume", "Disk", "FileSystem", "Bucket", "BucketV2")


def open_ports(resource: Resource) -> Iterator[range]:
    for rules in resource_rules().values():
        yield from rules.open_ports(resource["type"], resource.get("inputs") or {})


def is_unencrypted(resource: Resource) -> bool:
    kind, inputs = resource["type"], resource.get("inputs") or {}
    return any(rules.is_unencrypted(kind, inputs) for rules in resource_rules().values())


def missing_tags(resource: Resource, required: Sequence[str]) -> list[str]:
    """Returns the tags that a resource lacks, if it bills."""
    cloud, _, noun = resource["type"].split(":")
    if not (rules := resource_rules().get(cloud)) or noun not in _BILLED:
        return []
    return [tag for tag in required if not rules.has_tag(resource.get("inputs") or {}, tag)]
