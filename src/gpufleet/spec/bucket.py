"""Describes the bucket that a state backend has in each region where it has run a job."""

import hashlib
from typing import NamedTuple

from gpufleet.clouds import provider_of
from gpufleet.spec.terms import Cloud

BUCKETS_PROJECT = "gpufleet-buckets"


class DefaultBucket(NamedTuple):
    cloud: Cloud
    account: str
    """Or the project."""
    region: str
    backend_id: str

    @property
    def name(self) -> str:
        """Returns the bucket's name, which is also its stack's.

        It holds a digest, since all of a cloud's customers share one space of bucket names.
        """
        digest = hashlib.sha256(f"{self.account}/{self.backend_id}".encode()).hexdigest()
        return f"gpufleet-{self.region}-{digest[:16]}"

    @property
    def url(self) -> str:
        buckets = provider_of(self.cloud).buckets
        assert buckets
        return f"{buckets.scheme}://{self.name}"
