"""Fetches live prices and quota for GCP's offers."""

from collections.abc import Sequence

from gpufleet.clouds.feeds import TIMEOUT_SECONDS, Feed, gather
from gpufleet.clouds.gcp import prices, quotas
from gpufleet.clouds.gcp.api import Api, endpoint
from gpufleet.clouds.gcp.credentials import PROJECT_REMEDY
from gpufleet.market.offer import Offer
from gpufleet.market.signals import Signal, Signals

_PRICES, _REGIONAL, _GLOBAL = "GCP prices", "GCP regional quota", "GCP project-wide quota"
_HOUR = 3600
# The catalog is tens of thousands of SKUs, in pages that cannot be fetched side by side.
_CATALOG_TIMEOUT_SECONDS = 60


def observe(api: Api, project: str | None, offers: Sequence[Offer], with_prices: bool) -> Signals:
    feeds = []
    if with_prices:
        source = endpoint("cloudbilling")
        feeds.append(Feed(_PRICES, "", source, lambda: prices.fetch(api), 6 * _HOUR, 72 * _HOUR))
    if project:  # never cached: usage changes with every launch
        feeds.append(Feed(_REGIONAL, "", project, lambda: quotas.fetch_regions(api, project)))
        feeds.append(Feed(_GLOBAL, "", project, lambda: quotas.fetch_global(api, project)))
    answers = gather(feeds, _CATALOG_TIMEOUT_SECONDS if with_prices else TIMEOUT_SECONDS)
    parts, regions, everywhere = (
        answers.values.get((source, ""), {}) for source in (_PRICES, _REGIONAL, _GLOBAL)
    )

    def signal(offer: Offer) -> Signal:
        region = regions.get(offer.region, {})
        closed = region.get("zones") and offer.zone not in region["zones"]
        return Signal(
            usd_per_hour=prices.usd_per_hour(offer, parts),
            unavailable=f"{offer.zone} is not open to the project {project}" if closed else None,
            quotas=quotas.quotas_for(offer, project or "", region.get("limits", {}), everywhere),
        )

    notes = list(answers.notes)
    if not project:
        notes.append(f"GCP quota: missing (no project; {PROJECT_REMEDY})")
    unlisted = {offer.region for offer in offers if not regions.get(offer.region, {}).get("limits")}
    if regions and unlisted:
        notes.append(f"{_REGIONAL} for {', '.join(sorted(unlisted))}: missing (none is listed)")
    return Signals({offer.place: signal(offer) for offer in offers}, tuple(notes))
