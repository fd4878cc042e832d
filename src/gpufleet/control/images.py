"""Lets a run's nodes pull its image from their own cloud's registry."""

from gpufleet.agent.job.repositories import repository_of
from gpufleet.clouds import adapter_with, provider_of
from gpufleet.clouds.base import HasRegistry
from gpufleet.spec.inventory import Inventory
from gpufleet.spec.job import Job


def allow_pull(job: Job, fleet: Inventory) -> bool:
    """Tells whether the nodes' role was granted anything. A job with its own login needs none."""
    repository = job.image and repository_of(job.image, provider_of(fleet.cloud).metadata_service)
    if not (repository and fleet.identity) or "IMAGE_REGISTRY_PASSWORD" in job.secrets:
        return False
    return adapter_with(HasRegistry, fleet.cloud, fleet.project).grant_pull(
        fleet.identity, repository
    )
