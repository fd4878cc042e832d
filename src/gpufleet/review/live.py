"""Previews against the real state and the real cloud, and only reads them."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from gpufleet.clouds import adapter_for, provider_of, providers
from gpufleet.control.names import runs_on
from gpufleet.errors import GpufleetError
from gpufleet.fleet.standing import Standing, standing_of
from gpufleet.review.program import Program
from gpufleet.review.steps import (
    PulumiPlan,
    Resource,
    changes_in,
    declared_in,
    deletion_of,
    drift_in,
)
from gpufleet.stack.backend import Backend
from gpufleet.stack.pulumi_cli import Stack
from gpufleet.stack.state import parse_state


@dataclass(frozen=True)
class Recorded:
    """What the state says of one stack."""

    resources: Sequence[Resource] = ()
    standing: Standing = field(default_factory=Standing)
    jobs: Sequence[str] = ()
    """The names of those that are running on it."""


def read_recorded(stack: Stack) -> Recorded:
    if stack.backend.folder and not stack.backend.folder.is_dir():
        return Recorded()
    deployment = stack.deployment() or {}
    if not (resources := deployment.get("resources")):
        return Recorded()
    standing = standing_of(parse_state({"deployment": deployment}), [])
    return Recorded(resources, standing, [record.name for record in runs_on(stack)])


def compare(backend: Backend, recorded: Recorded, after: Program | None) -> PulumiPlan:
    """Returns Pulumi's plan for taking the real state to `after`.

    Raises GpufleetError if credentials or a plugin are missing.
    """
    existing = recorded.resources
    if after is None:
        return PulumiPlan("live", changes_in(deletion_of(existing)), existing=existing)
    types = {resource["type"].partition(":")[0] for resource in existing}
    clouds = {p.cloud for p in (recorded.standing.placement, after.placement) if p}
    clouds.update(p.name for p in providers() if p.sdk and p.name in types)
    for cloud in clouds:
        if not adapter_for(cloud).has_credentials():
            raise GpufleetError(f"there are no {cloud} credentials")
    steps = after.preview_live(backend, needs_no_plugin=not any(provider_of(c).sdk for c in clouds))
    drift = drift_in(existing, steps)
    return PulumiPlan("live", changes_in(steps), declared_in(steps), drift, existing=existing)
