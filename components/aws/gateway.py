"""Declares a jump host and a NAT gateway, the ways in and out for private nodes.

Both bill hourly.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

import pulumi
from pulumi import Input, Output, ResourceOptions
from pulumi_aws import ec2

from gpufleet.components.aws.image import Image, ImageArgs

JUMP_USER = "ubuntu"


@dataclass(frozen=True)
class GatewayArgs:
    public_subnet_id: Input[str]
    security_group_id: Input[str]
    user_data: str
    """Admits the fleet's keys: see `gpufleet.clouds.first_boot`."""
    nat_for_route_table_id: Input[str] | None = None
    machine: str = "t3.micro"
    tags: Mapping[str, str] = field(default_factory=dict)


class Gateway(pulumi.ComponentResource):
    jump_host: ec2.Instance
    address: Output[str]

    def __init__(self, name: str, args: GatewayArgs, opts: ResourceOptions | None = None) -> None:
        super().__init__("gpufleet:aws:Gateway", name, None, opts)
        child = ResourceOptions(parent=self)
        self.jump_host = ec2.Instance(
            f"{name}-jump",
            ami=Image(f"{name}-jump", ImageArgs("cpu-x86", tags=args.tags), child).image_id,
            instance_type=args.machine,
            subnet_id=args.public_subnet_id,
            vpc_security_group_ids=[args.security_group_id],
            associate_public_ip_address=True,
            instance_initiated_shutdown_behavior="terminate",
            root_block_device={"volume_type": "gp3", "volume_size": 8, "encrypted": True},
            metadata_options={"http_endpoint": "enabled", "http_tokens": "required"},
            user_data=args.user_data,
            user_data_replace_on_change=True,  # it holds nothing, so new keys mean a new host
            tags={"Name": f"{pulumi.get_stack()}-jump", **args.tags},
            volume_tags=args.tags,
            opts=child,
        )
        self.address = self.jump_host.public_ip
        if args.nat_for_route_table_id is not None:
            nat = ec2.NatGateway(
                f"{name}-nat",
                subnet_id=args.public_subnet_id,
                allocation_id=ec2.Eip(f"{name}-nat", domain="vpc", tags=args.tags, opts=child).id,
                tags=args.tags,
                opts=child,
            )
            ec2.Route(
                f"{name}-private-default",
                route_table_id=args.nat_for_route_table_id,
                destination_cidr_block="0.0.0.0/0",
                nat_gateway_id=nat.id,
                opts=child,
            )
        self.register_outputs({"address": self.address})
