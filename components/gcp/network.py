"""Declares a VPC network with one subnet, which spans every zone of its region."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import pulumi
from pulumi import Output, ResourceOptions
from pulumi_gcp import compute

from gpufleet.clouds.gcp.labels import as_description
from gpufleet.components.gcp import plans
from gpufleet.components.gcp.options import described


@dataclass(frozen=True)
class NetworkArgs:
    cloud_name: str
    """Unique in the project: see `plans.cloud_name`."""
    region: str
    tags: Mapping[str, str] = field(default_factory=dict)
    keep: bool = False
    """A destroy leaves the network, which cannot be deleted under a kept Filestore share."""


class Network(pulumi.ComponentResource):
    network_name: Output[str]
    subnet_id: Output[str]

    def __init__(self, name: str, args: NetworkArgs, opts: ResourceOptions | None = None) -> None:
        super().__init__("gpufleet:gcp:Network", name, None, opts)
        network = compute.Network(
            f"{name}-network",
            name=args.cloud_name,
            auto_create_subnetworks=False,
            description=as_description(args.tags),
            opts=described(self).merge(ResourceOptions(retain_on_delete=args.keep)),
        )
        self.network_name = network.name
        self.subnet_id = compute.Subnetwork(
            f"{name}-subnet",
            name=args.cloud_name,
            network=network.id,
            region=args.region,
            ip_cidr_range=plans.SUBNET_CIDR,
            # Free, and it keeps checkpoints and data off the NAT gateway's meter.
            private_ip_google_access=True,
            description=as_description(args.tags),
            opts=described(self),
        ).id
        self.register_outputs({"network_name": self.network_name, "subnet_id": self.subnet_id})
