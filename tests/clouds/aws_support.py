"""What the tests of the AWS adapter share."""

import json

import pytest

from gpufleet.clouds.aws.machines import IMAGE_PARAMETERS
from gpufleet.market.offer import Offer
from gpufleet.spec.terms import Gpu
from tests.testcloud.aws import unavailable_reason
from tests.testcloud.permissions import ADMINISTRATOR, USER, blocks

_REASON = unavailable_reason()
NEEDS_TEST_CLOUD = [
    pytest.mark.aws,
    pytest.mark.slow,
    pytest.mark.skipif(_REASON is not None, reason=_REASON or ""),
]
OFFER = Offer("aws", "us-east-2", "use2-az1", "g4dn.xlarge", Gpu("T4"), "spot", 0.16, cpus=4)
G_SPOT = "L-3819A6DF"
IAM_PREFIXES = {"efs": "elasticfilesystem", "service_quotas": "servicequotas", "s3control": "s3"}
# The S3 requests whose permission has another name.
S3_PERMISSIONS = {
    "GetBucketAccelerateConfiguration": "GetAccelerateConfiguration",
    "GetBucketCors": "GetBucketCORS",
    "GetBucketEncryption": "GetEncryptionConfiguration",
    "GetBucketLifecycleConfiguration": "GetLifecycleConfiguration",
    "GetBucketReplication": "GetReplicationConfiguration",
    "GetObjectLockConfiguration": "GetBucketObjectLockConfiguration",
    "GetPublicAccessBlock": "GetBucketPublicAccessBlock",
    "HeadBucket": "ListBucket",
    "HeadObject": "GetObject",
    "PutBucketEncryption": "PutEncryptionConfiguration",
    "PutBucketLifecycleConfiguration": "PutLifecycleConfiguration",
    "PutPublicAccessBlock": "PutBucketPublicAccessBlock",
}


def launch(cloud, machine=OFFER.machine, spot=False, caller=ADMINISTRATOR, **more):
    ssm, ec2 = (cloud.client(service, OFFER.region, caller) for service in ("ssm", "ec2"))
    return ec2.run_instances(
        ImageId=ssm.get_parameter(Name=IMAGE_PARAMETERS["gpu-x86"])["Parameter"]["Value"],
        InstanceType=machine,
        MinCount=1,
        MaxCount=1,
        **({"InstanceMarketOptions": {"MarketType": "spot"}} if spot else {}),
        **more,
    )["Instances"][0]["InstanceId"]


def make_role(cloud, label):
    """Returns the name of a new role, and of the instance profile that holds it."""
    iam, name = cloud.client("iam", OFFER.region), f"{label}-role-profile-1"
    iam.create_role(RoleName=name, AssumeRolePolicyDocument="{}")
    iam.create_instance_profile(InstanceProfileName=name)
    iam.add_role_to_instance_profile(InstanceProfileName=name, RoleName=name)
    return name


def launch_with_a_role(cloud, name):
    tags = [{"ResourceType": "instance", "Tags": [{"Key": "Name", "Value": name}]}]
    return launch(cloud, caller=USER, IamInstanceProfile={"Name": name}, TagSpecifications=tags)


def documented_policies():
    return [json.loads(block) for block in blocks("reference/aws-permissions.md", "json")]


def permission_for(service, request):
    action = S3_PERMISSIONS.get(request, request) if service == "s3" else request
    return f"{IAM_PREFIXES.get(service, service)}:{action}"
