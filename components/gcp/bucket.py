"""Declares a private bucket that Pulumi refuses to delete. GCS encrypts every bucket."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import pulumi
from pulumi import Output, ResourceOptions
from pulumi_gcp import Provider, storage

from gpufleet.clouds.gcp.labels import as_labels
from gpufleet.spec.bucket import DefaultBucket

_SETTINGS = [
    "effectiveLabels",
    "labels",
    "lifecycleRules",
    "publicAccessPrevention",
    "pulumiLabels",
    "softDeletePolicy",
    "uniformBucketLevelAccess",
]


@dataclass(frozen=True)
class BucketArgs:
    cloud_name: str
    project: str
    region: str
    tags: Mapping[str, str] = field(default_factory=dict)
    adopt: bool = False
    """Take a bucket that exists into the state as it is. The next update brings it into line."""


class Bucket(pulumi.ComponentResource):
    url: Output[str]

    def __init__(self, name: str, args: BucketArgs, opts: ResourceOptions | None = None) -> None:
        super().__init__("gpufleet:gcp:Bucket", name, None, opts)
        child = ResourceOptions(parent=self, protect=True)
        # Spelled as in the state: under any other id, a second import would be a replacement.
        adopting = ResourceOptions(import_=args.cloud_name, ignore_changes=_SETTINGS)
        bucket = storage.Bucket(
            f"{name}-bucket",
            name=args.cloud_name,
            project=args.project,
            location=args.region.upper(),
            uniform_bucket_level_access=True,  # a grant on a prefix needs it
            public_access_prevention="enforced",
            lifecycle_rules=[
                {"action": {"type": "AbortIncompleteMultipartUpload"}, "condition": {"age": 1}}
            ],
            # By default, every pruned checkpoint would bill for another week.
            soft_delete_policy={"retention_duration_seconds": 0},
            labels=as_labels(args.tags),
            opts=child.merge(adopting) if args.adopt else child,
        )
        self.url = Output.concat("gs://", bucket.name)
        self.register_outputs({"url": self.url})


def declare_default(bucket: DefaultBucket, tags: dict[str, str], adopt: bool) -> pulumi.Output[str]:
    provider = Provider(bucket.region, project=bucket.account, region=bucket.region)
    args = BucketArgs(bucket.name, bucket.account, bucket.region, tags, adopt)
    return Bucket(bucket.region, args, pulumi.ResourceOptions(providers=[provider])).url
