"""A fleet of pods, as a Pulumi component."""

import pulumi
from pulumi import dynamic

from gpufleet.components.base import FleetComponent
from gpufleet_pods import api

_INPUTS = ("place", "tags", "keys", "env")


class PodProvider(dynamic.ResourceProvider):
    serialize_as_secret_always = False

    def create(self, props):
        pod = api.create(*(props.get(name) for name in _INPUTS))
        return dynamic.CreateResult(pod["id"], {**props, "port": pod["port"]})

    def diff(self, _id, _olds, _news):
        changed = [name for name in _INPUTS if _olds.get(name) != _news.get(name)]
        return dynamic.DiffResult(bool(changed), changed, delete_before_replace=True)

    def read(self, id_, props):
        return dynamic.ReadResult(id_, props) if id_ in api.pods() else dynamic.ReadResult("", {})

    def delete(self, _id, _props):
        api.delete(_id)


class Pod(dynamic.Resource, module="pods", name="Pod"):
    port: pulumi.Output[int]


class PodsFleet(FleetComponent):
    def __init__(self, name, fleet, placement, opts=None):
        super().__init__(name, fleet, placement, opts)
        inputs = {
            "place": placement.model_dump(include={"region", "zone", "machine", "market"}),
            "tags": self.tags,
            "keys": [placement.ssh_key, *fleet.ssh_keys],
            "env": list(fleet.pods.env),
            "port": None,
        }
        pods = [
            Pod(PodProvider(), f"{name}-node-{rank}", dict(inputs), self.child())
            for rank in range(fleet.nodes)
        ]
        here = {"address": "127.0.0.1", "private_address": "127.0.0.1", "user": "root"}
        self.finish([{"id": pod.id, "port": pod.port, **here} for pod in pods])
