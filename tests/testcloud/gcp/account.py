"""The project's standing: quotas, prices and which APIs are on."""

import re
from collections import Counter

from tests.testcloud.gcp.faults import quota_exceeded
from tests.testcloud.gcp.project import Launch
from tests.testcloud.gcp.protocol import ZONES, page

_GPU_METRICS = [f"NVIDIA_{model}_GPUS" for model in ("T4", "L4", "V100", "A100", "A100_80GB")]
# As in a project that was granted GPUs, but no quota of its own for spot machines.
_REGIONAL = {
    **dict.fromkeys(["CPUS", "N2_CPUS", "C2_CPUS"], 2000),
    **dict.fromkeys(_GPU_METRICS, 64),
    **{f"PREEMPTIBLE_{metric}": 0 for metric in ["CPUS", *_GPU_METRICS]},
    "A2_CPUS": 0,  # listed, but no launch draws on it
}
_GLOBAL = {"GPUS_ALL_REGIONS": 256, "CPUS_ALL_REGIONS": 8000}

# Each part's name in the catalog, its unit, and its on-demand and spot price.
PARTS = {
    "n1-core": ("N1 Predefined Instance Core", "h", 0.031611, 0.0115),
    "n1-ram": ("N1 Predefined Instance Ram", "GiBy.h", 0.004237, 0.0016),
    "n2-core": ("N2 Instance Core", "h", 0.031611, 0.0145),
    "n2-ram": ("N2 Instance Ram", "GiBy.h", 0.004237, 0.002),
    "g2-core": ("G2 Instance Core", "h", 0.025, 0.01),
    "g2-ram": ("G2 Instance Ram", "GiBy.h", 0.0029, 0.00125),
    "a2-core": ("A2 Instance Core", "h", 0.031611, 0.0155),
    "a2-ram": ("A2 Instance Ram", "GiBy.h", 0.004237, 0.0021),
    "T4": ("Nvidia Tesla T4 GPU", "h", 0.35, 0.12),
    "L4": ("Nvidia L4 GPU", "h", 0.56, 0.22),
    "A100": ("Nvidia Tesla A100 GPU", "h", 2.933908, 1.375),
}


class Account:
    def __init__(self, project, access):
        self._project, self._access = project, access
        self.reset()

    def reset(self):
        self._limits, self._prices, self.disabled_apis = {}, {}, set()
        self._access.reset()

    def set_quota(self, region, metric, value):
        self._limits[region, metric] = value

    def set_price(self, region, market, part, usd):
        self._prices[region, market, PARTS[part][0]] = usd

    def disable_api(self, name):
        self.disabled_apis.add(name)

    def quotas(self, region):
        """A region's, or the whole project's for None."""
        used = self._usage(region)
        return [
            {"metric": metric, "limit": float(limit), "usage": float(used[metric])}
            for metric, limit in self._limits_in(region).items()
        ]

    def check_quota(self, launch):
        for region in (None, launch.region):
            limits, used = self._limits_in(region), self._usage(region)
            for metric, amount in self.draws(launch, region).items():
                if metric in limits and used[metric] + amount > limits[metric]:
                    raise quota_exceeded(metric, limits[metric], region)

    def draws(self, launch, region):
        """What an instance takes of a region's quotas, or the project's. GPUs come first."""
        draws = {}
        if launch.accelerator:
            model = re.sub(r"nvidia-(tesla-)?", "", launch.accelerator).replace("-", "_").upper()
            draws[f"NVIDIA_{model}_GPUS"] = launch.gpus
        if not launch.accelerator or launch.series == "n1":
            size = launch.machine.split("-")[-1]
            metric = "CPUS" if launch.series in ("e2", "n1") else f"{launch.series.upper()}_CPUS"
            draws[metric] = int(size) if size.isdigit() else 1
        if region is None:
            return {f"{metric[-4:]}_ALL_REGIONS": amount for metric, amount in draws.items()}
        return {self._for_market(metric, launch): amount for metric, amount in draws.items()}

    def _for_market(self, metric, launch):
        spot = "PREEMPTIBLE_CPUS" if metric.endswith("CPUS") else f"PREEMPTIBLE_{metric}"
        granted = launch.market == "spot" and self._limits_in(launch.region).get(spot)
        return spot if granted else metric

    def _limits_in(self, region):
        limits = dict(_REGIONAL if region else _GLOBAL)
        for place in (None, region):
            for (where, metric), value in self._limits.items():
                if where == place and (metric in _GLOBAL) == (region is None):
                    limits[metric] = value
        return limits

    def _usage(self, region):
        used = Counter()
        instances = self._project.instances().values()
        for launch in (Launch.of(each) for each in instances if each["status"] != "TERMINATED"):
            if region in (None, launch.region):
                used.update(self.draws(launch, region))
        return used

    def cloudbilling_services_skus_list(self, request):
        skus = [
            _sku(name, unit, region, market, price)
            for name, unit, *usual in PARTS.values()
            for region in ZONES
            for market, usd in zip(("on-demand", "spot"), usual, strict=True)
            if (price := self._prices.get((region, market, name), usd)) is not None
        ]
        return page(request, "skus", skus, size=50)

    def serviceusage_services_get(self, request):
        api = request.path.rpartition("/")[2].partition(".")[0]
        return {"state": "DISABLED" if api in self.disabled_apis else "ENABLED"}


def _sku(name, unit, region, market, usd):
    if market == "spot":
        is_gpu = name.endswith("GPU")
        name = f"{name} attached to Spot Preemptible VMs" if is_gpu else f"Spot Preemptible {name}"
    price = {"currencyCode": "USD", "units": str(int(usd)), "nanos": round(usd % 1 * 1e9)}
    return {
        "description": f"{name} running in {region}",
        "category": {"usageType": "Preemptible" if market == "spot" else "OnDemand"},
        "serviceRegions": [region],
        "pricingInfo": [
            {"pricingExpression": {"usageUnit": unit, "tieredRates": [{"unitPrice": price}]}}
        ],
    }
