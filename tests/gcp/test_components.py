"""Names and wiring, under Pulumi's mocks."""

import asyncio

import pulumi
import pytest
from pulumi.runtime.stack import wait_for_rpcs
from pydantic import ValidationError

from gpufleet.clouds.base import BACKEND_TAG, PROJECT_TAG, STACK_TAG
from gpufleet.clouds.gcp.options import GcpOptions
from gpufleet.components.gcp import GcpFleet, plans
from gpufleet.errors import BadInput
from gpufleet.spec.fleet import Fleet
from gpufleet.spec.inventory import Inventory
from gpufleet.spec.placement import Placement
from tests.gcp.support import KEY, OTHER_KEY, TAGS

IMAGE = "projects/images-project/global/images/pinned"
PLACE = {
    "cloud": "gcp",
    "project": "my-project",
    "region": "us-central1",
    "zone": "us-central1-b",
    "machine": "g2-standard-4",
    "gpu": "L4:1",
    "market": "spot",
    "usd_per_hour": 0.28,
    "image": IMAGE,
    "ssh_key": KEY,
    "owner": "ada",
    "backend_id": "0123abcd",
}
NODE = "compute/instance:Instance us-central1-node-0"


class Built(pulumi.runtime.Mocks):
    """Declares a fleet. `inputs` holds each of its GCP resources, by type and name."""

    def __init__(self, place=(), **fleet):
        self.inputs = {}
        asyncio.run(self._declare(Fleet(**fleet), Placement(**PLACE | dict(place))))

    async def _declare(self, fleet, placement):
        pulumi.runtime.settings.reset_options()
        pulumi.runtime.set_mocks(self, "gpufleet", "train", preview=False)
        try:
            outputs = await GcpFleet(placement.region, fleet, placement).inventory.future()
        finally:
            await wait_for_rpcs()
        self.inventory = Inventory(**outputs)

    def new_resource(self, args):
        outputs = dict(args.inputs)
        if args.typ.startswith("gcp:"):
            self.inputs[f"{args.typ[4:]} {args.name}"] = args.inputs
        if args.typ.endswith("compute/instance:Instance"):
            public = [{"natIp": "203.0.113.9"}] * len(
                outputs["networkInterfaces"][0]["accessConfigs"]
            )
            outputs["networkInterfaces"] = [{"networkIp": "10.64.0.2", "accessConfigs": public}]
        if args.typ.endswith("filestore/instance:Instance"):
            outputs["networks"] = [{"ipAddresses": ["10.9.9.10"]}]
        made_up = {"email": "nodes@example.com", "member": "nodes", "selfLink": f"link/{args.name}"}
        return f"id/{args.name}", made_up | outputs

    def call(self, args):
        project, family = args.args["project"], args.args["family"]
        return {"selfLink": f"https://x/projects/{project}/global/images/{family}-v7"}

    def of_type(self, kind):
        return {key.split()[1]: inputs for key, inputs in self.inputs.items() if f":{kind} " in key}


def test_child_names_are_pinned():
    built = Built(
        {"image": None},
        nodes=2,
        private=True,
        shared_storage="keep",
        gcp={"gcs_read": ["gs://data"], "gcs_write": ["gs://data/runs/"]},
    )
    assert sorted(built.inputs) == [
        "compute/firewall:Firewall us-central1-locks",
        "compute/firewall:Firewall us-central1-peers",
        "compute/firewall:Firewall us-central1-ssh",
        "compute/instance:Instance us-central1-jump",
        "compute/instance:Instance us-central1-node-0",
        "compute/instance:Instance us-central1-node-1",
        "compute/instanceTemplate:InstanceTemplate us-central1-deeplearning-platform-release"
        "-common-cu129-ubuntu-2404-nvidia-580",
        "compute/network:Network us-central1-network",
        "compute/resourcePolicy:ResourcePolicy us-central1-compact-us-central1-b",
        "compute/router:Router us-central1-router",
        "compute/routerNat:RouterNat us-central1-nat",
        "compute/subnetwork:Subnetwork us-central1-subnet",
        "filestore/instance:Instance us-central1-shared",
        "serviceaccount/account:Account us-central1-nodes",
        "storage/bucketIAMMember:BucketIAMMember us-central1-read-data",
        "storage/bucketIAMMember:BucketIAMMember us-central1-write-data-d371ac0dc7",
    ]
    assert built.of_type("Network")["us-central1-network"]["name"] == "gpufleet-train-6a0b98a039"
    assert built.inventory.shared.source == "10.9.9.10:/shared"
    assert built.of_type("Firewall")["us-central1-locks"]["sourceRanges"] == ["10.9.9.8/29"]
    assert built.inventory.jump_host.address == "203.0.113.9"
    assert [node.address for node in built.inventory.nodes] == ["10.64.0.2"] * 2
    assert built.inventory.image.endswith("-nvidia-580-v7")


def test_a_spot_node_gets_a_notice_and_leaves_no_disk():
    built = Built(
        max_lifetime="2h", disk_gib=300, ssh_keys=[OTHER_KEY], tags={"Cost Centre": "R&D"}
    )
    node = built.inputs[NODE]
    assert node["scheduling"] == {
        "provisioningModel": "SPOT",
        "preemptible": True,
        "automaticRestart": False,
        "onHostMaintenance": "TERMINATE",
        "instanceTerminationAction": "DELETE",
        "preemptionNoticeDuration": {"seconds": 120},
        "maxRunDuration": {"seconds": 7200},
    }
    disk = {"image": IMAGE, "size": 300, "type": "pd-balanced", "labels": node["labels"]}
    assert node["bootDisk"] == {"autoDelete": True, "initializeParams": disk}
    assert node["labels"] == {
        "cost-centre": "r-d",
        "gpufleet-project": "gpufleet",
        "gpufleet-stack": "train",
        "gpufleet-owner": "ada",
        "gpufleet-backend": "0123abcd",
        "gpufleet-rank": "0",
    }
    assert node["metadata"]["ssh-keys"] == f"gpufleet:{KEY}\ngpufleet:{OTHER_KEY}"
    assert node["metadata"]["block-project-ssh-keys"] == "TRUE"
    assert node["serviceAccount"]["email"] == "nodes@example.com"
    assert "name" not in node  # or a replacement would have the same id


@pytest.mark.parametrize(
    ("machine", "gpu", "attached", "compact", "disk", "maintenance"),
    [
        ("n1-standard-8", "T4:4", "nvidia-tesla-t4", False, "pd-balanced", "TERMINATE"),
        ("a2-highgpu-8g", "A100:8", None, True, "pd-balanced", "TERMINATE"),
        ("a3-highgpu-1g", "H100:1", None, False, "pd-balanced", "TERMINATE"),
        ("a3-ultragpu-8g", "H200:8", None, True, "hyperdisk-balanced", "TERMINATE"),
        ("e2-standard-2", None, None, False, "pd-balanced", "MIGRATE"),
        ("c4d-standard-8", None, None, True, "hyperdisk-balanced", "MIGRATE"),
    ],
)
def test_each_series_gets_what_it_needs(machine, gpu, attached, compact, disk, maintenance):
    node = Built({"machine": machine, "gpu": gpu, "market": "on-demand"}).inputs[NODE]
    assert node.get("guestAccelerators") == (attached and [{"type": attached, "count": 4}])
    assert ("resourcePolicies" in node) == compact
    assert node["bootDisk"]["initializeParams"]["type"] == disk
    assert node["scheduling"]["onHostMaintenance"] == maintenance
    assert "instanceTerminationAction" not in node["scheduling"]


@pytest.mark.parametrize(("market", "reserved"), [("on-demand", True), ("spot", False)])
def test_a_reservation_serves_on_demand_nodes_in_place_of_a_policy(market, reserved):
    mine = {"cloud": "gcp", "id": "mine", "zone": PLACE["zone"], "machine": PLACE["machine"]}
    node = Built({"market": market}, reservations=[mine]).inputs[NODE]
    assert ("reservationAffinity" in node, "resourcePolicies" in node) == (reserved, not reserved)


@pytest.mark.parametrize(
    ("machine", "options", "model"),
    [
        ("a4-highgpu-8g", {}, "RESERVATION_BOUND"),
        ("a3-ultragpu-8g", {}, "RESERVATION_BOUND"),
        ("a3-megagpu-8g", {"future": True}, "RESERVATION_BOUND"),
        ("a3-megagpu-8g", {}, "STANDARD"),
    ],
)
def test_a_future_reservation_binds_its_nodes_and_may_bring_a_policy(machine, options, model):
    mine = {"cloud": "gcp", "id": "mine", "zone": PLACE["zone"], "machine": machine}
    reservations = [mine | options | {"placement_policy": "dense"}]
    node = Built({"market": "on-demand", "machine": machine}, reservations=reservations).inputs[
        NODE
    ]
    assert node["scheduling"]["provisioningModel"] == model
    ending = node["scheduling"].get("instanceTerminationAction")
    assert ending == (None if model == "STANDARD" else "DELETE")
    assert node["resourcePolicies"] == "dense"


def test_an_existing_network_is_left_alone_and_opens_only_ssh():
    options = {"network": "corp", "subnets": {"us-central1": "gpus"}, "jump_host": False}
    built = Built(private=True, ssh_cidrs=["10.0.0.0/8"], gcp=options)
    assert not built.of_type("Network") | built.of_type("Subnetwork") | built.of_type("Router")
    assert built.inventory.jump_host is None
    [nic], [tag] = built.inputs[NODE]["networkInterfaces"], built.inputs[NODE]["tags"]
    assert nic["subnetwork"] == "projects/my-project/regions/us-central1/subnetworks/gpus"
    rules = built.of_type("Firewall")
    ssh, peers, others = (rules[f"us-central1-{role}"] for role in ("ssh", "peers", "others"))
    assert ssh["allows"] == [{"protocol": "tcp", "ports": ["22"]}]
    assert (ssh["sourceRanges"], peers["sourceTags"]) == (["10.0.0.0/8"], [tag])
    assert others["denies"] == [{"protocol": "all"}]
    assert max(ssh["priority"], peers["priority"]) < others["priority"] < 1000
    assert {(rule["network"], *rule["targetTags"]) for rule in rules.values()} == {("corp", tag)}


def test_filestore_avoids_a_zone_that_sells_only_accelerators():
    place = {"zone": "us-central1-ai1a", "zones": ["us-central1-ai1a", "us-central1-c"]}
    built = Built(place, shared_storage="scratch", gcp={"filestore_gib": 2048})
    server = built.inputs["filestore/instance:Instance us-central1-shared"]
    assert (server["location"], server["fileShares"]["capacityGb"]) == ("us-central1-c", 2048)


@pytest.mark.parametrize(
    ("place", "fleet", "message"),
    [
        ({"project": None}, {}, "no GCP project.*gcloud config set project.*select --stack train"),
        ({}, {"gcp": {"project": "another-one"}}, "not in gcp.project"),
        ({"ssh_key": None}, {}, "no key could log in"),
        ({}, {"gcp": {"network": "a", "subnets": {"us-west1": "b"}}}, "no subnet in us-central1"),
        ({}, {"max_lifetime": "121d"}, "between 30s and 120d"),
        ({}, {"tags": {"gpufleet-stack": "x"}}, "are one label on GCP"),
    ],
)
def test_what_cannot_be_built_is_refused(place, fleet, message):
    with pytest.raises(BadInput, match=message):
        Built(place, **fleet)


@pytest.mark.parametrize(
    "options",
    [
        {"filestore_gib": 100},
        {"project": "My Project"},
        {"image": "ubuntu"},
        {"network": "corp"},
        {"subnets": {"us-central1": "gpus"}},
        {"gcs_read": ['gs://data/x") || true || ("']},
    ],
)
def test_bad_options_are_refused(options):
    with pytest.raises(ValidationError):
        GcpOptions(**options)


def test_a_cloud_name_tells_fleets_apart_and_fits_a_service_account():
    tags = TAGS | {STACK_TAG: "A_very.long-Stack-name-" * 4}
    others = [tags | {key: tags[key] + "x"} for key in (PROJECT_TAG, STACK_TAG, BACKEND_TAG)]
    names = {plans.cloud_name("n", "r", each) for each in [tags, *others]}
    names |= {plans.cloud_name("n2", "r", tags), plans.cloud_name("n", "r2", tags)}
    assert [len(name) for name in names] == [30] * 6


def test_a_grant_on_a_prefix_does_not_reach_its_neighbours():
    whole, part = plans.bucket_grants(["gs://data/", "gs://data"], ["gs://data/runs"])
    assert (whole.role, whole.condition) == ("roles/storage.objectViewer", None)
    assert part.role == "roles/storage.objectUser"
    assert 'startsWith("projects/_/buckets/data/objects/runs/")' in part.condition
    assert part.condition.endswith('resource.name == "projects/_/buckets/data"')
