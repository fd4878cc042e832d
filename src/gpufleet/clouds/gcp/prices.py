"""Prices a machine from the Billing Catalog, which sells cores, memory, GPUs and SSDs apart."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress

from gpufleet.clouds.base import CloudError
from gpufleet.clouds.gcp import machines
from gpufleet.clouds.gcp.api import Api, Json, reading
from gpufleet.clouds.gcp.hardware import PRICED_BY_GPU
from gpufleet.market.offer import Offer
from gpufleet.market.rates import HOURS_PER_MONTH

PartPrices = dict[str, float]
"""Dollars an hour for one of a part, by "region market part"."""

_SKUS = "services/6F81-5844-456A/skus"  # Compute Engine's
_FIELDS = "nextPageToken,skus(description,category,serviceRegions,pricingInfo/pricingExpression)"
_MARKETS = {"OnDemand": "on-demand", "Preemptible": "spot"}
_HOURS_PER_UNIT = {"h": 1, "GiBy.h": 1, "GBy.h": 1, "GiBy.mo": HOURS_PER_MONTH}
_SPOT_WORDS = re.compile(r"^(Spot )?Preemptible | attached to (Spot )?Preemptible VMs")
# Whole descriptions, so that custom, sole-tenant, reserved and premium SKUs do not match.
_HOST = re.compile(
    r"(?P<series>[A-Z]\d[A-Z]?|A3Plus|A3Ultra|Compute optimized)"
    r"(?: Predefined| AMD)?(?: Instance)? (?P<part>Core|Ram) running in .+"
)
_GPU = re.compile(
    r"(?:A4 )?(?:Nvidia )?(?:Tesla )?(?P<model>.+)(?: GPU| \(1 gpu slice\)| 96GB) running in .+"
)
_LOCAL_SSD = re.compile(r"SSD backed Local Storage(?: (?:running )?in .+)?")
_SERIES = {"compute optimized": "c2", "a3plus": "a3-megagpu", "a3ultra": "a3-ultragpu"}
_GPU_MODELS = {
    "a100 80gb": "a100-80gb",
    "h100 80gb": "h100",
    "h100 80gb mega": "h100-mega",
    "h100 80gb plus": "h100-mega",
    "h100 mega 80gb": "h100-mega",
    "h200 141gb": "h200",
    "rtx 6000": "rtxpro6000",
}
# Shared cores are billed in fractions, and the large N1 hosts as another series.
_PRICED_APART = re.compile(r"e2-(micro|small|medium)|n1-(ultra|mega)mem-.*")


def fetch(api: Api) -> PartPrices:
    with reading("cloudbilling"):
        pages = api.pages("cloudbilling", _SKUS, pageSize=5000, fields=_FIELDS)
        prices = part_prices(sku for page in pages for sku in page["skus"])
    if not prices:
        raise CloudError("GCP cloudbilling: the catalog prices no machine")
    return prices


def part_prices(skus: Iterable[Json]) -> PartPrices:
    """Returns each part's price.

    Where two SKUs claim one part the dearer counts, so that no price is understated.
    """
    prices: PartPrices = defaultdict(float)
    for sku in skus:
        with suppress(AttributeError, LookupError, TypeError, ValueError):
            for key, usd in _priced(sku):
                prices[key] = max(prices[key], usd)
    return dict(prices)


def usd_per_hour(offer: Offer, prices: PartPrices) -> float | None:
    """Returns an offer's hourly price as the sum of its parts, or None unless each has a price."""
    ssds = machines.local_ssds(offer.machine)
    if not offer.cpus or not offer.memory_gib or ssds is None:
        return None
    if _PRICED_APART.fullmatch(offer.machine):
        return None
    line = offer.machine.rpartition("-")[0]
    host = line if line in _SERIES.values() else machines.series(offer.machine)
    amounts = {f"{offer.gpu.name.lower()}-gpu": offer.gpu.number} if offer.gpu else {}
    if offer.machine not in PRICED_BY_GPU:
        amounts |= {f"{host}-core": offer.cpus, f"{host}-ram": offer.memory_gib}
        if ssds:
            amounts["local-ssd"] = ssds * machines.LOCAL_SSD_GIB
    try:
        costs = [prices[f"{offer.region} {offer.market} {part}"] * n for part, n in amounts.items()]
    except KeyError:
        return None
    return round(sum(costs), 6)


def _priced(sku: Json) -> Iterator[tuple[str, float]]:
    market, part = _MARKETS.get(sku["category"]["usageType"]), _part(sku["description"])
    if not market or not part:
        return
    if _SPOT_WORDS.search(sku["description"]):  # the B200's spot SKU is filed under OnDemand
        market = "spot"
    expression = sku["pricingInfo"][-1]["pricingExpression"]
    price = expression["tieredRates"][-1]["unitPrice"]  # an earlier tier may be a free allowance
    usd = int(price.get("units", 0)) + price.get("nanos", 0) / 1e9
    if 0 < usd < math.inf and price.get("currencyCode", "USD") == "USD":
        for region in sku["serviceRegions"]:
            yield f"{region} {market} {part}", usd / _HOURS_PER_UNIT[expression["usageUnit"]]


def _part(description: str) -> str | None:
    plain = _SPOT_WORDS.sub("", description)
    if host := _HOST.fullmatch(plain):
        series = host["series"].lower()
        return f"{_SERIES.get(series, series)}-{host['part'].lower()}"
    if gpu := _GPU.fullmatch(plain):
        model = gpu["model"].lower()
        return f"{_GPU_MODELS.get(model, model)}-gpu"
    return "local-ssd" if _LOCAL_SSD.fullmatch(plain) else None
