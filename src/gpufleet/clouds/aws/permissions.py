"""Lists the IAM actions that gpufleet and its Pulumi program use.

docs/reference/aws-permissions.md shows them.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Statement:
    name: str
    actions: tuple[str, ...]
    resources: tuple[str, ...] = ("*",)
    condition: Mapping[str, str] = field(default_factory=dict)

    def as_json(self) -> dict[str, Any]:
        return {
            "Sid": self.name,
            "Effect": "Allow",
            "Action": list(self.actions),
            "Resource": list(self.resources),
            **({"Condition": {"StringEquals": dict(self.condition)}} if self.condition else {}),
        }


def policy(statements: Sequence[Statement]) -> dict[str, Any]:
    return {"Version": "2012-10-17", "Statement": [each.as_json() for each in statements]}


def _of(service: str, names: str) -> tuple[str, ...]:
    return tuple(f"{service}:{name}" for name in names.split())


_ROLES = "arn:aws:iam::*:role/*-role-*"
_PROFILES = "arn:aws:iam::*:instance-profile/*-profile-*"

READ = (
    Statement(
        "Read",
        (
            *_of(
                "ec2",
                """DescribeAddresses DescribeAddressesAttribute DescribeAvailabilityZones
                DescribeImages DescribeInstanceAttribute DescribeInstanceCreditSpecifications
                DescribeInstanceTypeOfferings DescribeInstanceTypes DescribeInstances
                DescribeInternetGateways DescribeKeyPairs DescribeLaunchTemplateVersions
                DescribeLaunchTemplates DescribeNatGateways DescribeNetworkAcls
                DescribeNetworkInterfaceAttribute DescribeNetworkInterfaces DescribePlacementGroups
                DescribePrefixLists DescribeRegions DescribeRouteTables DescribeSecurityGroups
                DescribeSpotInstanceRequests DescribeSpotPriceHistory DescribeSubnets DescribeTags
                DescribeVolumes DescribeVolumesModifications DescribeVpcAttribute
                DescribeVpcEndpoints DescribeVpcs GetConsoleOutput GetSpotPlacementScores""",
            ),
            *_of(
                "elasticfilesystem",
                """DescribeFileSystems DescribeLifecycleConfiguration
                DescribeMountTargetSecurityGroups DescribeMountTargets""",
            ),
            *_of(
                "iam",
                """GetInstanceProfile GetRole GetRolePolicy ListAttachedRolePolicies
                ListInstanceProfileTags ListInstanceProfiles ListInstanceProfilesForRole
                ListRolePolicies ListRoleTags ListRoles SimulatePrincipalPolicy""",
            ),
            "servicequotas:GetServiceQuota",
        ),
    ),
    Statement("FindImages", ("ssm:GetParameter",), ("arn:aws:ssm:*::parameter/aws/service/*",)),
)
BUILD = (
    Statement(
        "Build",
        (
            *_of(
                "ec2",
                """AllocateAddress AssociateAddress AssociateRouteTable AttachInternetGateway
                AuthorizeSecurityGroupEgress AuthorizeSecurityGroupIngress CreateInternetGateway
                CreateLaunchTemplate CreateLaunchTemplateVersion CreateNatGateway
                CreateNetworkInterface CreatePlacementGroup CreateRoute CreateRouteTable
                CreateSecurityGroup CreateSubnet CreateTags CreateVpc CreateVpcEndpoint DeleteTags
                ImportKeyPair ModifyInstanceAttribute ModifyVolume ModifyVpcAttribute
                ModifyVpcEndpoint ReplaceRoute RunInstances StartInstances StopInstances""",
            ),
            *_of(
                "elasticfilesystem", "CreateFileSystem CreateMountTarget TagResource UntagResource"
            ),
        ),
    ),
    Statement(
        "Remove",
        (
            *_of(
                "ec2",
                """CancelSpotInstanceRequests DeleteInternetGateway DeleteKeyPair
                DeleteLaunchTemplate DeleteNatGateway DeleteNetworkInterface DeletePlacementGroup
                DeleteRoute DeleteRouteTable DeleteSecurityGroup DeleteSubnet DeleteVolume
                DeleteVpc DeleteVpcEndpoints DetachInternetGateway DisassociateAddress
                DisassociateRouteTable ReleaseAddress RevokeSecurityGroupEgress
                RevokeSecurityGroupIngress TerminateInstances""",
            ),
            *_of("elasticfilesystem", "DeleteFileSystem DeleteMountTarget"),
        ),
    ),
    Statement(
        "NodeRoles",
        _of(
            "iam",
            """CreateRole DeleteRole DeleteRolePolicy DetachRolePolicy PutRolePolicy TagRole
            UntagRole""",
        ),
        (_ROLES,),
    ),
    Statement(
        "NodeProfiles",
        _of(
            "iam",
            """AddRoleToInstanceProfile CreateInstanceProfile DeleteInstanceProfile
            RemoveRoleFromInstanceProfile TagInstanceProfile UntagInstanceProfile""",
        ),
        (_PROFILES,),
    ),
    Statement(
        "GiveNodesTheirRole",
        ("iam:PassRole",),
        (_ROLES,),
        {"iam:PassedToService": "ec2.amazonaws.com"},
    ),
    Statement(
        "DefaultBuckets",
        _of(
            "s3",
            """AbortMultipartUpload CreateBucket DeleteObject GetAccelerateConfiguration
            GetBucketAcl GetBucketCORS GetBucketLogging GetBucketObjectLockConfiguration
            GetBucketPolicy GetBucketPublicAccessBlock GetBucketRequestPayment GetBucketTagging
            GetBucketVersioning GetBucketWebsite GetEncryptionConfiguration
            GetLifecycleConfiguration GetObject GetReplicationConfiguration ListBucket
            ListTagsForResource PutBucketPublicAccessBlock PutBucketTagging
            PutEncryptionConfiguration PutLifecycleConfiguration PutObject TagResource""",
        ),
        ("arn:aws:s3:::gpufleet-*",),  # the buckets, and what they hold
    ),
)
