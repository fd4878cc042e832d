"""Declares a jump host and Cloud NAT, the ways in and out for private nodes. Both bill hourly."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import pulumi
from pulumi import Input, Output, ResourceOptions
from pulumi_gcp import compute

from gpufleet.clouds.gcp.labels import as_description
from gpufleet.clouds.gcp.machines import IMAGE_FAMILIES
from gpufleet.components.gcp.machine import MachineArgs, instance, reachable_address
from gpufleet.components.gcp.options import described


@dataclass(frozen=True)
class GatewayArgs:
    cloud_name: str
    zone: str
    """The jump host stays in the first zone that it is given."""
    subnet_id: Input[str]
    network_tag: Input[str]
    ssh_keys: Sequence[str]
    nat_for_network: Input[str] | None = None
    machine: str | None = "e2-micro"
    """The jump host's type, or None for no jump host."""
    lifetime_seconds: int | None = None
    tags: Mapping[str, str] = field(default_factory=dict)


class Gateway(pulumi.ComponentResource):
    jump_host: compute.Instance | None = None
    address: Output[str] | None = None

    def __init__(self, name: str, args: GatewayArgs, opts: ResourceOptions | None = None) -> None:
        super().__init__("gpufleet:gcp:Gateway", name, None, opts)
        if args.machine:
            self.jump_host = self._jump_host(name, args.machine, args)
            self.address = reachable_address(self.jump_host)
        if args.nat_for_network is not None:
            self._nat(name, args.nat_for_network, args)
        self.register_outputs({"address": self.address})

    def _jump_host(self, name: str, machine: str, args: GatewayArgs) -> compute.Instance:
        host = MachineArgs(
            machine,
            args.zone,
            IMAGE_FAMILIES["cpu"],
            args.subnet_id,
            args.network_tag,
            args.ssh_keys,
            lifetime_seconds=args.lifetime_seconds,
            disk_gib=10,
            tags=args.tags,
        )
        return instance(f"{name}-jump", host, ResourceOptions(parent=self, ignore_changes=["zone"]))

    def _nat(self, name: str, network: Input[str], args: GatewayArgs) -> None:
        region = args.zone.rpartition("-")[0]
        router = compute.Router(
            f"{name}-router",
            name=args.cloud_name,
            network=network,
            region=region,
            description=as_description(args.tags),
            opts=described(self),
        )
        compute.RouterNat(
            f"{name}-nat",
            name=args.cloud_name,
            router=router.name,
            region=region,
            nat_ip_allocate_option="AUTO_ONLY",
            source_subnetwork_ip_ranges_to_nat="ALL_SUBNETWORKS_ALL_IP_RANGES",
            # The default of 64 ports a machine throttles parallel downloads.
            enable_dynamic_port_allocation=True,
            enable_endpoint_independent_mapping=False,
            opts=ResourceOptions(parent=self),
        )
