"""Real Pulumi, the real provider, real sshd, pyinfra and tmux, against the loopback API."""

import json
import re

import pytest

from gpufleet.clouds.base import STACK_TAG, StopLaunch, TryElsewhere
from gpufleet.market.signals import Scope
from tests.gcp.support import OTHER_KEY, T4, everything
from tests.support import awkward
from tests.support.workspace import CATALOG, Workspace, deploy_changes
from tests.testcloud.permissions import READER

pytestmark = [pytest.mark.slow, pytest.mark.gcp]

GCP = {"clouds": ["gcp"], "market": "spot"}


def select(workspace, stack):
    return workspace.json("select", "--stack", stack, "--catalog", CATALOG)


def up(workspace, stack, code=0):
    done = workspace.shell(f"pulumi up --stack {stack} --yes --skip-preview", code=code)
    return done.stdout + done.stderr


def refusal(workspace, adapter):
    said = up(workspace, "train", code=255)
    translated = adapter.translate(said, T4)
    assert translated, said
    return translated


def edit(workspace, stack, pattern, replacement):
    path = workspace.root / "stacks" / f"Pulumi.{stack}.yaml"
    text, count = re.subn(pattern, replacement, path.read_text())
    assert count
    path.write_text(text)


def move(workspace, stack, zone):
    edit(workspace, stack, r"\bzone: \S+", f"zone: {zone}")
    edit(workspace, stack, r"\bregion: \S+", f"region: {zone[:-2]}")


def recorded_ids(workspace, stack):
    state = json.loads(workspace.shell(f"pulumi stack export --stack {stack}").stdout)
    return {
        resource["id"]
        for resource in state["deployment"]["resources"]
        if re.match("gcp:(?!storage)", resource["type"])
    }


def test_the_commands_work_as_typed(workspace, cloud):
    fleet = {**GCP, "gpu": "L4:1", "nodes": 2, "shared_storage": "scratch", "disk_gib": 120}
    workspace.stack("train", **fleet, max_lifetime="2h")

    select(workspace, "train")
    workspace.shell("pulumi up --stack train --yes")
    assert deploy_changes(workspace, "train")

    assert deploy_changes(workspace, "train") == []
    cloud.publish_image()
    assert select(workspace, "train")["changed"] is False
    assert workspace.preview("train") == set()
    first = workspace.inventory("train")
    ids = [node["id"] for node in first["nodes"]]
    assert cloud.machines() == ids
    awkward.write_job(workspace, stack="train")
    done = workspace.gpufleet("run", "job.yaml", "--output", "my outputs")
    awkward.check_outputs(workspace, workspace.root / "my outputs", 2, done)
    assert "on first use" not in done.stderr
    hop = workspace.gpufleet("ssh", "train", "--", "ssh -o BatchMode=yes node-1 ls /mnt/shared")
    assert len(hop.stdout.split()) == 2

    # New keys and tags reach running nodes. A new lifetime waits for their replacements.
    workspace.stack("train", **fleet, max_lifetime="3h", ssh_keys=[OTHER_KEY], tags={"Team": "ML"})
    assert "max_lifetime does not reach node 0, 1" in up(workspace, "train")
    assert cloud.machines() == ids
    assert OTHER_KEY in cloud.node(ids[0]).run("cat /home/*/.ssh/authorized_keys").stdout
    assert cloud.resource(ids[0])["labels"]["team"] == "ml"
    assert workspace.inventory("train")["max_lifetime_seconds"] == 7200

    move(workspace, "train", "us-central1-b")
    assert {(kind, name) for _, kind, name in workspace.preview("train")} == {
        ("Fleet", "us-central1"),
        ("Nodes", "us-central1"),  # it records the zone, for a preview to price
        ("Instance", "us-central1-node-0"),
        ("Instance", "us-central1-node-1"),
    }
    up(workspace, "train")
    moved = workspace.inventory("train")
    assert moved["max_lifetime_seconds"] == 10800
    assert moved["nodes"][0]["address"] in {node["address"] for node in first["nodes"]}
    assert deploy_changes(workspace, "train")  # a reused address, with another host key
    assert workspace.gpufleet("ssh", "train", "ls /mnt/shared").stdout == hop.stdout

    workspace.shell("pulumi destroy --stack train --yes")
    assert cloud.leftovers() == []


def test_refusals_a_move_between_regions_and_a_second_backend(workspace, cloud, gcp, tmp_path):
    workspace.stack("train", **GCP, gpu="T4:1", nodes=2, max_lifetime="1h")
    select(workspace, "train")
    edit(workspace, "train", r" +image: .*\n", "")  # as `select` leaves it without credentials

    cloud.refuse_launch("ZONE_RESOURCE_POOL_EXHAUSTED", zone_id=T4.zone, after=1)
    full = refusal(workspace, gcp)
    assert (type(full), full.cause, full.scope.zone) == (TryElsewhere, "capacity", T4.zone)
    [lone] = cloud.machines()
    cloud.clear_faults()
    cloud.publish_image()
    cloud.set_quota(T4.region, "NVIDIA_T4_GPUS", 1)
    spent = refusal(workspace, gcp)
    assert (spent.cause, spent.scope) == ("quota", Scope("gcp", T4.region, family="t4"))

    cloud.reset_account()
    up(workspace, "train")
    assert lone in cloud.machines()
    disks = [cloud.resource(i.replace("/instances/", "/disks/")) for i in cloud.machines()]
    assert [disk["sourceImage"][-3:] for disk in disks] == ["-v1", "-v1"]

    stranger = Workspace(tmp_path / "stranger", cloud)
    stack_file = (workspace.root / "stacks/Pulumi.train.yaml").read_text()
    stranger.write("stacks/Pulumi.train.yaml", re.sub("encryptionsalt: .*", "", stack_file))
    stranger.shell("pulumi stack init train")
    before = cloud.leftovers()
    assert isinstance(refusal(stranger, gcp), StopLaunch)
    stranger.shell("pulumi destroy --stack train --yes --skip-preview")
    assert cloud.leftovers() == before

    move(workspace, "train", "us-west1-a")
    up(workspace, "train")
    assert {left.split()[0] for left in cloud.leftovers()} == {"us-west1", "global"}
    assert not set(before) & set(cloud.leftovers())
    assert {found.id for found in everything(gcp)} == recorded_ids(workspace, "train")

    preempted, expired = cloud.machines()
    cloud.preempt(preempted)
    cloud.expire(expired)
    assert list(gcp.machine_states("us-west1", [preempted, expired]).values()) == [
        "preempted",
        "gone",
    ]
    assert not [left for left in cloud.leftovers() if "/zones/" in left]
    # The provider fails on a machine that is gone, unless a refresh has dropped it.
    workspace.shell("pulumi destroy --stack train --yes --skip-preview --refresh")
    assert cloud.leftovers() == []


def test_private_nodes_are_reached_listed_and_deleted(workspace, cloud, gcp):
    workspace.stack(
        "Quiet",
        clouds=["gcp"],
        market="on-demand",
        private=True,
        shared_storage="keep",
        ssh_cidrs=[f"{cloud.operator_ip}/32"],
        gcp={"gcs_write": ["gs://results/runs"]},
    )
    select(workspace, "Quiet")
    edit(workspace, "Quiet", r"machine: \S+", "machine: c3-standard-4")
    up(workspace, "Quiet")

    inventory = workspace.inventory("Quiet")
    [node] = inventory["nodes"]
    assert node["address"] == node["private_address"]
    assert deploy_changes(workspace, "Quiet")
    assert workspace.gpufleet("ssh", "Quiet", "hostname").stdout.strip() in node["id"]
    cloud.publish_image()
    move(workspace, "Quiet", "us-central1-f")
    workspace.env["GOOGLE_OAUTH_ACCESS_TOKEN"] = READER
    workspace.shell("pulumi preview --stack Quiet --refresh")
    moved = {name for _, kind, name in workspace.preview("Quiet") if kind == "Instance"}
    assert moved == {"us-central1-node-0"}  # not the jump host, and not Filestore

    found = everything(gcp)
    assert {resource.id for resource in found} == recorded_ids(workspace, "Quiet")
    assert {resource.tags[STACK_TAG] for resource in found} == {gcp.tag_value("Quiet")}
    assert {len(resource.tags) for resource in found} == {4}
    billing = {resource.kind for resource in found if resource.usd_per_hour}
    assert billing == {"machine", "shared files", "NAT gateway"}
    gcp.delete(found)
    gcp.delete(found)
    assert cloud.leftovers() == ["global results b/results/iam"]  # for an account that is gone
    assert cloud.denials() == []
