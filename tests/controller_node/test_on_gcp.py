"""`run --controller cloud` on the GCP test cloud, with Pulumi's state in its GCS."""

import pytest

from gpufleet.components.gcp.plans import USER
from gpufleet.store import open_store
from tests.controller_node import image
from tests.controller_node.remote_run import SECRET, RemoteRun, two_users
from tests.gcp.conftest import cloud
from tests.support.recovery import assert_counted_to, history, node_ids
from tests.support.workspace import wait_until
from tests.testcloud.gcp.cloud import DIALECT

__all__ = ["cloud"]

pytestmark = [pytest.mark.slow, pytest.mark.gcp]

FLEET = {"clouds": ["gcp"], "gpu": "T4", "market": "spot", "regions": ["us-central1"]}


def stored(prefix=""):
    bucket = open_store("gs://team")
    keys = sorted(entry.key for entry in bucket.walk_all() if entry.key.startswith(prefix))
    return {key: bucket.read(key) for key in keys}


@pytest.fixture
def users(tmp_path, cloud):
    image.bake(cloud, DIALECT, USER, cloud.node_env)
    cloud.allow_controllers()
    cloud.create_bucket_in_project("team")
    with two_users(tmp_path, cloud, "gs://team/state", stored) as made:
        yield made


def test_a_job_is_recovered_and_its_controller_node_leaves_no_disk(users, cloud):
    ann, bob = users
    cloud.lag_roles(questions=1)
    controller_node = RemoteRun(
        ann, cloud, stored, FLEET, checkpoint={"store": "gs://team/checkpoints"}
    )
    assert "Waiting for its role to come into force" in controller_node.said
    controller_node.wait_for("the checkpoint of step 2 is saved")
    listed = {entry["name"]: entry for entry in bob.json("status")}
    assert (listed["job"]["controlled"], listed["job.controller"]["state"]) == (True, "up")
    counted = listed["job"]["usd_per_hour_by_item"]["controller"]
    assert counted == pytest.approx(listed["job.controller"]["usd_per_hour"])

    cloud.preempt(node_ids(ann)[0])
    wait_until(lambda: not cloud.machines(), 900, every=1)

    own, *nodes = cloud.ledger()
    assert [row["market"] for row in (own, *nodes)] == ["on-demand", "spot", "spot"]
    assert all(node["ended"] < own["ended"] for node in nodes)
    assert not [left for left in cloud.leftovers() if " disks " in left]
    assert not [key for key, data in stored().items() if SECRET.encode() in data]
    report = ann.json("attach", "job", "--output", "got")
    assert history(report) == [(None, "preempted"), (2, "succeeded")]
    assert_counted_to(6, ann.root / "got", nodes=1)
    assert (cloud.leftovers(), ann.json("status")) == ([], [])
