"""Says which of a project's limits an offer draws on."""

import math
from collections.abc import Iterator, Mapping, Sequence

from gpufleet.clouds.base import CloudError
from gpufleet.clouds.gcp.api import Api, Json, last_part, reading
from gpufleet.clouds.gcp.hardware import built_in_gpu
from gpufleet.clouds.gcp.machines import series
from gpufleet.market.offer import Offer
from gpufleet.market.signals import Quota

Limits = Mapping[str, Sequence[float]]
"""Limit and usage, by metric. A metric that is absent is unknown."""

_ON_PLAIN_CPUS = ("e2", "f1", "g1", "n1")


def fetch_regions(api: Api, project: str) -> dict[str, Json]:
    """Returns each region's `zones` and `limits`."""
    with reading("compute"):
        regions = {
            region["name"]: {
                "zones": [last_part(zone) for zone in region.get("zones", [])],
                "limits": limits_in(region),
            }
            for region in api.compute_list(f"projects/{project}/regions")
        }
    if not regions:
        raise CloudError("GCP compute: it lists no region")
    return regions


def fetch_global(api: Api, project: str) -> Limits:
    with reading("compute"):
        limits = limits_in(api.get("compute", f"projects/{project}", fields="quotas"))
    if not limits:
        raise CloudError("GCP compute: it lists no quota")
    return limits


def limits_in(holder: Json) -> Limits:
    """Returns the quotas by metric.

    It leaves out a metric that has no limit, which GCP writes as -1, or no readable one.
    """
    return {
        quota["metric"]: amounts
        for quota in holder.get("quotas", [])
        for amounts in [(quota.get("limit"), quota.get("usage", 0))]
        if all(isinstance(n, int | float) and 0 <= n < math.inf for n in amounts)
    }


def quotas_for(
    offer: Offer, project: str, regional: Limits, everywhere: Limits
) -> tuple[Quota, ...]:
    found = []
    for unit, per_node, standard, spot, worldwide in _draws(offer):
        # Spot nodes draw on the standard quota until the region grants them one of their own.
        granted = offer.market == "spot" and spot in regional and regional[spot][0] > 0
        for metric, limits, region in [
            (spot if granted else standard, regional, offer.region),
            (worldwide, everywhere, None),
        ]:
            if metric in limits:
                limit, used = limits[metric]
                command = request_command(project, metric, region)
                found.append(Quota(metric, unit, per_node, limit, used, command))
    return tuple(found)


def request_command(project: str, metric: str, region: str | None) -> str:
    """Returns the command that asks for more quota, with `{amount}` where the new limit goes."""
    quota_id = f"{metric.replace('_', '-')}-per-project"
    which = f"{quota_id}-region --dimensions=region={region}" if region else quota_id
    return (
        f"gcloud beta quotas preferences create --project={project}"
        f" --service=compute.googleapis.com --quota-id={which}"
        ' --preferred-value={amount} --email="$(gcloud config get account)"'
    )


def _draws(offer: Offer) -> Iterator[tuple[str, float, str, str, str]]:
    """Yields each draw on quota: unit, amount, and the standard, spot and project-wide metrics."""
    if offer.gpu:
        metric = f"NVIDIA_{offer.gpu.name.upper().replace('-', '_')}_GPUS"
        yield "GPUs", offer.gpu.number, metric, f"PREEMPTIBLE_{metric}", "GPUS_ALL_REGIONS"
    if offer.cpus and not built_in_gpu(offer.machine):  # those need only GPU quota
        name = series(offer.machine)
        metric = "CPUS" if name in _ON_PLAIN_CPUS else f"{name.upper()}_CPUS"
        yield "vCPUs", offer.cpus, metric, "PREEMPTIBLE_CPUS", "CPUS_ALL_REGIONS"
