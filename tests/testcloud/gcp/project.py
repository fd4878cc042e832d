"""Everything that has been created, by its id."""

import json
import re
from dataclasses import dataclass

from tests.testcloud.gcp.protocol import LINK, Refused, invalid, not_found, region_of

_BUILT_IN_GPUS = {
    "a2-highgpu": "nvidia-tesla-a100",
    "a2-megagpu": "nvidia-tesla-a100",
    "a2-ultragpu": "nvidia-a100-80gb",
    "a3-highgpu": "nvidia-h100-80gb",
    "a3-megagpu": "nvidia-h100-mega-80gb",
    "a3-ultragpu": "nvidia-h200-141gb",
    "a4-highgpu": "nvidia-b200",
    "g2-standard": "nvidia-l4",
}
_G2_GPUS = {"24": 2, "48": 4, "96": 8}


@dataclass(frozen=True)
class Launch:
    """What an instance is, as far as capacity and quota care."""

    region: str
    zone: str
    machine: str
    market: str
    accelerator: str | None
    gpus: int

    @classmethod
    def of(cls, instance):
        zone, machine = (instance[key].rpartition("/")[2] for key in ("zone", "machineType"))
        line, _, size = machine.rpartition("-")
        accelerator, gpus = _BUILT_IN_GPUS.get(line), 0
        if accelerator:
            gpus = int(size[:-1]) if size.endswith("g") else _G2_GPUS.get(size, 1)
        for attached in instance.get("guestAccelerators", []):
            accelerator = attached["acceleratorType"].rpartition("/")[2]
            gpus = attached["acceleratorCount"]
        spot = instance.get("scheduling", {}).get("provisioningModel") == "SPOT"
        region, market = zone.rpartition("-")[0], "spot" if spot else "on-demand"
        return cls(region, zone, machine, market, accelerator, gpus)

    @property
    def series(self):
        return self.machine.partition("-")[0]


class Project:
    def __init__(self):
        self.resources = {}
        self.ending = set()  # the instances that are being deleted

    def get(self, path):
        if path not in self.resources:
            raise not_found(path)
        return self.resources[path]

    def add(self, path, resource):
        self.check_free(path)
        for key, value in (resource.get("labels") or {}).items():
            if not re.fullmatch(r"[a-z][a-z0-9_-]{0,62}=[a-z0-9_-]{0,63}", f"{key}={value}"):
                raise invalid(f"Invalid value for field 'resource.labels': '{key}={value}'")
        self.resources[path] = resource

    def check_free(self, path):
        if path in self.resources:
            raise Refused(409, "alreadyExists", f"The resource '{path}' already exists")

    def check_unused(self, path):
        for other, resource in self.resources.items():
            # Filestore names its network without a link. A template holds on to nothing.
            names = {f"global/networks/{n['network']}" for n in resource.get("networks", [])}
            linked = f'"{LINK}{path}"' in json.dumps(resource | {"users": None})
            uses = linked or path.split("/", 2)[2] in names
            if uses and other != path and "/instanceTemplates/" not in other:
                message = f"The resource '{path}' is already being used by '{other}'"
                raise Refused(400, "resourceInUseByAnotherResource", message)

    def under(self, collection):
        """The resources whose id starts with this pattern and one more name."""
        pattern = re.compile(f"{collection}/[^/]+")
        return {path: item for path, item in self.resources.items() if pattern.fullmatch(path)}

    def with_deleted_accounts_marked(self, policy):
        """As IAM does for those that have been deleted since the policy named them."""
        accounts = self.under("projects/[^/]+/serviceAccounts").values()
        living = {f"serviceAccount:{account['email']}" for account in accounts}
        for binding in policy.get("bindings", []):
            binding["members"] = [
                f"deleted:{m}?uid=1" if m.startswith("serviceAccount:") and m not in living else m
                for m in binding["members"]
            ]
        return policy

    def instances(self):
        return self.under(".*/zones/[^/]+/instances")

    def running(self):
        return {path: i for path, i in self.instances().items() if i["status"] == "RUNNING"}

    def machines(self):
        return sorted(self.instances().keys() - self.ending)

    def leftovers(self):
        disks = (self.resources[path]["disks"][0] for path in self.ending)
        going = {disk["source"].removeprefix(LINK) for disk in disks if disk.get("autoDelete")}
        staying = self.resources.keys() - self.ending - going
        return sorted(f"{region_of(path)} {path.split('/')[-2]} {path}" for path in staying)
