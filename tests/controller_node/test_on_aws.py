"""`run --controller cloud` on the AWS test cloud, with Pulumi's state in its S3."""

import json
import signal
from pathlib import Path

import pytest

from gpufleet.home import WEBHOOK_VARIABLE
from gpufleet.parallel import in_background
from tests.controller_node import image
from tests.controller_node.remote_run import SECRET, RemoteRun, two_users
from tests.support.fixtures import cloud
from tests.support.manual import typed
from tests.support.recovery import assert_counted_to, history, node_ids
from tests.support.webhook import listening
from tests.support.workspace import wait_until
from tests.testcloud.aws.cloud import DIALECT

__all__ = ["cloud"]

pytestmark = [pytest.mark.slow, pytest.mark.aws]

FLEET = {"clouds": ["aws"], "gpu": "T4", "market": "spot", "regions": ["us-east-2"]}


@pytest.fixture
def stored(cloud):
    s3 = cloud.client("s3", "us-east-1")

    def read(prefix=""):
        listed = s3.list_objects_v2(Bucket="team", Prefix=prefix).get("Contents", [])
        keys = (entry["Key"] for entry in listed)
        return {key: s3.get_object(Bucket="team", Key=key)["Body"].read() for key in keys}

    return read


@pytest.fixture
def users(tmp_path, cloud, stored):
    proxy = {"HTTP_PROXY": cloud.node_endpoint_url, "NO_PROXY": f"127.0.0.1,{cloud.operator_ip}"}
    image.bake(cloud, DIALECT, "ubuntu", proxy)  # for S3 Control, as in the cloud's own `env`
    cloud.create_bucket("team")
    options = "region=us-east-1&awssdk=v2"  # only that SDK reads AWS_ENDPOINT_URL
    with two_users(tmp_path, cloud, f"s3://team/state?{options}", stored) as made:
        yield made


@pytest.fixture
def submit(users, cloud, stored):
    store = {"store": "s3://team/checkpoints"}
    return lambda: RemoteRun(users[0], cloud, stored, FLEET, checkpoint=store)


@pytest.fixture
def webhook(cloud):
    with listening(cloud.network.listen()) as server:
        yield server


def test_a_job_is_recovered_and_ended_with_the_users_machine_shut(
    users, cloud, submit, stored, webhook
):
    ann, bob = users
    ann.env[WEBHOOK_VARIABLE] = webhook.url
    controller_node = submit()
    del ann.env[WEBHOOK_VARIABLE]  # so that only the controller node can post to it
    assert "job.controller: 1 node of " in controller_node.said
    controller_node.wait_for("the checkpoint of step 2 is saved")

    listed = {entry["name"]: entry for entry in bob.json("status")}
    assert (listed["job"]["controlled"], listed["job.controller"]["state"]) == (True, "up")
    following = bob.start(*typed("logs job --follow"))
    following.wait_for("[0] attempt 1 waits at 3\n")
    following.signal(signal.SIGINT)
    following.finish()
    assert ann.gpufleet("ssh", "job", "echo in").stdout == "in\n"
    assert (
        SECRET not in controller_node.node.run("ps -eo args; grep -rsa hunter2 /home /tmp").stdout
    )

    controller_node.kill_its_controller()
    cloud.preempt(node_ids(ann)[0])
    wait_until(lambda: not cloud.machines(), 900, every=1)

    own, *nodes = cloud.ledger()
    assert [row["market"] for row in (own, *nodes)] == ["on-demand", "spot", "spot"]
    assert all(node["ended"] < own["ended"] for node in nodes)
    assert not [key for key, data in stored().items() if SECRET.encode() in data]
    assert not [key for key, data in stored().items() if webhook.url.encode() in data]
    report = ann.json(*typed("attach job"))
    told = [(news["event"], news["run_id"]) for news in webhook.heard if news["event"] != "moved"]
    assert told == [("finished", report["run_id"])]
    assert history(report) == [(None, "preempted"), (2, "succeeded")]
    assert report["output"] == str(ann.root / "results")
    assert_counted_to(6, ann.root / "results", nodes=1)
    assert (cloud.leftovers(), ann.json("status")) == ([], [])


def three_trials(user, fleet):
    """The second waits for a notice, and then saves. They use the region's default bucket."""
    user.write("code/empty", "")
    user.job(
        fleet=fleet,
        work_dir="code",
        matrix={"N": [0, 1, 2]},
        run="""
        trap 'echo saved > "$GPUFLEET_CHECKPOINT_DIR/w"; gpufleet-commit 5; exit' TERM
        echo "at $N"; touch ~/"at-$N"
        while [ "$N" = 1 ] && [ -z "$GPUFLEET_RESUME_FROM" ]; do sleep 0.5; done
        echo "{\\"step\\": ${GPUFLEET_RESUME_STEP-0}}" > metrics.json
        """,
    )


def test_a_sweep_goes_through_its_trials_and_a_preemption_with_the_users_machine_shut(
    users, cloud, stored
):
    ann, bob = users
    controller_node = RemoteRun(ann, cloud, stored, FLEET, three_trials)
    controller_node.wait_for("Trial 0 succeeded")
    [machine] = node_ids(bob)
    wait_until(lambda: cloud.node(machine).run("ls /home/*/at-1").returncode == 0)
    logs = bob.gpufleet("logs", "job")
    assert logs.stdout == "[trial 0] at 0\n"
    assert "no key to its nodes" in logs.stderr

    cloud.give_notice(machine, seconds=900)
    wait_until(lambda: not cloud.machines(), 900, every=1)

    rows = ann.json(*typed("attach job"))["trials"]
    assert history(rows[1]) == [(None, "preempted"), (5, "succeeded")]
    files = [Path(row["output"], "metrics.json") for row in rows]
    assert [json.loads(file.read_text())["step"] for file in files] == [0, 5, 0]
    assert files[0] == ann.root / "results/0/metrics.json"
    assert len((ann.root / "results/trials.csv").read_text().splitlines()) == 4
    assert not [key for key in stored() if key.endswith(".tar")]
    assert (cloud.leftovers(), ann.json("status")) == ([], [])


def test_a_colleague_cannot_displace_a_controller_node_but_can_end_its_run_with_no_key(
    users, cloud, submit
):
    ann, bob = users
    bob.job(run="true", fleet=FLEET)
    agree_late = "until [ -e agreed ]; do sleep 1; done; echo y"
    rival = f"({agree_late}) | gpufleet run job.yaml --controller cloud 2> said"
    said = bob.write("said", "")
    racing = in_background(lambda: bob.run("bash", "-c", rival, code=2, timeout=1200))
    wait_until(lambda: "Launch?" in said.read_text())
    controller_node = submit()
    bob.write("agreed", "")
    racing.result()
    assert "another run of job has just been submitted" in said.read_text()
    controller_node.wait_for("attempt 1 waits at 3")

    done = bob.gpufleet("down", "job", "--output", "got")

    assert "job was cancelled" in done.stdout
    assert "takes over" not in done.stderr
    assert_counted_to(3, bob.root / "got", nodes=1)
    assert (cloud.leftovers(), ann.json("status")) == ([], [])


def test_a_controller_node_that_dies_in_mid_update_loses_the_run_and_pulumis_lock(
    users, cloud, submit
):
    ann, _ = users
    controller_node = submit()
    controller_node.wait_for("the checkpoint of step 2 is saved")
    follower = ann.start("attach", "job", "--json", "--output", "got")
    follower.wait_for("[0] attempt 1 waits at 3")
    cloud.hold("RunInstances")
    cloud.preempt(node_ids(ann)[0])
    wait_until(cloud.held, 900, every=1)
    assert "takes over" not in follower.stderr

    cloud.client("ec2", "us-east-2").terminate_instances(InstanceIds=[controller_node.id])
    cloud.release()

    assert follower.finish() == 0, follower.stderr
    assert "clearing the lock of ip-" in follower.stderr
    assert history(follower.stdout) == [(None, "preempted"), (2, "succeeded")]
    assert_counted_to(6, ann.root / "got", nodes=1)
    assert (cloud.leftovers(), ann.json("status")) == ([], [])
