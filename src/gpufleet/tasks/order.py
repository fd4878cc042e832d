"""Describes the fleet that a script asks for."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from gpufleet.clouds import provider_of
from gpufleet.errors import BadInput, did_you_mean
from gpufleet.market.appraisal import Survey
from gpufleet.market.sources import load_catalog
from gpufleet.spec.fleet import Fleet
from gpufleet.spec.validation import describe


@dataclass(frozen=True)
class Order:
    fleet: Fleet
    catalog: Path | None = None
    machine: str | None = None
    """Exactly this type, and not the cheapest that fits."""
    zone: str | None = None

    def completed(self) -> "Order":
        """Returns the order with its machine's GPUs and size, where the fleet names none."""
        if self.machine is None:
            return self
        every = load_catalog(self.fleet.clouds, self.catalog).offers()
        if not (offers := [offer for offer in every if offer.machine == self.machine]):
            hint = did_you_mean(self.machine, {offer.machine for offer in every})
            clouds = " or ".join(self.fleet.clouds)
            raise BadInput(f'the catalog has no machine "{self.machine}" on {clouds}{hint}')
        offer = min(offers, key=lambda offer: offer.gpu is not None)
        implied = {
            "gpu": self.fleet.gpu or ((offer.gpu,) if offer.gpu else ()),
            "cpus": self.fleet.cpus or offer.cpus,
            "memory_gib": self.fleet.memory_gib or offer.memory_gib,
        }
        return replace(self, fleet=self.fleet.model_copy(update=implied))

    def narrowed(self, survey: Survey) -> Survey:
        """Returns the survey with only this machine's rows, and those that name no machine.

        GCP lists GPUs in such rows.
        """
        clouds = {
            cloud: replace(prices, rows=[r for r in prices.rows if r.machine in (self.machine, "")])
            for cloud, prices in survey.catalog.clouds.items()
        }
        return replace(survey, catalog=replace(survey.catalog, clouds=clouds))


def fleet_from(given: Fleet | Mapping[str, Any] | None) -> Fleet:
    """Returns the fleet that a script gives, with the defaults for tasks.

    It is on demand unless it says otherwise, since nothing recovers a task that is preempted.
    """
    try:
        fleet = given if isinstance(given, Fleet) else Fleet.model_validate(dict(given or {}))
    except ValidationError as error:
        problems = (describe(detail, Fleet, ("fleet",)) for detail in error.errors())
        raise BadInput("\n".join(problems)) from None
    defaults = {"market": "on-demand"}
    if all(provider_of(cloud).simulated for cloud in fleet.clouds):
        defaults["shared_storage"] = "scratch"
    unset = {key: value for key, value in defaults.items() if key not in fleet.model_fields_set}
    return fleet.model_copy(update=unset)
