"""Reads a failed launch. The provider prints an operation's message and drops its code."""

import re

from gpufleet.clouds import provider_of
from gpufleet.clouds.base import LaunchError, StopLaunch, TryAgain, TryElsewhere
from gpufleet.clouds.gcp.credentials import LOGIN_REMEDY
from gpufleet.market.offer import Offer
from gpufleet.market.signals import Scope

_QUOTA = re.compile(r"Quota (?:limit )?'(\w+)' (?:has been )?exceeded\.?([^\n]*)")
_NO_CAPACITY = (
    r"does not have enough resources available|is currently unavailable in the"
    r"|ZONE_RESOURCE_POOL_EXHAUSTED|[Rr]eservation.* does not have available resources"
    r"|failed to start due to preemption"
)
_NOT_SOLD = (
    r"Machine type with name \S+ does not exist in zone"
    r"|/(machineTypes|acceleratorTypes)/[\w-]+' was not found"
)
_REGION_FORBIDDEN = r"violates constraint constraints/gcp\.resourceLocations"
_THROTTLED = r"[rR]ateLimitExceeded|RATE_LIMIT_EXCEEDED|Rate Limit Exceeded|Error 429"
_PASSING = (
    r"Error 50[0234]|Internal error\. Please try again|resourceNotReady"
    r"|connection reset by peer|TLS handshake timeout|i/o timeout"
    # Other services learn of a new service account a little late.
    r"|Service account \S+ does not exist|of type 'serviceAccount' was not found"
)
_DOCTOR = "see what is missing with: gpufleet doctor"
_REMEDIES = {
    r"could not find default credentials|invalid_grant|invalid_rapt|Error 401": LOGIN_REMEDY,
    r"failed to load application credentials": LOGIN_REMEDY,  # Pulumi's words for any bad login
    r"BILLING_DISABLED|[Bb]illing (must|to) be enabled": (
        "link a billing account with: gcloud billing projects link"
    ),
    r"has not been used in project|SERVICE_DISABLED|accessNotConfigured": (
        "run: gcloud services enable compute.googleapis.com iam.googleapis.com file.googleapis.com"
    ),
    r"Error 409.*already exists": (
        "this stack is up under another state backend, or an interrupted launch left this behind;"
        " use that backend, or run: gpufleet gc"
    ),
    r"Error deleting instance.*Error 404": "GCP has deleted it already; run: pulumi refresh",
    r"constraints/compute\.vmExternalIpAccess": (
        'your organization forbids public addresses; set "private: true" and'
        ' "gcp: {jump_host: false}"'
    ),
    r"[Cc]onstraint constraints/": "ask whoever sets your organization's policies",
    r"The resource 'projects/[^/']+' was not found": 'correct "gcp.project" in the fleet',
    r"Error 403|does not have access to service account": _DOCTOR,
}


def translate(diagnostics: str, offer: Offer) -> LaunchError | None:
    """Returns what a failed launch's errors mean, or None if they are not recognised.

    Quota and throttling come before permissions, because all three can be an HTTP 403.
    """
    if quota := _QUOTA.search(diagnostics):
        scope = _quota_scope(quota[1], "globally" in quota[2], offer)
        where = f"in {scope.region}" if scope.region else "across the project"
        return TryElsewhere(f"the quota {quota[1]} is used up {where}", scope, "quota")
    if re.search(_NO_CAPACITY, diagnostics):
        # One N1 type takes several GPU models, and each runs out by itself.
        scope = Scope("gcp", offer.region, offer.zone, offer.machine, offer.market, _family(offer))
        reason = f"no {offer.market} capacity for {offer.machine} in {offer.zone}"
        return TryElsewhere(reason, scope, "capacity")
    if re.search(_NOT_SOLD, diagnostics):
        scope = Scope("gcp", offer.region, offer.zone, offer.machine, family=_family(offer))
        return TryElsewhere(f"{offer.machine} is not sold in {offer.zone}", scope, "not-sold")
    if re.search(_REGION_FORBIDDEN, diagnostics):
        reason = f"your organization forbids {offer.region}"
        return TryElsewhere(reason, Scope("gcp", offer.region), "not-sold")
    if line := _line_with(_THROTTLED, diagnostics):
        return TryAgain(line)
    for pattern, remedy in _REMEDIES.items():
        if line := _line_with(pattern, diagnostics):
            return StopLaunch(f"GCP refused the launch: {line}\n{remedy}")
    return TryAgain(line) if (line := _line_with(_PASSING, diagnostics)) else None


def _quota_scope(metric: str, globally: bool, offer: Offer) -> Scope:
    region = None if globally or metric.endswith("_ALL_REGIONS") else offer.region
    if "LOCAL_SSD" in metric:  # only some machines come with any
        return Scope("gcp", region, machine=offer.machine)
    if not re.search("[CG]PUS", metric):  # disks, addresses, networks: any machine needs them
        return Scope("gcp", region)
    # A spot node that ran into the standard quota speaks for on-demand nodes too.
    one_market = region and (offer.market == "on-demand" or metric.startswith("PREEMPTIBLE_"))
    return Scope("gcp", region, market=offer.market if one_market else None, family=_family(offer))


def _family(offer: Offer) -> str:
    return provider_of(offer.cloud).quota_family(offer.machine, offer.gpu)


def _line_with(pattern: str, text: str) -> str | None:
    return next((line.strip() for line in text.splitlines() if re.search(pattern, line)), None)
