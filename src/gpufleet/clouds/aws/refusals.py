"""Reads the errors of a failed `pulumi up`, and says what the caller should do next."""

import re
from collections.abc import Callable, Set

from gpufleet.clouds.aws import quota_codes
from gpufleet.clouds.aws.hardware import quota_family
from gpufleet.clouds.base import LaunchError, StopLaunch, TryAgain, TryElsewhere
from gpufleet.market.offer import Offer
from gpufleet.market.signals import Scope

CREATE_SPOT_ROLE = "aws iam create-service-linked-role --aws-service-name spot.amazonaws.com"
SIGN_IN = "sign in with `aws login`, `aws sso login` or `aws configure`, and check AWS_PROFILE"
_GRANT = (
    "run `gpufleet doctor` to see what is missing; docs/reference/aws-permissions.md has the policy"
)

# A code ends at a colon or a bracket. That keeps out prose, such as "Unsupported argument".
_CODE = re.compile(r"(?<![\w.])(?:Server\.|Client\.)?([A-Z][\w.]*)(?=[:)]|$)", re.MULTILINE)
_NO_CREDENTIALS = re.compile(
    r"no valid credential sources|failed to refresh cached (?:credentials|SSO)"
    r"|configured AWS credentials have expired|AWS login session for .* has expired"
    r"|credential_process configured for .* failed|AWS profile .* was not found",
    re.I,
)
_INVALID_CREDENTIALS = "Invalid credentials configured"  # Pulumi's words for InvalidClientTokenId
# Lines with the code of a trouble of the whole account, which are about one region only.
_UNVERIFIED_REGION = re.compile(r"PendingVerification.*in this region.*")
_FORBIDDEN_REGION = re.compile(r"^(?!.*perform: iam:).*service control policy.*", re.MULTILINE)
_NOT_FREE = "not eligible for Free Tier"
_FREE_TIER = ("t3.micro", "t3.small", "t4g.micro", "t4g.small", "c7i-flex.large", "m7i-flex.large")
_BROKEN_CONNECTION = re.compile(
    r"request send failed|failed to get rate limit token|TLS handshake timeout"
)

_ACCOUNT_TROUBLES = {
    "AuthFailure.ServiceLinkedRoleCreationNotPermitted": (
        "this account lacks the role that spot machines need, and you may not create it; "
        f"have an administrator run: {CREATE_SPOT_ROLE}"
    ),
    "Blocked": "AWS has blocked this account; open a case with AWS Support",
    "PendingVerification": (
        "AWS is still verifying this account; wait for its email, or ask AWS Support"
    ),
    "RequestExpired": f"the credentials have expired, or this machine's clock is wrong; {SIGN_IN}",
    "SignatureDoesNotMatch": f"the secret key, or this machine's clock, is wrong; {SIGN_IN}",
    **dict.fromkeys(
        ["ExpiredToken", "ExpiredTokenException"], f"the AWS credentials have expired; {SIGN_IN}"
    ),
    **dict.fromkeys(
        ["UnauthorizedOperation", "AccessDenied", "AccessDeniedException"],
        f"these AWS credentials lack a permission; {_GRANT}",
    ),
}
# A region that is not enabled does not know the account, and answers as if the key were bad.
_UNKNOWN_CALLER = {
    "OptInRequired": (
        "this account has not finished signing up for EC2, or not subscribed to the image; "
        "do that in the AWS console"
    ),
    **dict.fromkeys(
        ["AuthFailure", "InvalidClientTokenId", "UnrecognizedClientException"],
        f"AWS does not accept these credentials; {SIGN_IN}",
    ),
}
_REGIONAL_LIMITS = {
    "VpcLimitExceeded": ("VPCs", quota_codes.VPCS),
    "InternetGatewayLimitExceeded": ("internet gateways", quota_codes.VPCS),
    "AddressLimitExceeded": ("elastic addresses", quota_codes.ADDRESSES),
}
_VCPU_LIMITS = {"VcpuLimitExceeded", "MaxSpotInstanceCountExceeded", "InstanceLimitExceeded"}
_NO_CAPACITY = {
    "InsufficientInstanceCapacity": "no capacity",
    "InsufficientCapacity": "no capacity",
    "UnfulfillableCapacity": "no capacity",
    "SpotMaxPriceTooLow": "no capacity",
    "SpotInstanceTermination": "a node was taken back as it started: no capacity",
    "ReservationCapacityExceeded": "the reservation has no room",
    "InsufficientFreeAddressesInSubnet": "the subnet has no address left",
}
PASSING = {
    "RequestLimitExceeded",
    "Throttling",
    "ThrottlingException",
    "TooManyRequestsException",
    "InternalError",
    "InternalFailure",
    "InternalServerError",
    "ServiceUnavailable",
    "Unavailable",
}


def translate(
    diagnostics: str, offer: Offer, region_is_disabled: Callable[[], bool]
) -> LaunchError | None:
    """Returns what a failed launch's errors mean, or None if they are not recognised.

    Of several errors the gravest wins: the account, then the widest scope, then throttling.
    """
    codes = set(_CODE.findall(_UNVERIFIED_REGION.sub("", _FORBIDDEN_REGION.sub("", diagnostics))))
    if _INVALID_CREDENTIALS in diagnostics:
        codes.add("InvalidClientTokenId")
    if code := _first(codes, _ACCOUNT_TROUBLES.keys()):
        return StopLaunch(f"{code}: {_ACCOUNT_TROUBLES[code]}")
    if code := _first(codes, _UNKNOWN_CALLER.keys()):
        if region_is_disabled():
            return TryElsewhere(not_enabled(offer.region), Scope("aws", offer.region), "not-sold")
        return StopLaunch(f"{code}: {_UNKNOWN_CALLER[code]}")
    if _NO_CREDENTIALS.search(diagnostics):
        return StopLaunch(f"there are no usable AWS credentials; {SIGN_IN}")
    if _NOT_FREE in diagnostics:
        return _on_the_free_plan(offer)
    closed = _closed_region(diagnostics, offer.region)
    if refusal := closed or _out_of_quota(codes, offer) or _not_in_this_zone(codes, offer):
        return refusal
    if code := _first(codes, PASSING):
        return TryAgain(f"AWS is busy in {offer.region} ({code})")
    if _BROKEN_CONNECTION.search(diagnostics):
        return TryAgain(f"AWS could not be reached in {offer.region}")
    return None


def not_enabled(region: str) -> str:
    return (
        f"{region} is not enabled for this account "
        f"(aws account enable-region --region-name {region})"
    )


def _on_the_free_plan(offer: Offer) -> LaunchError:
    reason = (
        "this account is on AWS's Free plan, which launches only a few small machines and no "
        "GPU; upgrade the plan in the Billing console"
    )
    if offer.machine in _FREE_TIER:  # the plan's list has changed
        return StopLaunch(reason)
    return TryElsewhere(reason, Scope("aws", spared_machines=_FREE_TIER), "quota")


def _closed_region(diagnostics: str, region: str) -> TryElsewhere | None:
    if _FORBIDDEN_REGION.search(diagnostics):
        reason = f"your organization's service control policy forbids this launch in {region}"
        return TryElsewhere(reason, Scope("aws", region), "not-sold")
    if _UNVERIFIED_REGION.search(diagnostics):
        reason = f"AWS is still verifying this account for {region}; wait for its email"
        return TryElsewhere(reason, Scope("aws", region), "quota")
    return None


def _out_of_quota(codes: Set[str], offer: Offer) -> TryElsewhere | None:
    region = offer.region
    if code := _first(codes, _REGIONAL_LIMITS.keys()):
        things, quota = _REGIONAL_LIMITS[code]
        reason = f"no quota for more {things} in {region} ({code}){_how_to_raise(region, quota)}"
        return TryElsewhere(reason, Scope("aws", region), "quota")
    if code := _first(codes, _VCPU_LIMITS):
        vcpus = quota_codes.vcpu_quota(offer.machine, offer.market)
        scope = Scope(
            "aws",
            region,
            # P5 spot has a quota of its own, so its refusal does not speak for the family.
            machine=offer.machine if vcpus == quota_codes.P5_SPOT else None,
            market=offer.market,
            family=quota_family(offer.machine),
        )
        reason = f"too little {offer.market} vCPU quota for {offer.machine} in {region} ({code})"
        return TryElsewhere(
            reason + (_how_to_raise(region, vcpus) if vcpus else ""), scope, "quota"
        )
    return None


def _not_in_this_zone(codes: Set[str], offer: Offer) -> TryElsewhere | None:
    if "Unsupported" in codes:
        reason = f"{offer.machine} is not sold in {offer.zone} (Unsupported)"
        return TryElsewhere(
            reason, Scope("aws", offer.region, offer.zone, offer.machine), "not-sold"
        )
    if code := _first(codes, _NO_CAPACITY.keys()):
        return TryElsewhere(
            f"{_NO_CAPACITY[code]} for {offer.market} {offer.machine} in {offer.zone} ({code})",
            Scope("aws", offer.region, offer.zone, offer.machine, offer.market),
            "capacity",
        )
    return None


def _how_to_raise(region: str, quota: str) -> str:
    return f"; raise {quota} with: {quota_codes.request_command(region, quota, 'NEW_LIMIT')}"


def _first(seen: Set[str], known: Set[str]) -> str | None:
    return min(seen & known, default=None)
