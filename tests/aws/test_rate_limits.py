"""Many machines at once, under EC2's rate limits. They boot no node."""

import json

import pytest

from gpufleet.clouds.aws.adapter import AwsAdapter
from gpufleet.clouds.aws.prober import AwsProber
from gpufleet.parallel import each
from gpufleet.spec.inventory import Inventory, Node
from tests.clouds.aws_support import OFFER
from tests.support.host_keys import first_contacts
from tests.support.workspace import CATALOG

pytestmark = [pytest.mark.slow, pytest.mark.aws]

NO_CAPACITY = "InsufficientInstanceCapacity"


@pytest.fixture
def prober(cloud, monkeypatch):
    cloud.boot_no_nodes()
    for name, value in cloud.outer_env.items():
        monkeypatch.setenv(name, value)
    return AwsProber(AwsAdapter(), "probe", {"gpufleet:stack": "probe"})


def test_a_large_fleet_leaves_a_full_zone_early_and_launches_in_one_update(workspace, cloud):
    cloud.boot_no_nodes()
    workspace.stack("train", clouds="aws", gpu="T4", nodes=12, market="spot")
    cloud.refuse_launch(NO_CAPACITY, zone_id="use2-az1")
    cloud.bunch("RunInstances")

    done = workspace.gpufleet("up", "--stack", "train", "--catalog", CATALOG, "--yes")

    tried = [line.split()[6] for line in done.stderr.splitlines() if line.startswith("Launching")]
    assert tried == ["use2-az1", "use2-az2"]
    assert len(cloud.machines()) == 12
    assert cloud.throttled()["RunInstances"] > 0
    launches = [params for _, action, params in cloud.calls if action == "RunInstances"]
    assert len({params["ClientToken"] for params in launches}) == 1 + 12
    state = json.loads(workspace.shell("pulumi stack export --stack train").stdout)["deployment"]
    nodes = {each["urn"]: each for each in state["resources"] if each["type"].endswith(":Instance")}
    assert not nodes.keys() & {urn for node in nodes.values() for urn in node["dependencies"]}


def test_probes_that_start_together_are_all_launched_and_removed(prober, cloud):
    groups = [prober.probe_group(OFFER, f"trial-{number}", 1, 600) for number in range(16)]

    each(lambda probe_group: probe_group.launch(), groups)

    assert len(cloud.machines()) == 16
    cloud.fail("DescribeInstances", "RequestLimitExceeded", times=3)
    prober.remove_all([OFFER.region])
    assert cloud.leftovers() == []


def test_host_keys_come_from_the_cloud_however_late_and_throttled(prober, cloud):
    cloud.set_times(host_keys=3)
    prober.probe_group(OFFER, "trial", 8, 600).launch()
    cloud.fail("GetConsoleOutput", "Unavailable", times=24)  # more than botocore tries again
    cloud.fail("GetConsoleOutput", "RequestLimitExceeded", times=8)
    nodes = [
        Node(id=machine, rank=rank, address="", private_address="")
        for rank, machine in enumerate(cloud.machines())
    ]
    place = {key: getattr(OFFER, key) for key in ("cloud", "region", "zone", "machine", "market")}

    keys = first_contacts(cloud, Inventory(**place, usd_per_hour=1, nodes=nodes))

    assert keys == {node.id: (cloud.host_key(node.id),) for node in nodes}
