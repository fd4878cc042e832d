"""Declares a Filestore share that every zone of the fleet can mount."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import pulumi
from pulumi import Input, Output, ResourceOptions
from pulumi_gcp import compute, filestore

from gpufleet.clouds.gcp.labels import as_description, as_labels
from gpufleet.clouds.gcp.options import MIN_FILESTORE_GIB
from gpufleet.components.gcp import plans
from gpufleet.components.gcp.options import described

_SHARE = "shared"


@dataclass(frozen=True)
class SharedStorageArgs:
    cloud_name: str
    zone: str
    """The share stays in the first zone that it is given: moving it would lose its files."""
    network_name: Input[str]
    client_network_tag: Input[str]
    capacity_gib: int = MIN_FILESTORE_GIB
    tags: Mapping[str, str] = field(default_factory=dict)
    keep: bool = False
    """A destroy leaves the files in the cloud."""


class SharedStorage(pulumi.ComponentResource):
    source: Output[str]
    """An NFS version 3 export."""

    def __init__(
        self, name: str, args: SharedStorageArgs, opts: ResourceOptions | None = None
    ) -> None:
        super().__init__("gpufleet:gcp:SharedStorage", name, None, opts)
        server = filestore.Instance(
            f"{name}-shared",
            name=args.cloud_name,
            location=args.zone,
            tier="BASIC_HDD",
            file_shares={"name": _SHARE, "capacity_gb": args.capacity_gib},
            networks=[{"network": args.network_name, "modes": ["MODE_IPV4"]}],
            labels=as_labels(args.tags),
            opts=ResourceOptions(
                parent=self, ignore_changes=["location"], retain_on_delete=args.keep
            ),
        )
        address = server.networks[0].ip_addresses[0]
        # To grant a file lock, the server calls the node back on a port that the node picks.
        compute.Firewall(
            f"{name}-locks",
            name=f"{args.cloud_name}-locks",
            network=args.network_name,
            allows=[{"protocol": "tcp"}],
            source_ranges=[address.apply(plans.filestore_block)],
            target_tags=[args.client_network_tag],
            priority=plans.ALLOW_PRIORITY,
            description=as_description(args.tags),
            opts=described(self),
        )
        self.source = Output.concat(address, f":/{_SHARE}")
        self.register_outputs({"source": self.source})
