"""Checks a GCP project for `gpufleet doctor`."""

import re
from collections.abc import Callable, Iterator, Sequence
from fnmatch import fnmatchcase

from gpufleet.clouds.base import Check, CloudError
from gpufleet.clouds.gcp import credentials, quotas
from gpufleet.clouds.gcp.api import Api, Refused, reading
from gpufleet.clouds.gcp.control import lacking_permissions
from gpufleet.clouds.gcp.permissions import PERMISSIONS, REQUIRED
from gpufleet.parallel import each

# Each API, and what fails without it. Nothing is said of those that every fleet needs.
_APIS = {
    "compute": "",
    "iam": "",
    "file": "shared storage",
    "storage": "default bucket",
    "cloudbilling": "live prices",
}
_GPU_METRIC = re.compile(r"(PREEMPTIBLE_)?NVIDIA_(?!.*VWS)\w+_GPUS")

_Probe = Callable[[], Iterator[Check]]


def checkup(api: Api, project: str | None, regions: Sequence[str]) -> list[Check]:
    if not credentials.exist():
        return [Check("GCP credentials", "warning", "none found", credentials.LOGIN_REMEDY)]
    if not project:
        return [Check("GCP project", "failed", "none is set", credentials.PROJECT_REMEDY)]
    access = _access(api, project)
    if access.verdict == "failed":
        return [access]
    probes: dict[str, _Probe] = {
        "GCP permissions": lambda: _permissions(api, project),
        "GCP APIs": lambda: _apis(api, project),
        "GCP GPU quota": lambda: _gpu_quota(api, project, regions),
    }
    found = each(lambda subject: _tried(subject, probes[subject], project), probes)
    return [access, *(check for checks in found for check in checks)]


def _access(api: Api, project: str) -> Check:
    try:
        api.get("compute", f"projects/{project}", fields="name")
    except Refused as error:
        if error.api_is_off:
            return Check("GCP APIs", "failed", str(error), _enable(["compute"], project))
        if error.status == 404:
            return Check("GCP project", "failed", str(error), credentials.PROJECT_REMEDY)
        if error.status == 401:
            return Check("GCP credentials", "failed", str(error), credentials.LOGIN_REMEDY)
        # Otherwise the credentials were recognised, and the other checks say more.
    except CloudError as error:
        return Check("GCP credentials", "failed", str(error), credentials.LOGIN_REMEDY)
    return Check("GCP credentials", "ok", f"accepted, for the project {project}")


def _tried(subject: str, probe: _Probe, project: str) -> list[Check]:
    try:
        with reading("checkup"):
            return list(probe())
    except CloudError as error:
        off = isinstance(error, Refused) and error.api_is_off
        remedy = _enable(["cloudresourcemanager", "serviceusage"], project) if off else "try again"
        return [Check(subject, "warning", f"not checked: {error}", remedy)]


def _permissions(api: Api, project: str) -> Iterator[Check]:
    asked = [name for names in PERMISSIONS.values() for name in names]
    if not (lacking := lacking_permissions(api, project, asked)):
        yield Check("GCP permissions", "ok", "all that gpufleet uses")
    for purpose, names in PERMISSIONS.items():
        if missing := [name for name in names if name in lacking]:
            yield Check(
                "GCP permissions",
                "failed" if purpose == REQUIRED else "warning",
                f"{purpose} cannot do without {', '.join(missing)}",
                f"ask an owner of {project} for the custom role in "
                "docs/reference/gcp-permissions.md",
            )


def _apis(api: Api, project: str) -> Iterator[Check]:
    def is_off(name: str) -> bool:
        path = f"projects/{project}/services/{name}.googleapis.com"
        return bool(api.get("serviceusage", path, fields="state")["state"] != "ENABLED")

    off = [name for name, found in zip(_APIS, each(is_off, _APIS), strict=True) if found]
    if not off:
        yield Check("GCP APIs", "ok", ", ".join(_APIS))
    for name in off:
        detail = f"{name}.googleapis.com is off: no {_APIS[name] or 'fleets'}"
        remedy = _enable([name], project)
        yield Check("GCP APIs", "warning" if _APIS[name] else "failed", detail, remedy)


def _gpu_quota(api: Api, project: str, globs: Sequence[str]) -> Iterator[Check]:
    def lacking(detail: str, metric: str, region: str | None) -> Check:
        command = quotas.request_command(project, metric, region).replace("{amount}", "1")
        return Check("GCP GPU quota", "warning", detail, command)

    worldwide = quotas.fetch_global(api, project).get("GPUS_ALL_REGIONS")
    if worldwide and not worldwide[0]:
        yield lacking("GPUS_ALL_REGIONS is 0, so only CPU nodes start", "GPUS_ALL_REGIONS", None)
        return
    granted = {
        name: [m for m, (n, _) in region["limits"].items() if n and _GPU_METRIC.fullmatch(m)]
        for name, region in sorted(quotas.fetch_regions(api, project).items())
        if any(fnmatchcase(name, glob) for glob in globs or ["*"])
    }
    if having := [name for name, metrics in granted.items() if metrics]:
        models = {re.sub(r".*NVIDIA_|_GPUS", "", m) for name in having for m in granted[name]}
        yield Check("GCP GPU quota", "ok", f"{', '.join(sorted(models))} in {', '.join(having)}")
    elif granted:
        yield lacking(f"none in {', '.join(granted)}", "NVIDIA_T4_GPUS", next(iter(granted)))


def _enable(names: Sequence[str], project: str) -> str:
    services = " ".join(f"{name}.googleapis.com" for name in names)
    return f"gcloud services enable {services} --project={project}"
