"""Fetches the live sources. Each returns JSON for the cache, or raises CloudError; none guesses."""

import json
import math
import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from datetime import UTC, datetime
from http.client import HTTPException
from typing import Any

from gpufleet.clouds.aws import instances, quota_codes
from gpufleet.clouds.aws.api import FILTER_VALUES, Api, ApiError, filters
from gpufleet.clouds.base import CloudError
from gpufleet.clouds.feeds import TIMEOUT_SECONDS
from gpufleet.https import open_url

SPOT_ADVISOR = "https://spot-bid-advisor.s3.amazonaws.com/spot-advisor-data.json"
MIN_MACHINES_TO_SCORE = 3  # EC2 scores any smaller choice low, whatever the capacity

_MAX_ADVISOR_MIB = 32
_MAX_SCORED_REGIONS = 10
# The middle of each of the advisor's bands: under 5%, 5-10, 10-15, 15-20, and over 20.
_INTERRUPTIONS_BY_BAND = {0: 0.025, 1: 0.075, 2: 0.125, 3: 0.175, 4: 0.25}
# Sold nearly everywhere, so a list that lacks even these is broken rather than bad news.
_COMMON_MACHINES = ("t3.micro", "m5.large", "m6i.large")


def offerings(region: str, machines: Sequence[str]) -> dict[str, list[str]]:
    """Returns the zone ids that sell each machine."""
    ec2, wanted = Api("ec2", region), sorted({*machines, *_COMMON_MACHINES})
    narrowed = {"Filters": filters({"instance-type": wanted})}
    zones = defaultdict(list)
    with ec2.reading():
        for row in ec2.rows(
            "describe_instance_type_offerings",
            "InstanceTypeOfferings",
            LocationType="availability-zone-id",
            **(narrowed if len(wanted) <= FILTER_VALUES else {}),
        ):
            zones[row["InstanceType"]].append(row["Location"])
    if not zones:
        raise CloudError("the reply lists no machine")
    return zones


def spot_prices(region: str, machines: Sequence[str]) -> dict[str, dict[str, float]]:
    """Returns the current spot prices, by machine and zone id."""
    ec2 = Api("ec2", region)
    prices: dict[str, dict[str, float]] = defaultdict(dict)
    with ec2.reading():
        rows = ec2.rows(
            "describe_spot_price_history",
            "SpotPriceHistory",
            StartTime=datetime.now(UTC),  # the history includes the last change before its start
            ProductDescriptions=["Linux/UNIX"],
            **({"InstanceTypes": list(machines)} if len(machines) <= FILTER_VALUES else {}),
        )
        for row in sorted(rows, key=lambda row: row["Timestamp"]):
            if usd := _price(row.get("SpotPrice", "")):
                prices[row["InstanceType"]][row["AvailabilityZoneId"]] = usd
    if not prices:
        raise CloudError("the reply has no price")
    return prices


def _price(text: str) -> float | None:
    try:
        return usd if 0 < (usd := float(text)) < math.inf else None
    except ValueError:
        return None


def placement_scores(regions: Sequence[str], machines: Sequence[str], nodes: int) -> dict[str, int]:
    """Returns spot placement scores from 1 to 10 by zone id, for the ten best zones only."""
    ec2 = Api("ec2")
    with ec2.reading():
        rows = ec2.rows(
            "get_spot_placement_scores",
            "SpotPlacementScores",
            InstanceTypes=list(machines),
            TargetCapacity=nodes,
            SingleAvailabilityZone=True,
            **({"RegionNames": list(regions)} if len(regions) <= _MAX_SCORED_REGIONS else {}),
        )
        return {row["AvailabilityZoneId"]: row["Score"] for row in rows if 1 <= row["Score"] <= 10}


def quota_limit(region: str, code: str) -> tuple[str, float]:
    """Returns the code under which the region keeps this quota, and its value."""
    quotas = Api("service-quotas", region)
    try:
        reply = quotas.call("get_service_quota", ServiceCode="ec2", QuotaCode=code)
    except ApiError as error:
        if (code, error.code) == (quota_codes.P5_SPOT, "NoSuchResourceException"):
            return quota_limit(region, quota_codes.P_SPOT)
        raise
    with quotas.reading():
        limit = float(reply["Quota"]["Value"])
        if "ErrorReason" in reply["Quota"] or not 0 <= limit < math.inf:
            raise ValueError("the quota has no value")
    return code, limit


def vcpus_in_use(region: str) -> dict[str, int]:
    """Returns the vCPUs that anyone in the account is using, by quota code."""
    used: Counter[str] = Counter()
    with Api("ec2", region).reading():
        for row in instances.matching(region, {"instance-state-name": ["pending", "running"]}):
            code = quota_codes.vcpu_quota(row["InstanceType"], instances.market_of(row))
            if code and row.get("InstanceLifecycle") != "capacity-block":  # has its own quota
                used[code] += row["CpuOptions"]["CoreCount"] * row["CpuOptions"]["ThreadsPerCore"]
    return dict(used)


def advisor_url() -> str:
    return os.environ.get("GPUFLEET_SPOT_ADVISOR_URL") or SPOT_ADVISOR


def interruptions(url: str) -> dict[str, dict[str, float]]:
    """Returns the share of spot machines taken back in a month, by region and machine."""
    try:
        with open_url(url, TIMEOUT_SECONDS) as reply:
            return interruptions_in(json.loads(reply.read(_MAX_ADVISOR_MIB << 20)))
    except (OSError, HTTPException, ValueError) as error:
        raise CloudError(f"{url}: {error}") from error


def interruptions_in(advice: Any) -> dict[str, dict[str, float]]:
    try:
        rates = {
            region: {
                machine: _INTERRUPTIONS_BY_BAND[entry["r"]]
                for machine, entry in systems.get("Linux", {}).items()
                if entry.get("r") in _INTERRUPTIONS_BY_BAND
            }
            for region, systems in advice["spot_advisor"].items()
        }
    except (KeyError, TypeError, AttributeError) as error:
        raise CloudError("the feed has a shape that this release does not know") from error
    if not any(rates.values()):
        raise CloudError("the feed has no interruption rate")
    return rates
