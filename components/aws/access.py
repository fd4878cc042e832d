"""Declares who may reach the nodes, and what they may reach: security group, key pair and role."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import pulumi
from pulumi import Input, Output, ResourceOptions
from pulumi_aws import ec2, iam

from gpufleet.clouds.aws.store_policy import s3_policy
from gpufleet.components.aws import plans


@dataclass(frozen=True)
class AccessArgs:
    vpc_id: Input[str]
    public_key: str
    ssh_cidrs: Sequence[Input[str]]
    s3_read: Sequence[Input[str]] = ()
    s3_write: Sequence[Input[str]] = ()
    tags: Mapping[str, str] = field(default_factory=dict)
    key_name: str | None = None
    """EC2 refuses a second key pair of one name, and so a second copy of the fleet."""


class Access(pulumi.ComponentResource):
    security_group_id: Output[str]
    key_name: Output[str]
    role_name: Output[str]
    instance_profile: Output[str]

    def __init__(self, name: str, args: AccessArgs, opts: ResourceOptions | None = None) -> None:
        super().__init__("gpufleet:aws:Access", name, None, opts)
        child = ResourceOptions(parent=self)
        self.security_group_id = ec2.SecurityGroup(
            f"{name}-nodes",
            vpc_id=args.vpc_id,
            description="gpufleet: SSH in, and anything between members",
            ingress=[
                {
                    "protocol": "tcp",
                    "from_port": 22,
                    "to_port": 22,
                    "cidr_blocks": [*args.ssh_cidrs],
                },
                {"protocol": "-1", "from_port": 0, "to_port": 0, "self": True},
            ],
            egress=[
                {"protocol": "-1", "from_port": 0, "to_port": 0, "cidr_blocks": ["0.0.0.0/0"]},
                # EFA traffic is not IP, so only a rule that names the group lets it out.
                {"protocol": "-1", "from_port": 0, "to_port": 0, "self": True},
            ],
            tags=args.tags,
            opts=child,
        ).id
        self.key_name = ec2.KeyPair(
            f"{name}-key",
            key_name=args.key_name,
            public_key=args.public_key,
            tags=args.tags,
            opts=ResourceOptions(parent=self, delete_before_replace=bool(args.key_name)),
        ).key_name
        role = iam.Role(
            f"{name}-role",
            assume_role_policy=plans.trust_policy(),
            force_detach_policies=True,  # a run adds the grant of its default store
            tags=args.tags,
            opts=child,
        )
        self.role_name = role.name
        if args.s3_read or args.s3_write:
            policy = Output.all([*args.s3_read], [*args.s3_write]).apply(
                lambda urls: s3_policy(*urls)
            )
            iam.RolePolicy(f"{name}-s3", role=role.name, policy=policy, opts=child)
        self.instance_profile = iam.InstanceProfile(
            f"{name}-profile", role=role.name, tags=args.tags, opts=child
        ).name
        self.register_outputs(
            {
                "security_group_id": self.security_group_id,
                "key_name": self.key_name,
                "role_name": self.role_name,
                "instance_profile": self.instance_profile,
            }
        )
