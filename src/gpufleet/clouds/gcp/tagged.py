"""Finds what carries gpufleet's tags in a project."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from gpufleet.clouds.base import ENDED, SHARED_FILES, CloudError, Tagged
from gpufleet.clouds.gcp import instances, labels, machines
from gpufleet.clouds.gcp.api import Api, Json, Refused, last_part, reading, resource_path
from gpufleet.clouds.gcp.hardware import built_in_gpu
from gpufleet.clouds.gcp.provider import Gcp
from gpufleet.market.rates import HOURS_PER_MONTH
from gpufleet.parallel import each

GLOBAL = "global"
MACHINE, DISK, NAT = "machine", "disk", "NAT gateway"
ROUTER, SUBNET, PLACEMENT = "router", "subnet", "placement policy"
NETWORK, FIREWALL, TEMPLATE, ACCOUNT = "network", "firewall rule", "template", "service account"

_GLOBAL_KINDS = {"networks": NETWORK, "firewalls": FIREWALL, "instanceTemplates": TEMPLATE}
_REGIONAL_KINDS = {"subnetworks": SUBNET, "resourcePolicies": PLACEMENT}
_LABELLED = "labels.gpufleet-stack:*"

_Search = Callable[[], Iterator[Tagged]]


def zones_of(api: Api, project: str, region: str) -> list[str]:
    with reading("compute"):
        links = api.get("compute", f"projects/{project}/regions/{region}")["zones"]
        return sorted(map(last_part, links))


class Finder:
    """Searches one region, or `global`. Any unreadable answer fails the whole search."""

    def __init__(self, api: Api, project: str, region: str) -> None:
        self._api, self._project, self._region = api, project, region
        self._rates = Gcp.rates

    def everything(self) -> list[Tagged]:
        if self._region == GLOBAL:
            return _run([self._accounts, *self._plain_searches("global", _GLOBAL_KINDS)])
        zones = zones_of(self._api, self._project, self._region)
        return _run(
            [
                *(partial(find, zone) for zone in zones for find in (self._machines, self._disks)),
                self._shared_files,
                self._routers,
                *self._plain_searches(f"regions/{self._region}", _REGIONAL_KINDS),
            ]
        )

    def machines(self) -> list[Tagged]:
        zones = zones_of(self._api, self._project, self._region)
        return _run([partial(self._machines, zone) for zone in zones])

    def _plain_searches(self, scope: str, kinds: dict[str, str]) -> list[_Search]:
        def search(collection: str, kind: str) -> Iterator[Tagged]:
            return (found for found, _ in self._ours(f"{scope}/{collection}", kind))

        return [partial(search, collection, kind) for collection, kind in kinds.items()]

    def _machines(self, zone: str) -> Iterator[Tagged]:
        """Yields our machines in a zone, stopped ones too, since their disks bill."""
        for found, item in self._ours(f"zones/{zone}/instances", MACHINE, filter=_LABELLED):
            disk_gib = sum(int(d.get("diskSizeGb", 0)) for d in item["disks"] if d.get("boot"))
            found = replace(found, zone=zone, usd_per_hour=self._disk_usd(disk_gib))
            yield found if instances.state_of(item) in ENDED else self._billing(found, item)

    def _billing(self, found: Tagged, instance: Json) -> Tagged:
        machine = last_part(instance["machineType"])
        attached = (
            machines.attached_gpu(last_part(gpus["acceleratorType"]), gpus["acceleratorCount"])
            for gpus in instance.get("guestAccelerators", [])
        )
        addresses = sum(len(nic.get("accessConfigs", [])) for nic in instance["networkInterfaces"])
        spot = instance.get("scheduling", {}).get("provisioningModel") == "SPOT"
        return replace(
            found,
            usd_per_hour=found.usd_per_hour + addresses * self._rates.address_hour,
            machine=machine,
            gpu=built_in_gpu(machine) or next(attached, None),
            market="spot" if spot else "on-demand",
        )

    def _disks(self, zone: str) -> Iterator[Tagged]:
        for found, item in self._ours(f"zones/{zone}/disks", DISK, filter=_LABELLED):
            # A new machine's disk has no user while it is being made.
            if not item.get("users") and item.get("status") not in ("CREATING", "DELETING"):
                yield replace(found, zone=zone, usd_per_hour=self._disk_usd(int(item["sizeGb"])))

    def _routers(self) -> Iterator[Tagged]:
        for router, item in self._ours(f"regions/{self._region}/routers", ROUTER):
            yield router
            for nat in item.get("nats", []):
                nat_id = "/".join([self._project, self._region, item["name"], nat["name"]])
                yield replace(router, kind=NAT, id=nat_id, usd_per_hour=self._rates.nat_hour)

    def _shared_files(self) -> Iterator[Tagged]:
        for page in self._pages_if_on("file", "locations/-/instances"):
            if silent := [place for place in page.get("unreachable", []) if self._holds(place)]:
                raise CloudError(f"GCP file: no answer from {silent[0]}")
            for item in page.get("instances", []):
                zone = item["name"].split("/")[3]
                if self._holds(zone) and (found := self._tagged(item, SHARED_FILES, item["name"])):
                    gib = sum(int(share["capacityGb"]) for share in item["fileShares"])
                    usd = gib * self._rates.shared_gib_month / HOURS_PER_MONTH
                    yield replace(found, zone=zone, usd_per_hour=usd)

    def _accounts(self) -> Iterator[Tagged]:
        for page in self._pages_if_on("iam", "serviceAccounts"):
            for item in page.get("accounts", []):
                if found := self._tagged(item, ACCOUNT, item["name"]):
                    yield found

    def _ours(self, path: str, kind: str, **query: Any) -> Iterator[tuple[Tagged, Json]]:
        for item in self._api.compute_list(f"projects/{self._project}/{path}", **query):
            if found := self._tagged(item, kind, resource_path(item["selfLink"])):
                yield found, item

    def _tagged(self, item: Json, kind: str, resource_id: str) -> Tagged | None:
        tags = labels.tags_in(item.get("labels", {}), item.get("description", ""))
        return Tagged("gcp", self._region, kind, resource_id, tags) if tags else None

    def _pages_if_on(self, service: str, path: str) -> list[Json]:
        """Returns a list's pages, or none if its API is off.

        A project that never turned an API on has nothing in it.
        """
        try:
            return list(self._api.pages(service, f"projects/{self._project}/{path}", pageSize=100))
        except Refused as error:
            if error.api_is_off:
                return []
            raise

    def _holds(self, location: str) -> bool:
        return f"{last_part(location)}-".startswith(f"{self._region}-")

    def _disk_usd(self, gib: int) -> float:
        return gib * self._rates.disk_gib_month / HOURS_PER_MONTH


def _run(searches: list[_Search]) -> list[Tagged]:
    with reading("listing"):
        return [found for batch in each(lambda search: list(search()), searches) for found in batch]
