"""Declares a VPC with a subnet in every zone, so that a change of zone leaves the network alone."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import pulumi
from pulumi import Output, ResourceOptions
from pulumi_aws import ec2

from gpufleet.components.aws import plans


@dataclass(frozen=True)
class NetworkArgs:
    region: str
    zones: Sequence[str]
    """Zone ids, such as use2-az1."""
    private: bool = False
    """Adds subnets with no route to the internet. A `Gateway` gives them one."""
    tags: Mapping[str, str] = field(default_factory=dict)


class Network(pulumi.ComponentResource):
    vpc_id: Output[str]
    public_subnet_ids: dict[str, Output[str]]
    private_subnet_ids: dict[str, Output[str]]
    private_route_table_id: Output[str] | None

    def __init__(self, name: str, args: NetworkArgs, opts: ResourceOptions | None = None) -> None:
        super().__init__("gpufleet:aws:Network", name, None, opts)
        self._args = args
        child = ResourceOptions(parent=self)
        self.vpc_id = ec2.Vpc(
            f"{name}-vpc",
            cidr_block=plans.VPC_CIDR,
            enable_dns_support=True,
            enable_dns_hostnames=True,
            tags={"Name": f"gpufleet-{pulumi.get_stack()}", **args.tags},
            opts=child,
        ).id
        internet = ec2.InternetGateway(
            f"{name}-internet", vpc_id=self.vpc_id, tags=args.tags, opts=child
        )
        public_routes, subnet_ids = self._tier(f"{name}-public", private=False)
        # A NAT gateway or a public address needs the internet gateway, and blocks its deletion.
        self.public_subnet_ids = {
            zone: Output.all(subnet_id, internet.id).apply(lambda ids: ids[0])
            for zone, subnet_id in subnet_ids.items()
        }
        ec2.Route(
            f"{name}-public-default",
            route_table_id=public_routes,
            destination_cidr_block="0.0.0.0/0",
            gateway_id=internet.id,
            opts=child,
        )
        self.private_route_table_id, self.private_subnet_ids = (
            self._tier(f"{name}-private", private=True) if args.private else (None, {})
        )
        # Free, and it keeps checkpoints and data off the NAT gateway's meter.
        ec2.VpcEndpoint(
            f"{name}-s3",
            vpc_id=self.vpc_id,
            service_name=f"com.amazonaws.{args.region}.s3",
            vpc_endpoint_type="Gateway",
            route_table_ids=[
                t for t in (public_routes, self.private_route_table_id) if t is not None
            ],
            tags=args.tags,
            opts=child,
        )
        self.register_outputs(
            {
                "vpc_id": self.vpc_id,
                "public_subnet_ids": self.public_subnet_ids,
                "private_subnet_ids": self.private_subnet_ids,
            }
        )

    def _tier(self, name: str, *, private: bool) -> tuple[Output[str], dict[str, Output[str]]]:
        child = ResourceOptions(parent=self)
        routes = ec2.RouteTable(name, vpc_id=self.vpc_id, tags=self._args.tags, opts=child)
        subnet_ids = {}
        for zone in self._args.zones:
            subnet_ids[zone] = ec2.Subnet(
                f"{name}-{zone}",
                vpc_id=self.vpc_id,
                availability_zone_id=zone,
                cidr_block=plans.subnet_cidr(zone, private=private),
                tags=self._args.tags,
                opts=child,
            ).id
            ec2.RouteTableAssociation(
                f"{name}-{zone}", subnet_id=subnet_ids[zone], route_table_id=routes.id, opts=child
            )
        return routes.id, subnet_ids
