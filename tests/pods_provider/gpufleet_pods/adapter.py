"""What gpufleet asks about pods."""

from gpufleet.clouds.base import Account, Check, Tagged
from gpufleet_pods import api


class PodsAdapter(Account):
    def machine_states(self, region, ids):
        states = {
            id_: "running" if api.process_of(pod) else "preempted"
            for id_, pod in api.pods().items()
        }
        return {id_: states.get(id_, "gone") for id_ in ids}

    def end_machine(self, region, machine_id):
        return api.delete(machine_id)

    def translate(self, diagnostics, offer):
        return None  # there is always room

    def host_keys(self, region, machine_id):
        return (pod["host_key"],) if (pod := api.pods().get(machine_id)) else ()

    def regions(self):
        return ["home"]

    def tagged(self, region):
        return [
            Tagged("pods", kind="machine", id=id_, tags=pod["tags"], **pod["place"])
            for id_, pod in api.pods().items()
            if pod["place"]["region"] == region and api.process_of(pod)
        ]

    def delete(self, resources):
        for resource in resources:
            api.delete(resource.id)

    def end_machines(self, region, tags):
        ours = [pod for pod in self.tagged(region) if tags.items() <= pod.tags.items()]
        self.delete(ours)
        return [pod.id for pod in ours]

    def ending_machines(self, region, tags):
        return []  # a pod ends at once

    def checkup(self, regions):
        return [Check("pods", "ok", f"{len(api.pods())} exist")]
