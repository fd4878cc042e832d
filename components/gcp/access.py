"""Declares who may reach the nodes, and what they may reach: firewall rules and service account."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import pulumi
from pulumi import Input, Output, ResourceOptions
from pulumi_gcp import compute, serviceaccount, storage

from gpufleet.clouds.gcp.labels import as_description
from gpufleet.components.gcp import plans
from gpufleet.components.gcp.options import described


@dataclass(frozen=True)
class AccessArgs:
    cloud_name: str
    network_name: Input[str]
    ssh_cidrs: Sequence[Input[str]]
    gcs_read: Sequence[Input[str]] = ()
    gcs_write: Sequence[Input[str]] = ()
    shared_network: bool = False
    """The network has rules of its own, which must not open the nodes."""
    tags: Mapping[str, str] = field(default_factory=dict)


class Access(pulumi.ComponentResource):
    network_tag: Output[str]
    """Puts a machine behind the rules. It is known only once they exist."""
    service_account: Output[str]

    def __init__(self, name: str, args: AccessArgs, opts: ResourceOptions | None = None) -> None:
        super().__init__("gpufleet:gcp:Access", name, None, opts)
        tag, description = args.cloud_name, as_description(args.tags)
        rules: dict[str, dict[str, Any]] = {
            "ssh": {
                "allows": [{"protocol": "tcp", "ports": ["22"]}],
                "source_ranges": [*args.ssh_cidrs],
            },
            "peers": {"allows": [{"protocol": "all"}], "source_tags": [tag]},
        }
        if args.shared_network:
            rules["others"] = {"denies": [{"protocol": "all"}], "source_ranges": ["0.0.0.0/0"]}
        firewalls = [
            compute.Firewall(
                f"{name}-{role}",
                name=f"{args.cloud_name}-{role}",
                network=args.network_name,
                target_tags=[tag],
                priority=plans.DENY_PRIORITY if "denies" in rule else plans.ALLOW_PRIORITY,
                description=description,
                **rule,
                opts=described(self),
            )
            for role, rule in rules.items()
        ]
        self.network_tag = Output.all(*(rule.name for rule in firewalls)).apply(lambda _: tag)
        account = serviceaccount.Account(
            f"{name}-nodes",
            account_id=args.cloud_name,
            description=description,
            opts=described(self),
        )
        self.service_account = account.email
        for label, grant in _grants(args).items():
            storage.BucketIAMMember(
                f"{name}-{label}",
                bucket=grant.apply(lambda known: known.bucket),
                role=grant.apply(lambda known: known.role),
                member=account.member,
                condition=grant.apply(lambda known: _condition(tag, known)),
                opts=ResourceOptions(parent=self),
            )
        self.register_outputs(
            {"network_tag": self.network_tag, "service_account": self.service_account}
        )


def _grants(args: AccessArgs) -> dict[str, Output[plans.Grant]]:
    """Returns the grants by name. One for an output is named by its place among the outputs."""
    read, write = (
        [u for u in urls if isinstance(u, str)] for urls in (args.gcs_read, args.gcs_write)
    )
    grants = {grant.name: _known(grant) for grant in plans.bucket_grants(read, write)}
    for number, url in enumerate(u for u in args.gcs_read if isinstance(u, Output)):
        grants[f"read-output-{number}"] = url.apply(lambda u: plans.bucket_grants([u], [])[0])
    for number, url in enumerate(u for u in args.gcs_write if isinstance(u, Output)):
        grants[f"write-output-{number}"] = url.apply(lambda u: plans.bucket_grants([], [u])[0])
    return grants


def _known(grant: plans.Grant) -> Output[plans.Grant]:
    """Returns the grant as an output. `from_input` would take the tuple apart."""
    return Output.from_input(None).apply(lambda _: grant)


def _condition(title: str, grant: plans.Grant) -> Any:
    return {"title": title, "expression": grant.condition} if grant.condition else None
