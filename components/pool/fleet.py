"""Declares a fleet of the user's own machines: one lease for each node."""

import pulumi
from pulumi import dynamic

from gpufleet.clouds import pool
from gpufleet.components.base import FleetComponent
from gpufleet.components.pool.provider import LeaseProvider
from gpufleet.errors import BadInput
from gpufleet.spec.fleet import Fleet
from gpufleet.spec.placement import Placement


class Lease(dynamic.Resource, module="gpufleet", name="Lease"):
    host_name: pulumi.Output[str]

    def __init__(
        self, name: str, node: str, host: str, holder: str, opts: pulumi.ResourceOptions
    ) -> None:
        props = {"node": node, "host": host, "holder": holder, "host_name": None}
        super().__init__(LeaseProvider(), name, props, opts)


class PoolFleet(FleetComponent):
    def __init__(
        self,
        name: str,
        fleet: Fleet,
        placement: Placement,
        opts: pulumi.ResourceOptions | None = None,
    ) -> None:
        project, stack = pulumi.get_project(), pulumi.get_stack()
        machines = {machine.host: machine for machine in fleet.pool}
        fits = len(placement.hosts) == fleet.nodes and machines.keys() >= set(placement.hosts)
        if not fits or not placement.backend_id:
            raise BadInput(
                f"the placement no longer fits the pool; run: gpufleet select -s {stack}"
            )
        super().__init__(name, fleet, placement, opts)
        holder = f"{placement.owner} for {project}/{stack}"
        nodes = []
        for rank, host in enumerate(placement.hosts):
            node = pool.node_id(placement.backend_id, project, stack, rank, host)
            lease = Lease(f"{name}-node-{rank}", node, host, holder, self.child())
            nodes.append(
                {
                    "id": lease.id,
                    "address": host,
                    "private_address": machines[host].private_address or lease.host_name,
                    "folder": pool.folder_of(node),
                }
            )
        self.finish(nodes)
