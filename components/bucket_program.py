"""Runs as the Pulumi program of a default bucket's stack."""

import json
from pkgutil import resolve_name

import pulumi

from gpufleet.clouds import provider_of
from gpufleet.clouds.base import BACKEND_TAG, PROJECT_TAG, STACK_TAG
from gpufleet.spec.bucket import DefaultBucket


def main() -> None:
    config = pulumi.Config("gpufleet")
    bucket = DefaultBucket(**json.loads(config.require("bucket")))
    tags = {
        PROJECT_TAG: pulumi.get_project(),
        STACK_TAG: pulumi.get_stack(),
        BACKEND_TAG: bucket.backend_id,
    }
    buckets = provider_of(bucket.cloud).buckets
    assert buckets
    declare = resolve_name(buckets.declare)
    pulumi.export("url", declare(bucket, tags, config.require_bool("adopt")))
