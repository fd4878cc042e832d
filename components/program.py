"""Defines the Pulumi program, which is a pure function of the stack's configuration."""

from pathlib import Path
from pkgutil import resolve_name
from typing import TypeVar

import pulumi
from pydantic import BaseModel, ValidationError

from gpufleet.clouds import provider_of
from gpufleet.clouds.base import FAILOVER_HINT
from gpufleet.clouds.sdks import require_sdks
from gpufleet.components.base import FleetComponent
from gpufleet.errors import BadInput, GpufleetError
from gpufleet.gc_tuning import collect_rarely
from gpufleet.market.need import Need
from gpufleet.spec.fleet import Fleet
from gpufleet.spec.placement import Placement
from gpufleet.spec.stack_file import read_stack_file
from gpufleet.spec.validation import describe

_Model = TypeVar("_Model", bound=BaseModel)


def main() -> None:
    collect_rarely()
    try:
        component = fleet_from_config()
    except GpufleetError as error:
        raise pulumi.RunError(str(error)) from None
    pulumi.export("inventory", component.inventory)
    # Said beforehand, because Pulumi ends a program without a word when a resource fails.
    if not provider_of(component.placement.cloud).simulated and not pulumi.runtime.is_dry_run():
        pulumi.log.info(f"{FAILOVER_HINT}: gpufleet up --stack {pulumi.get_stack()}")


def fleet_from_config() -> FleetComponent:
    """Declares the fleet that `gpufleet:fleet` and `gpufleet:placement` describe."""
    stack = pulumi.get_stack()
    # Pulumi hands over values without their lines. The file itself gives better errors.
    if (file := Path(f"Pulumi.{stack}.yaml").absolute()).exists():
        read_stack_file(file)
    fleet, placement = _configured("fleet", Fleet), _configured("placement", Placement)
    if fleet is None:
        raise BadInput(f'the stack file of {stack} needs "gpufleet:fleet" under "config"')
    remedy = f"run: gpufleet select --stack {stack}"
    if placement is None:
        raise BadInput(f"this stack has no placement yet; {remedy}")
    if unmet := Need.of(fleet).unmet_by(placement):
        raise BadInput(f"the placement no longer fits ({'; '.join(unmet)}); {remedy}")
    return build(fleet, placement)


def build(fleet: Fleet, placement: Placement) -> FleetComponent:
    """Declares a fleet.

    It is named by region, so that a move between regions is a clean create and delete.
    """
    require_sdks([placement.cloud])
    component: type[FleetComponent] = resolve_name(provider_of(placement.cloud).component)
    return component(placement.region, fleet, placement, None)


def _configured(key: str, model: type[_Model]) -> _Model | None:
    value = pulumi.Config("gpufleet").get_object(key)
    try:
        return None if value is None else model.model_validate(value)
    except ValidationError as error:
        problems = (describe(detail, model, (f"gpufleet:{key}",)) for detail in error.errors())
        raise BadInput("\n".join(problems)) from error
