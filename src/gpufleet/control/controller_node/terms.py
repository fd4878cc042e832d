"""Decides which jobs a controller node can drive, what it is, and how it changes their fleets."""

import re
from collections.abc import Iterator, Sequence
from functools import reduce
from typing import NamedTuple

from gpufleet.clouds import providers
from gpufleet.clouds.provider import HostsControllers
from gpufleet.fleet.buckets import granted, granted_for
from gpufleet.records.controller_nodes import ControllerNodeInfo
from gpufleet.spec.fleet import MAX_SSH_KEYS, Fleet
from gpufleet.spec.job import Job
from gpufleet.spec.terms import Cloud

# Its controller's lock counts as use, so this only ends a node that has lost its controller.
IDLE_SECONDS = 600
MAX_USD_PER_HOUR = 0.5
STACK_SUFFIX = ".controller"
_KEYS_ADDED = 2


class _Host(NamedTuple):
    terms: HostsControllers
    scheme: str
    store: str


def _hosts() -> dict[Cloud, _Host]:
    return {
        p.name: _Host(p, f"{p.buckets.scheme}://", p.buckets.title)
        for p in providers()
        if isinstance(p, HostsControllers) and p.buckets
    }


def stack_name(job_key: str) -> str:
    return job_key + STACK_SUFFIX


def cloud_of(job: Job, state_url: str) -> Cloud:
    """Returns the node's cloud. Where job and state disagree, it is the one to advise."""
    hosts = _hosts()
    able = [cloud for cloud in (job.fleet or Fleet()).clouds if cloud in hosts] or [*hosts]
    return next((c for c in able if state_url.startswith(hosts[c].scheme)), able[0])


def whereabouts(cloud: Cloud, project: str | None) -> dict[str, str]:
    return _hosts()[cloud].terms.whereabouts(project)


def obstacles(job: Job, state_url: str, resumes_from: Sequence[str] = ()) -> Iterator[str]:
    """Yields each reason why a controller node could not drive the job.

    A controller node has a role in one cloud, and nothing else of the user's.
    """
    fleet, cloud = job.fleet or Fleet(), cloud_of(job, state_url)
    terms, scheme, store = _hosts()[cloud]
    if not state_url.startswith(scheme):
        yield f"the state is in {state_url}; set PULUMI_BACKEND_URL to {scheme}BUCKET/PATH"
    elif re.search("[?&]profile=", state_url):
        yield "the state's URL names a profile, which is on this machine; set AWS_PROFILE instead"
    if job.stack:
        yield "the job names a stack, whose files are on this machine; give it a `fleet`"
    elif set(fleet.clouds) != {cloud}:
        yield f"the fleet may be on {', '.join(fleet.clouds)}; use `clouds: [{cloud}]`"
    for name, source in {"checkpoint.store": job.checkpoint.store, **job.inputs}.items():
        if source and not source.startswith(scheme):
            yield f"{name} is {source}; put it in {store}"
    for source in resumes_from:
        if not source.startswith(scheme):
            yield f"it would resume from {source}; copy that to {store}, or pass --fresh"
    if own := [name for name in job.secrets if re.match(terms.login_variables, name)]:
        yield f"the secret {own[0]} would displace the controller's role; give it another name"
    if job.ports:
        yield "`ports` would lead to the controller's node; use `gpufleet tunnel` instead"
    if job.accept and job.accept.scenario:
        yield "accept.scenario is a file on this machine; use `accept: true`"
    if fleet.private and (remedy := terms.missing_jump_host(fleet)):
        yield f"the nodes have no public address and no jump host; {remedy}"
    if len(fleet.ssh_keys) > MAX_SSH_KEYS - _KEYS_ADDED:
        yield f"it adds two `ssh_keys`, so list {MAX_SSH_KEYS - _KEYS_ADDED} at most"


def controller_node_fleet(job: Job, state_url: str, resumes_from: Sequence[str] = ()) -> Fleet:
    """Returns the fleet that describes the job's controller node.

    The outputs pass through its disk, so that is as large as a node's.
    """
    served, cloud = job.fleet or Fleet(), cloud_of(job, state_url)
    inherited = {"clouds", "regions", "disk_gib", "ssh_cidrs", "ssh_keys", "tags"}
    fleet = Fleet.model_validate(
        {
            **served.model_dump(include=inherited),
            cloud: _hosts()[cloud].terms.controller_options(served),
            "market": "on-demand",
            "cpus": 2,
            "memory_gib": 4,
            "max_usd_per_hour": MAX_USD_PER_HOUR,
            "idle_timeout": f"{IDLE_SECONDS}s",
        }
    )
    return reduce(granted, [state_url, *resumes_from], granted_for(job, fleet))


def admitting(fleet: Fleet, controller_node: ControllerNodeInfo) -> Fleet:
    keys = dict.fromkeys([*fleet.ssh_keys, *controller_node.ssh_keys])
    cidrs = dict.fromkeys([*fleet.ssh_cidrs, f"{controller_node.address}/32"])
    return fleet.model_copy(update={"ssh_keys": tuple(keys), "ssh_cidrs": tuple(cidrs)})
