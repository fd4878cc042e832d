"""Machines' states, and finding and deleting by tag."""

import os
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest

from gpufleet.clouds.base import BACKEND_TAG, STACK_TAG, CloudError
from gpufleet.clouds.gcp import labels, self_deletion
from gpufleet.clouds.gcp.api import Api, Refused
from gpufleet.clouds.gcp.machines import IMAGE_FAMILIES
from gpufleet.control import transfers
from gpufleet.spec.inventory import Inventory
from gpufleet.spec.job import Job
from gpufleet.spec.terms import Gpu
from tests.gcp.support import TAGS, everything
from tests.testcloud.gcp import metadata

PROJECT, REGION = "projects/test-project", "us-central1"
ZONE = f"{PROJECT}/zones/{REGION}-a"
SUBNET = f"{PROJECT}/regions/{REGION}/subnetworks/net"
LIST = "compute.instances.list"
ON_DEMAND = {"onHostMaintenance": "TERMINATE"}


def insert(collection, **body):
    Api().call("POST", "compute", collection, body)
    return f"{collection}/{body['name']}"


def launch(name, tags=TAGS, keep_disk=False, **more):
    marks = labels.as_labels(tags)
    disk = {
        "sourceImage": f"{PROJECT}/global/images/custom-v1",
        "diskSizeGb": "730",
        "diskType": "pd-balanced",
        "labels": marks,
    }
    body = {
        "machineType": "n1-standard-4",
        "labels": marks,
        "disks": [{"boot": True, "autoDelete": not keep_disk, "initializeParams": disk}],
        "networkInterfaces": [{"subnetwork": SUBNET, "accessConfigs": [{}]}],
        "guestAccelerators": [{"acceleratorType": "nvidia-tesla-t4", "acceleratorCount": 2}],
        "metadata": {"items": [{"key": "enable-guest-attributes", "value": "TRUE"}]},
        "scheduling": {
            "provisioningModel": "SPOT",
            "automaticRestart": False,
            "onHostMaintenance": "TERMINATE",
            "instanceTerminationAction": "DELETE",
        },
    }
    return insert(f"{ZONE}/instances", name=name, **body | more)


@pytest.fixture(autouse=True)
def network(api):
    mark = {"name": "net", "description": labels.as_description(TAGS)}
    link = insert(f"{PROJECT}/global/networks", **mark)
    insert(SUBNET.rpartition("/")[0], **mark, network=link, ipCidrRange="10.0.0.0/24")


def test_states_come_from_every_page(api, gcp):
    ids = [launch(f"node-{rank}") for rank in range(7)]
    api.instances.preempt(ids[0])
    api.instances.stop(ids[1])
    api.project.get(ids[2])["status"] = "STAGING"
    api.project.get(ids[3])["status"] = "REPAIRING"
    states = gcp.machine_states(REGION, [*ids, f"{ZONE}/instances/node"])
    assert list(states.values()) == [
        *["preempted", "stopped", "starting", "unknown"],
        *["running"] * 3,
        "gone",
    ]


@pytest.mark.parametrize("fault", ["empty", "hollow", "malformed", "html", "rateLimitExceeded"])
def test_a_bad_reply_never_means_gone(api, gcp, fault):
    machine = launch("node")
    if fault == "rateLimitExceeded":
        api.faults.fail(LIST, fault, 999)
    else:
        api.faults.garble(LIST, fault, None)
    with pytest.raises(CloudError):
        gcp.machine_states(REGION, [machine])
    with pytest.raises(CloudError):
        gcp.tagged(REGION)


@pytest.mark.parametrize("machine", ["a4-highgpu-8g", "a3-ultragpu-8g"])
def test_the_largest_machines_are_not_sold_plainly_on_demand(machine):
    on_demand = {"provisioningModel": "STANDARD", "onHostMaintenance": "TERMINATE"}
    with pytest.raises(Refused, match="only the spot or reservation-bound"):
        launch("node", machineType=machine, guestAccelerators=[], scheduling=on_demand)


def test_a_disk_must_hold_its_image():
    def disks(gib):
        boot = {"sourceImage": IMAGE_FAMILIES["gpu"], "diskSizeGb": gib, "diskType": "pd-balanced"}
        return [{"boot": True, "initializeParams": boot}]

    with pytest.raises(Refused, match="smaller than its image"):
        launch("node", disks=disks("99"))
    launch("node", disks=disks("100"))


def test_a_booting_machine_is_starting_and_shows_no_host_key(api, gcp):
    api.machines.key = lambda _: "ssh-ed25519 AAAAkey root@node"
    api.lifecycle.set_times({"boot": 600})
    machine = launch("node")
    assert gcp.machine_states(REGION, [machine]) == {machine: "starting"}
    assert gcp.host_keys(REGION, machine) == ()


def test_a_machine_that_is_being_deleted_is_never_taken_for_a_stopped_one(api, gcp):
    api.lifecycle.set_times({"termination": 600})
    ids = preempted, expired, deleted, stopping = [launch(f"node-{rank}") for rank in range(4)]
    api.project.get(expired)["scheduling"]["maxRunDuration"] = {"seconds": "60"}
    api.compute.operation("delete", stopping)  # of an earlier machine of that name
    api.project.get(stopping)["status"] = "STOPPING"

    api.instances.preempt(preempted)
    api.instances.expire(expired)
    Api().call("DELETE", "compute", deleted)

    assert {api.project.get(machine)["status"] for machine in ids} == {"STOPPING"}
    assert [*gcp.machine_states(REGION, ids).values()] == ["preempted", "gone", "gone", "stopped"]
    with pytest.raises(Refused, match="already exists"):
        launch("node-0")
    with pytest.raises(Refused, match="being used"):
        Api().call("DELETE", "compute", SUBNET)


def test_host_keys_are_empty_until_they_are_published(api, gcp):
    machine = launch("node")
    assert gcp.host_keys(REGION, machine) == ()
    api.machines.key = lambda _: "ssh-ed25519 AAAAkey root@node"
    assert gcp.host_keys(REGION, machine) == ("ssh-ed25519 AAAAkey",)
    api.faults.fail("compute.instances.getGuestAttributes", "rateLimitExceeded", 4)
    assert gcp.host_keys(REGION, machine) == ()  # so it is asked again, and nothing is trusted
    api.faults.fail("compute.instances.getGuestAttributes", "forbidden", 1)
    with pytest.raises(CloudError, match="permission"):
        gcp.host_keys(REGION, machine)


def test_what_bills_is_listed_with_its_price(api, gcp):
    running, stopped = launch("running"), launch("stopped")
    api.instances.stop(stopped)
    api.instances.preempt(launch("orphan", keep_disk=True))
    launch("theirs", tags={"team": "other"})
    found = {resource.id: resource for resource in gcp.tagged(REGION)}
    assert {key: resource.usd_per_hour for key, resource in found.items()} == {
        running: pytest.approx(0.105),
        stopped: pytest.approx(0.1),
        f"{ZONE}/disks/orphan": pytest.approx(0.1),
        SUBNET: 0,
    }
    assert (found[running].gpu, found[running].market) == (Gpu("T4", 2), "spot")
    assert found[stopped].machine is None


def test_only_machines_with_all_the_tags_are_ended(api, gcp):
    ours = launch("ours")
    spared = [
        launch("backend", TAGS | {BACKEND_TAG: "ffff"}),
        launch("case", TAGS | {STACK_TAG: "train"}),
    ]
    assert gcp.end_machines(REGION, TAGS) == [ours]
    assert api.project.machines() == spared


def test_a_deletion_that_fails_names_what_is_left_and_a_rerun_finishes(api, gcp):
    launch("ours")
    theirs = launch("theirs", tags={})
    with pytest.raises(CloudError, match=r"subnet .* being used(.|\n)*network "):
        gcp.delete(everything(gcp))
    assert api.project.machines() == [theirs]
    api.instances.preempt(theirs)
    gcp.delete(everything(gcp))
    assert api.project.leftovers() == []


def test_an_api_that_is_off_holds_nothing_but_a_refusal_is_an_error(api, gcp):
    api.faults.fail("file.projects.locations.instances.list", "forbidden", 1)
    with pytest.raises(CloudError, match="permission"):
        gcp.tagged(REGION)
    api.account.disable_api("file")
    assert [resource.id for resource in gcp.tagged(REGION)] == [SUBNET]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"machineTyp": "x"}, "unknown name"),
        ({"canIpForward": "yes"}, "is no boolean"),
        ({"scheduling": {"provisioningModel": "CHEAP"}}, "CHEAP"),
        ({"scheduling": {"onHostMaintenance": "MIGRATE"}}, "live migration"),
        ({"labels": {"gpufleet:stack": "x"}}, "resource.labels"),
    ],
)
def test_the_test_cloud_refuses_what_google_would(api, change, message):
    with pytest.raises(Refused, match=message):
        launch("node", **change)
    assert api.project.machines() == []


def test_a_node_can_delete_itself_once_that_is_granted_and_never_a_stranger(api, gcp):
    account = "nodes@project.iam.gserviceaccount.com"
    own, stranger = launch("own"), launch("stranger")

    class Metadata(BaseHTTPRequestHandler):
        def do_GET(self):
            guest = SimpleNamespace(account=account)
            status, text = metadata.answer(guest, "GET", self.path[1:], {}, self.headers)
            self.send_response(status)
            self.end_headers()
            self.wfile.write(text.encode())

    def deletes(machine_id):
        variables = {"GPUFLEET_METADATA_URL": f"http://127.0.0.1:{server.server_port}"}
        command = ["sh", "-c", self_deletion.script(machine_id), "sh", "--from-the-timer"]
        return subprocess.run(command, env=os.environ | variables).returncode == 0

    with HTTPServer(("127.0.0.1", 0), Metadata) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        assert not deletes(own)
        for _ in range(2):
            gcp.grant_self_deletion(account, [own])
        api.access.lag.set(3600)
        assert not deletes(own)
        api.access.lag.set(0)
        assert (deletes(stranger), deletes(own)) == (False, True)
        server.shutdown()
    assert api.project.machines() == [stranger]
    assert [path.rpartition("/")[2] for path in api.project.under(".*/disks")] == ["stranger"]


def test_transfers_are_free_only_to_a_bucket_that_is_known_to_be_in_the_nodes_region(api):
    for name, location in (("near", "US-CENTRAL1"), ("far", "US")):
        bucket = {"name": name, "location": location}
        Api().call("POST", "storage", "b", bucket, project="test-project")
    inputs = {name: f"gs://{name}/data" for name in ("near", "unread")}
    job = Job(name="x", run="true", checkpoint={"store": "gs://far/x"}, inputs=inputs)
    place = {"cloud": "gcp", "region": REGION, "zone": "z", "machine": "m", "market": "spot"}
    prices = transfers.prices_for(job, Inventory(**place, usd_per_hour=1, nodes=()))
    assert prices == dict.fromkeys(["gs://far/x", "gs://unread/data"], (0.02, 0.02))


def test_a_machine_that_is_being_deleted_is_ending_and_a_stopped_one_is_not(api, gcp):
    deleted, stopped = (launch(name, scheduling=ON_DEMAND) for name in ("deleted", "stopped"))
    gcp.stop_machines(REGION, [stopped])
    api.lifecycle.set_times({"termination": 600})

    assert gcp.end_machine(REGION, deleted)

    assert gcp.machine_states(REGION, [deleted, stopped]) == {deleted: "gone", stopped: "stopped"}
    assert gcp.ending_machines(REGION, TAGS) == [deleted]
    assert not gcp.end_machine(REGION, f"{ZONE}/instances/unknown")
