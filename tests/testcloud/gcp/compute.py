"""Compute Engine: what all of its resources have in common, and its places and images."""

import itertools
import re
from datetime import UTC, datetime
from functools import partial

from tests.testcloud.gcp.protocol import (
    LINK,
    PROJECT,
    ZONES,
    OperationFailed,
    invalid,
    not_found,
    page,
)

COLLECTIONS = {
    "addresses": "address",
    "disks": "disk",
    "firewalls": "firewall",
    "instanceTemplates": "instanceTemplate",
    "instances": "instance",
    "networks": "network",
    "resourcePolicies": "resourcePolicy",
    "routers": "router",
    "subnetworks": "subnetwork",
}
_DEFAULTS = {
    "networks": {
        "routingConfig": {"routingMode": "REGIONAL"},
        "networkFirewallPolicyEnforcementOrder": "AFTER_CLASSIC_FIREWALL",
    },
    "subnetworks": {"purpose": "PRIVATE", "stackType": "IPV4_ONLY"},
    "firewalls": {"direction": "INGRESS", "priority": 1000},
    "disks": {"status": "READY"},
}
_IMAGE_FAMILIES = {
    "ubuntu-os-cloud": "ubuntu-2404-lts-amd64",
    "deeplearning-platform-release": "common-cu129-ubuntu-2404-nvidia-580",
    PROJECT: "custom",
}


class Compute:
    """The methods `get`, `list`, `insert`, `patch` and `delete` serve any of COLLECTIONS."""

    def __init__(self, project, account):
        self._project, self._account = project, account
        self._numbers = itertools.count(1000)
        self._operations = {}
        self._unfinished = {}
        self._newest_image = 1

    def get(self, request):
        """By name or by number."""
        collection, _, key = request.path.rpartition("/")
        numbered = (item for item in self._project.under(collection).values() if item["id"] == key)
        return next(numbered, None) or self._project.get(request.path)

    def list(self, request):
        kind = COLLECTIONS[request.path.rpartition("/")[2]]
        return _listing(request, kind, self._project.under(request.path).values())

    def insert(self, request):
        path = f"{request.path}/{request.body['name']}"
        if "network" in request.body:
            request.body["network"] = self.link_to(request.body["network"])
        self._project.add(path, self.stamped(path, request.body))
        return self.operation("insert", path)

    def patch(self, request):
        self._project.get(request.path).update(request.body)
        return self.operation("patch", request.path)

    def delete(self, request):
        """It takes effect when its operation is first asked about, so a client has to wait.

        The provider is spared that, since it would sleep for seconds between questions.
        """
        self._project.get(request.path)
        self._project.check_unused(request.path)
        remove = partial(self._project.resources.pop, request.path, None)
        operation = self.operation("delete", request.path)
        if request.from_provider:
            remove()
        else:
            operation["status"] = "RUNNING"
            self._unfinished[operation["name"]] = remove
        return operation

    def link_to(self, reference):
        """The full link of a resource that has to exist."""
        path = reference[reference.index("projects/") :]
        self._project.get(path)
        return LINK + path

    def stamped(self, path, fields):
        """A new resource, with what the API adds to each."""
        *scope, collection, name = path.split("/")
        place = {scope[2][:-1]: LINK + "/".join(scope)} if len(scope) == 4 else {}
        return {
            **_DEFAULTS.get(collection, {}),
            **fields,
            **place,
            "kind": f"compute#{COLLECTIONS[collection]}",
            "id": str(next(self._numbers)),
            "name": name,
            "selfLink": LINK + path,
            "creationTimestamp": datetime.now(UTC).isoformat(),
        }

    def operation(self, kind, target, failure: OperationFailed | None = None):
        scope, name = target.rsplit("/", 2)[0], f"operation-{next(self._numbers)}"
        operation = {
            "kind": "compute#operation",
            "name": name,
            "operationType": kind,
            "status": "DONE",
            "targetId": self._project.resources.get(target, {}).get("id", "0"),
            "targetLink": LINK + target,
            "selfLink": f"{LINK}{scope}/operations/{name}",
        }
        if place := re.search(r"/(zone|region)s/", scope):  # the provider asks there
            operation[place[1]] = LINK + scope
        if failure:
            operation["httpErrorStatusCode"] = failure.status
            operation["error"] = {"errors": [{"code": failure.code, "message": str(failure)}]}
        self._operations[f"{scope}/operations/{name}"] = operation
        return operation

    def get_operation(self, request):
        if not (operation := self._operations.get(request.path)):
            raise not_found(request.path)
        if finish := self._unfinished.pop(operation["name"], None):
            finish()
            operation["status"] = "DONE"
        return operation

    compute_zoneOperations_get = compute_regionOperations_get = get_operation  # noqa: N815
    compute_globalOperations_get = get_operation  # noqa: N815

    def compute_zoneOperations_list(self, request):  # noqa: N802
        here = [op for path, op in self._operations.items() if path.startswith(request.path)]
        return _listing(request, "operation", here)

    def compute_projects_get(self, request):
        return {"name": PROJECT, "quotas": self._account.quotas(None)}

    def compute_regions_list(self, request):
        return _listing(request, "region", map(self._region, ZONES))

    def compute_regions_get(self, request):
        return self._region(request.path.rpartition("/")[2])

    def compute_zones_get(self, request):
        zone = request.path.rpartition("/")[2]
        region = f"{LINK}projects/{PROJECT}/regions/{zone.rpartition('-')[0]}"
        return {"name": zone, "region": region, "selfLink": LINK + request.path, "status": "UP"}

    def _region(self, name):
        zones = [f"{LINK}projects/{PROJECT}/zones/{zone}" for zone in ZONES[name]]
        return {"name": name, "status": "UP", "zones": zones, "quotas": self._account.quotas(name)}

    def publish_image(self):
        self._newest_image += 1

    def image(self, reference):
        path = reference[reference.index("projects/") :]
        owner, name = path.split("/")[1], path.partition("/images/")[2]
        family = _IMAGE_FAMILIES.get(owner)
        names = [f"{family}-v{number + 1}" for number in range(self._newest_image)]
        if name not in (f"family/{family}", *names):
            raise not_found(path)
        name = name if name in names else names[-1]
        link = f"{LINK}projects/{owner}/global/images/{name}"
        image = {"name": name, "family": family, "status": "READY", "selfLink": link}
        return image | {"diskSizeGb": "100" if owner.startswith("deeplearning") else "10"}

    def compute_images_get(self, request):
        return self.image(request.path)

    compute_images_getFromFamily = compute_images_get  # noqa: N815


def _listing(request, kind, items):
    wanted = [item for item in items if _matches(item, request.query.get("filter"))]
    return {"kind": f"compute#{kind}List", **page(request, "items", wanted)}


def _matches(item, expression):
    if not expression:
        return True
    if both := re.fullmatch(r"\((.*)\) \((.*)\)", expression):
        return all(_matches(item, each) for each in both.groups())
    if label := re.fullmatch(r"labels\.([\w-]+):\*", expression):
        return label[1] in item.get("labels", {})
    if test := re.fullmatch(r'(\w+) (eq|=) "(.*)"', expression):
        pattern = test[3] if test[2] == "eq" else re.escape(test[3])
        return bool(re.fullmatch(pattern, item.get(test[1], "")))
    raise invalid(f"The test cloud does not know the filter {expression}")
