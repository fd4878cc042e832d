"""Declares a private, encrypted bucket that Pulumi refuses to delete."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import pulumi
from pulumi import Output, ResourceOptions
from pulumi_aws import Provider, s3

from gpufleet.spec.bucket import DefaultBucket

_SETTINGS = [
    "forceDestroy",
    "lifecycleRules",
    "serverSideEncryptionConfiguration",
    "tags",
    "tagsAll",
]


@dataclass(frozen=True)
class BucketArgs:
    cloud_name: str
    tags: Mapping[str, str] = field(default_factory=dict)
    adopt: bool = False
    """Take a bucket that exists into the state as it is. The next update brings it into line."""


class Bucket(pulumi.ComponentResource):
    url: Output[str]

    def __init__(self, name: str, args: BucketArgs, opts: ResourceOptions | None = None) -> None:
        super().__init__("gpufleet:aws:Bucket", name, None, opts)
        child = ResourceOptions(parent=self, protect=True)
        adopting = ResourceOptions(import_=args.cloud_name, ignore_changes=_SETTINGS)
        bucket = s3.Bucket(
            f"{name}-bucket",
            bucket=args.cloud_name,
            # Inline, because the provider waits a minute for a lifecycle resource to settle.
            lifecycle_rules=[
                {"id": "unfinished", "enabled": True, "abort_incomplete_multipart_upload_days": 1}
            ],
            server_side_encryption_configuration={
                "rule": {"apply_server_side_encryption_by_default": {"sse_algorithm": "AES256"}}
            },
            tags=args.tags,
            opts=child.merge(adopting) if args.adopt else child,
        )
        s3.BucketPublicAccessBlock(
            f"{name}-private",
            bucket=bucket.id,
            block_public_acls=True,
            block_public_policy=True,
            ignore_public_acls=True,
            restrict_public_buckets=True,
            opts=child,
        )
        self.url = Output.concat("s3://", bucket.id)
        self.register_outputs({"url": self.url})


def declare_default(bucket: DefaultBucket, tags: dict[str, str], adopt: bool) -> pulumi.Output[str]:
    provider = Provider(bucket.region, region=bucket.region, allowed_account_ids=[bucket.account])
    args = BucketArgs(bucket.name, tags, adopt)
    return Bucket(bucket.region, args, pulumi.ResourceOptions(providers=[provider])).url
