"""Defines the `aws` part of a fleet."""

from typing import Annotated, Any

from pydantic import Field, ValidationInfo, field_validator

from gpufleet.spec.fields import Count, Many, PlaceName, UserModel, matching
from gpufleet.spec.outputs import OrOutput

_VpcId = Annotated[
    str, matching(r"vpc-[0-9a-f]+", "a VPC id such as vpc-0a1b2c3d"), OrOutput("vpc-0")
]
_SubnetId = Annotated[
    str, matching(r"subnet-[0-9a-f]+", "a subnet id such as subnet-0a1b2c3d"), OrOutput("subnet-0")
]
_ZoneId = Annotated[PlaceName, matching(r"[a-z0-9]+-az\d+", "a zone id such as use2-az1")]
_ImageId = Annotated[
    str, matching(r"ami-[0-9a-f]+", "an image id such as ami-0a1b2c3d"), OrOutput("ami-0")
]
_S3Url = Annotated[
    str,
    matching(r"s3://[a-z0-9.-]{3,63}(/[^*?$]*)?", "a URL such as s3://bucket/prefix"),
    OrOutput("s3://output"),
]


class AwsOptions(UserModel):
    images: dict[PlaceName, _ImageId] = Field(default_factory=dict)
    """A custom image for each region that the fleet may use."""
    ssh_user: Annotated[str, matching(r"[a-z_][a-z0-9_-]*", "a user name")] = "ubuntu"
    vpc_id: _VpcId | None = None
    subnets: dict[_ZoneId, _SubnetId] = Field(default_factory=dict, validate_default=True)
    """With `vpc_id`: a subnet for each zone that the fleet may use."""
    jump_subnet: _SubnetId | None = None
    """With `vpc_id` and private nodes: a public subnet to hold the jump host."""
    disk_iops: Annotated[Count, Field(ge=100, le=64_000)] | None = None
    """Makes the root disk io1, with these provisioned IOPS."""
    s3_read: Many[_S3Url] = ()
    s3_write: Many[_S3Url] = ()

    @field_validator("subnets", "jump_subnet")
    @classmethod
    def _goes_with_vpc(cls, value: Any, info: ValidationInfo) -> Any:
        if "vpc_id" in info.data and bool(value) != bool(info.data["vpc_id"]):
            raise ValueError(
                'needs "vpc_id" beside it'
                if value
                else "vpc_id needs a subnet for each zone to use, as in {use2-az1: subnet-0a1b}"
            )
        return value


FIELD = AwsOptions, AwsOptions()
