"""Checks an AWS account for `gpufleet doctor`. It changes nothing."""

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from functools import partial

from gpufleet.clouds.aws import api, permissions, quota_codes, sources
from gpufleet.clouds.aws.api import Api, ApiError
from gpufleet.clouds.aws.refusals import CREATE_SPOT_ROLE, SIGN_IN
from gpufleet.clouds.base import Check, CloudError
from gpufleet.clouds.feeds import Feed, gather
from gpufleet.parallel import each, in_background
from gpufleet.spec.terms import Market

SPOT_ROLE = "AWSServiceRoleForEC2Spot"

_POLICY = "attach the policy in docs/reference/aws-permissions.md"
# For each GPU quota, the smallest common machine that draws on it and its vCPUs.
_GPU_QUOTAS: dict[str, tuple[str, Market, int]] = {
    "G spot": ("g4dn.xlarge", "spot", 4),
    "G on-demand": ("g4dn.xlarge", "on-demand", 4),
    "P spot": ("p4d.24xlarge", "spot", 96),
    "P5 spot": ("p5.48xlarge", "spot", 192),
    "P on-demand": ("p4d.24xlarge", "on-demand", 96),
}


def run(region_globs: Sequence[str]) -> list[Check]:
    sts = Api("sts")
    try:
        if not api.has_credentials():
            raise CloudError("none were found")
        with sts.reading():
            caller = sts.call("get_caller_identity")["Arn"]
    except CloudError as error:
        return [Check("AWS credentials", "failed", str(error), SIGN_IN)]
    allowed, role = in_background(partial(_permissions, caller)), in_background(_spot_role)
    quotas = _gpu_quotas(region_globs)
    return [Check("AWS credentials", "ok", caller), allowed.result(), role.result(), *quotas]


def _permissions(caller: str) -> Check:
    check = partial(Check, "AWS permissions")
    if caller.endswith(":root"):
        detail = "these are the root user's keys, which may do anything"
        return check("warning", detail, f"make an IAM user or role, and {_POLICY}")
    try:
        ask = partial(_denied, _principal(caller))
        verdicts = each(ask, [*permissions.READ, *permissions.BUILD], at_once=4)
    except CloudError as error:
        return check("warning", f"could not be checked: {error}", _POLICY)
    if denied := [action for actions in verdicts for action in actions]:
        return check("failed", f"IAM's policy simulator denies {', '.join(denied)}", _POLICY)
    return check("ok", "IAM's policy simulator allows every action that gpufleet uses")


def _principal(caller: str) -> str:
    """Returns the caller's ARN as the policy simulator takes it.

    The simulator takes a role, not a session of it, and a session's name omits the path.
    """
    if ":assumed-role/" not in caller:
        return caller
    iam = Api("iam")
    with iam.reading():
        return str(iam.call("get_role", RoleName=caller.split("/")[1])["Role"]["Arn"])


def _denied(principal: str, statement: permissions.Statement) -> list[str]:
    iam, region = Api("iam"), api.home_region()
    account = principal.split(":")[4]
    # The simulator takes names, so each pattern gives way to a name that fits it.
    examples = [
        pattern.replace("iam::*", f"iam::{account}")
        .replace("ssm:*", f"ssm:{region}")
        .replace("*", "x")
        for pattern in statement.resources
        if pattern != "*"
    ]
    context = [
        {"ContextKeyName": key, "ContextKeyValues": [value], "ContextKeyType": "string"}
        for key, value in {"aws:RequestedRegion": region, **statement.condition}.items()
    ]
    with iam.reading():
        results = iam.rows(
            "simulate_principal_policy",
            "EvaluationResults",
            PolicySourceArn=principal,
            ActionNames=list(statement.actions),
            ContextEntries=context,
            **({"ResourceArns": examples} if examples else {}),
        )
        decisions = {row["EvalActionName"]: row["EvalDecision"] for row in results}
        return [action for action in statement.actions if decisions[action] != "allowed"]


def _spot_role() -> Check:
    check = partial(Check, "AWS spot role")
    try:
        Api("iam").call("get_role", RoleName=SPOT_ROLE)
    except CloudError as error:
        if isinstance(error, ApiError) and error.code == "NoSuchEntity":
            detail = f"{SPOT_ROLE} is missing; the first spot launch fails unless it may create it"
            return check("warning", detail, CREATE_SPOT_ROLE)
        return check("warning", f"could not be checked: {error}", _POLICY)
    return check("ok", f"{SPOT_ROLE} exists")


def _gpu_quotas(region_globs: Sequence[str]) -> Iterable[Check]:
    try:
        enabled = api.enabled_regions()
    except CloudError as error:
        return [Check("AWS regions", "failed", str(error), _POLICY)]
    regions = [r for r in enabled if any(fnmatchcase(r, glob) for glob in region_globs or ["*"])]
    if not regions:
        detail = f"no enabled region matches {', '.join(region_globs)}"
        remedy = f"choose among {', '.join(enabled)}, or see: aws account list-regions"
        return [Check("AWS regions", "failed", detail, remedy)]

    answers = gather(
        [
            Feed(f"{name} quota", region, None, partial(sources.quota_limit, region, code))
            for name, (machine, market, _) in _GPU_QUOTAS.items()
            if (code := quota_codes.vcpu_quota(machine, market))
            for region in regions
        ]
    )
    checks = [Check("AWS GPU quota", "warning", note, _POLICY) for note in answers.notes]
    for name, (machine, _, vcpus) in _GPU_QUOTAS.items():
        found = {
            at: got for (source, at), got in answers.values.items() if source == f"{name} quota"
        }
        if found:
            checks.append(_quota_check(name, machine, vcpus, found))
    return checks


def _quota_check(name: str, machine: str, vcpus: int, found: dict[str, tuple[str, float]]) -> Check:
    region = api.home_region() if api.home_region() in found else min(found)
    code = found[region][0]
    check = partial(Check, f"AWS GPU quota: {name}")
    if enough := [f"{at} {limit:g}" for at, (_, limit) in found.items() if limit >= vcpus]:
        return check("ok", f"vCPUs of {code}: {', '.join(enough)}")
    detail = f"no region checked has the {vcpus} vCPUs of {code} that one {machine} needs"
    return check("warning", detail, quota_codes.request_command(region, code, str(vcpus)))
