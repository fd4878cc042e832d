"""Edits a Pulumi deployment so that `shared_storage: keep` outlives a destroy. Pure.

A resource that is marked `retainOnDelete` leaves the state at a destroy, and stays in the cloud.
To put it back, the state needs its parents and its provider too. Together they are its `part`.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from gpufleet.clouds.resources import has_role
from gpufleet.stack.state import FLEET_TYPE, Resource, descendants, holds_files

_RETAIN = "retainOnDelete"
_SECRET = ("4dabf18193072939515e22adb298388d", "1b47061264138c4ac30d75fd1eb44270")
_LINKS = ("dependencies", "propertyDependencies", "deletedWith")


def retained(resources: Sequence[Resource]) -> list[Resource]:
    """Returns the resources, with the files of every fleet that keeps them marked."""
    keeping = [f for f in _fleets(resources) if f["inputs"]["shared_storage"] == "keep"]
    urns = _urns(r for fleet in keeping for r in _storage(descendants(fleet, resources)))
    return [{**r, _RETAIN: True} if r["urn"] in urns else r for r in resources]


def released(resources: Sequence[Resource], fleet_urns: Collection[str]) -> list[Resource]:
    """Returns the resources, with the mark taken off the files of these fleets."""
    fleets = [fleet for fleet in _fleets(resources) if fleet["urn"] in fleet_urns]
    members = [member for fleet in fleets for member in descendants(fleet, resources)]
    urns = _urns(r for r in members if holds_files(r) or has_role(r["type"], "files' network"))
    return [_without(r, [_RETAIN]) if r["urn"] in urns else r for r in resources]


def retained_part(resources: Sequence[Resource]) -> list[Resource]:
    """Returns the marked files and all that a state needs to hold them, without any secret."""
    storage = [r for fleet in _fleets(resources) for r in _storage(descendants(fleet, resources))]
    wanted = _urns(r for r in storage if r.get(_RETAIN))
    for resource in reversed(resources):  # the state lists a resource after those that it needs
        if resource["urn"] in wanted:
            wanted |= {resource.get("parent", ""), _provider_urn(resource)}
    return [_standalone(r) for r in resources if r["urn"] in wanted and not r.get("delete")]


def with_part(resources: Sequence[Resource], part: Sequence[Resource]) -> list[Resource]:
    """Returns the resources, and after them those of `part` that they lack."""
    ids = {resource["urn"]: resource.get("id") for resource in resources}

    def linked(resource: Resource) -> Resource:
        provider = _provider_urn(resource)
        return (
            {**resource, "provider": f"{provider}::{ids[provider]}"}
            if provider in ids
            else resource
        )

    return [*resources, *(linked(resource) for resource in part if resource["urn"] not in ids)]


def may_have_left_files(resources: Sequence[Resource]) -> bool:
    """Tells whether a state is one that a destroy of kept files could have led to."""
    keeps = (fleet["inputs"]["shared_storage"] == "keep" for fleet in _fleets(resources))
    return all(keeps) and not file_ids(resources)


def file_ids(resources: Sequence[Resource]) -> set[str]:
    """Names each fleet's files by id and time, since GCP gives a new share the old one's id."""
    members = (r for fleet in _fleets(resources) for r in descendants(fleet, resources))
    return {f"{r['id']}@{r['created']}" for r in members if holds_files(r)}


def _fleets(resources: Sequence[Resource]) -> list[Resource]:
    return [resource for resource in resources if FLEET_TYPE.fullmatch(resource["type"])]


def _storage(members: Sequence[Resource]) -> list[Resource]:
    files = [member for member in members if holds_files(member)]
    return files and files + [
        member for member in members if has_role(member["type"], "files' network")
    ]


def _urns(resources: Iterable[Resource]) -> set[str]:
    return {resource["urn"] for resource in resources}


def _provider_urn(resource: Resource) -> str:
    return str(resource.get("provider", "")).rpartition("::")[0]


def _standalone(resource: Resource) -> Resource:
    """Returns a resource without its links and secrets.

    A secret may be under a key that the stack has since left. A refresh reads it anew.
    """
    values = {
        side: {key: value for key, value in resource[side].items() if not _has_secret(value)}
        for side in ("inputs", "outputs")
        if side in resource
    }
    if resource["type"] == "pulumi:pulumi:Stack":
        values["outputs"] = {}  # they tell of nodes that are gone
    return {**_without(resource, _LINKS), **values}


def _has_secret(value: Any) -> bool:
    if isinstance(value, Mapping):
        return _SECRET in value.items() or any(map(_has_secret, value.values()))
    return isinstance(value, list) and any(map(_has_secret, value))


def _without(resource: Resource, keys: Collection[str]) -> Resource:
    return {key: value for key, value in resource.items() if key not in keys}
