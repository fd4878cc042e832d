"""Says what the types of Pulumi's GCP provider mean."""

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

from gpufleet.clouds.gcp.labels import as_labels
from gpufleet.clouds.resources import (
    PINGS,
    Inputs,
    ResourceRules,
    Role,
    admits_the_world,
    mappings,
    span,
)

_FORCING = {
    "gcp:compute/firewall:Firewall": "direction",
    "gcp:compute/instance:Instance": """bootDisk description guestAccelerators hostname
        metadataStartupScript reservationAffinity scratchDisks""",
    "gcp:compute/instanceTemplate:InstanceTemplate": """description disks machineType
        networkInterfaces""",
    "gcp:compute/network:Network": "autoCreateSubnetworks description",
    "gcp:compute/resourcePolicy:ResourcePolicy": "description groupPlacementPolicy",
    "gcp:compute/router:Router": "",
    "gcp:compute/routerNat:RouterNat": "router",
    "gcp:compute/subnetwork:Subnetwork": "description ipCidrRange",
    "gcp:filestore/instance:Instance": "fileShares.name kmsKeyName networks protocol tier",
    "gcp:serviceaccount/account:Account": "",
    "gcp:storage/bucket:Bucket": "",
    "gcp:storage/bucketIAMMember:BucketIAMMember": "condition member role",
}


class GcpRules(ResourceRules):
    forcing = _FORCING
    roles: ClassVar[Mapping[Role, str]] = {
        "machine": r"gcp:compute/instance(FromTemplate)?:.*",
        "files": r"gcp:filestore/instance:.*",
        "files' network": r"gcp:compute/network:Network",  # it cannot be deleted under a share
        "bucket": r"gcp:storage/\w+:Bucket(V2)?",
        "placement group": r"gcp:compute/resourcePolicy:.*",
        "network": r"gcp:compute/(sub)?network:.*",
    }

    def open_ports(self, kind: str, inputs: Inputs) -> Iterator[range]:
        if kind == "gcp:compute/firewall:Firewall":
            yield from _opened_by(inputs)

    def is_unencrypted(self, kind: str, inputs: Inputs) -> bool:
        """Returns False, since GCP encrypts everything, whatever it is told."""
        return False

    def has_tag(self, inputs: Inputs, tag: str) -> bool:
        present = {label for labels in mappings(inputs.get("labels")) for label in labels}
        return set(as_labels({tag: ""})) <= present


def _opened_by(rule: Mapping[str, Any]) -> Iterator[range]:
    has_source = any(rule.get(f"source{kind}") for kind in ("Ranges", "Tags", "ServiceAccounts"))
    if rule.get("direction") == "EGRESS" or rule.get("disabled"):
        return
    if admits_the_world(rule) or not has_source:
        for allowed in mappings(rule.get("allows")):
            if allowed.get("protocol") not in PINGS:
                for ports in allowed.get("ports") or ["all"]:
                    first, _, last = str(ports).partition("-")
                    yield span(first, last or first)
