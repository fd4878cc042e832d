"""Works out plain values that the GCP components declare. Nothing here needs Pulumi's engine."""

import calendar
import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from datetime import date, timedelta
from ipaddress import IPv4Network
from typing import NamedTuple

from gpufleet.clouds.base import BACKEND_TAG, PROJECT_TAG, STACK_TAG
from gpufleet.clouds.first_boot import Expiry
from gpufleet.clouds.gcp.buckets import within
from gpufleet.errors import BadInput

SUBNET_CIDR = "10.64.0.0/20"
# Not `ubuntu`: cloud-init copies that user's first keys to where they cannot be revoked.
USER = "gpufleet"
# Ahead of 1000, where the rules of an existing network are unless they say otherwise.
ALLOW_PRIORITY, DENY_PRIORITY = 900, 910

_MIN_LIFETIME_SECONDS, _MAX_LIFETIME_SECONDS = 30, 120 * 86400


class Grant(NamedTuple):
    name: str
    bucket: str
    role: str
    condition: str | None


def cloud_name(name: str, region: str, tags: Mapping[str, str]) -> str:
    """Returns what a fleet's resources are called in the cloud, in 30 characters at most.

    The same stack file always gives the same name. Run from a second state backend, it so meets
    "already exists" instead of making a second fleet.
    """
    stack = tags.get(STACK_TAG, "")
    identity = [tags.get(PROJECT_TAG), stack, tags.get(BACKEND_TAG), region, name]
    hint = re.sub(r"[^a-z0-9]", "", stack.lower())[:10]
    return "-".join(filter(None, ["gpufleet", hint, _digest(identity)]))


def login_metadata(ssh_keys: Sequence[str]) -> dict[str, str]:
    """Admits these keys and no others, and has the guest agent publish the host keys."""
    return {
        "ssh-keys": "\n".join(f"{USER}:{key}" for key in ssh_keys),
        "block-project-ssh-keys": "TRUE",
        "enable-oslogin": "FALSE",
        "enable-guest-attributes": "TRUE",
    }


def bucket_grants(read: Sequence[str], write: Sequence[str]) -> list[Grant]:
    grants = {}
    for access, role, urls in [("read", "objectViewer", read), ("write", "objectUser", write)]:
        for url in urls:
            bucket, _, prefix = url.removeprefix("gs://").rstrip("/").partition("/")
            name = f"{access}-{bucket}-{_digest([prefix])}" if prefix else f"{access}-{bucket}"
            condition = within(bucket, prefix) if prefix else None
            grants[name] = Grant(name, bucket, f"roles/storage.{role}", condition)
    return list(grants.values())


def steady_zone(zone: str, zones: Sequence[str]) -> str:
    """Returns a zone for Filestore and the jump host.

    It is the nodes' zone, unless that sells only accelerators.
    """
    return next((z for z in (zone, *sorted(zones)) if re.fullmatch(r".*-[a-z]", z)), zone)


def filestore_block(address: str) -> str:
    """Returns the /29 that a basic Filestore server at this address takes.

    The provider reports only a block that was asked for.
    """
    return str(IPv4Network(f"{address}/29", strict=False))


def check_lifetime(seconds: int | None) -> None:
    if seconds and not _MIN_LIFETIME_SECONDS <= seconds <= _MAX_LIFETIME_SECONDS:
        raise BadInput("on GCP, max_lifetime must be between 30s and 120d")


def deletion_time(expiry: Expiry, priced_at: date | None) -> int | None:
    """Returns the stop time if GCP can keep it: with no lifetime, and 120 days ahead at most.

    The program may not read the clock, but no launch comes before the day of its prices.
    """
    if expiry.lifetime_seconds or not expiry.stop_at or not priced_at:
        return None
    earliest_launch = calendar.timegm((priced_at - timedelta(days=1)).timetuple())
    return expiry.stop_at if expiry.stop_at - earliest_launch <= _MAX_LIFETIME_SECONDS else None


def _digest(parts: Sequence[str | None]) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:10]
