"""What holds with no controller, on each test cloud: the default store, notices and expiry."""

import json
import re
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from gpufleet.agent import layout
from gpufleet.clouds import adapter_for
from gpufleet.store import open_store
from tests.support.fixtures import workspace as user
from tests.support.workspace import CATALOG, deploy_changes, wait_until
from tests.testcloud import aws, gcp
from tests.testcloud.permissions import USER

__all__ = ["user"]

pytestmark = pytest.mark.slow

CLOUDS = {"aws": (aws, aws.AwsTestCloud), "gcp": (gcp, gcp.GcpTestCloud)}
DEFAULT_STORE = """
from gpufleet.fleet.buckets import default_store
from gpufleet.stack.lookup import live_inventory, named_stack
stack = named_stack("train")
print(default_store(stack, live_inventory(stack)))
"""
WRITE = """
import sys
from gpufleet.store import open_store
store = open_store(sys.argv[1])
store.create("job/greeting", b"hello")
store.put("job/draft", b"")
store.delete("job/draft")
print(*store.children("job"))
"""
HEAR = """
import os, sys, threading
from gpufleet.agent.notices import watch_notices
print(*next(watch_notices(sys.argv[1], os.environ["GPUFLEET_METADATA_URL"], threading.Event())))
"""


@pytest.fixture(params=[pytest.param(name, marks=getattr(pytest.mark, name)) for name in CLOUDS])
def name(request):
    return request.param


@pytest.fixture
def cloud(name, tmp_path, monkeypatch):
    package, kind = CLOUDS[name]
    if reason := package.unavailable_reason():
        pytest.skip(reason)
    with kind(tmp_path) as started:
        for variable, value in started.outer_env.items():
            monkeypatch.setenv(variable, value)
        yield started


def test_a_store_outlives_a_fleet_that_ends_itself(name, cloud, user):
    """One test, because building the fleet takes most of a minute."""
    user.stack("train", clouds=name, gpu="T4", nodes=2, market="spot", idle_timeout="1h")
    user.gpufleet("select", "--stack", "train", "--catalog", CATALOG)
    stop_at = int(time.time()) + 86_400
    set_stop_time(user, stop_at)
    user.shell("pulumi up --stack train --yes --skip-preview")
    inventory = user.inventory("train")
    ids = [node["id"] for node in inventory["nodes"]]

    check_limits(name, cloud, user, inventory, stop_at)
    url = make_default_store(name, cloud, user)
    cloud.lag_grants(seconds=0)  # an agent would wait, and this script does not
    assert on_node(user, WRITE, url).stdout == "greeting\n"
    (check_s3 if name == "aws" else check_gcs)(cloud, user, inventory, url)
    assert [entry["name"] for entry in user.json("status")] == ["train"]
    assert [entry["name"] for entry in user.json("cost")["stacks"]] == ["gpufleet/train"]
    assert user.json("gc") == []

    adapter, region = adapter_for(name), inventory["region"]
    started = {entry["id"]: entry["started"] for entry in cloud.ledger()}
    assert adapter.launch_times(region, ids) == pytest.approx(started, abs=1)
    check_endings(name, cloud, user, ids)
    states = adapter.machine_states(region, ids)
    assert [states[id_] for id_ in ids] == ["preempted", "gone" if name == "aws" else "stopped"]
    for id_ in ids * 2:
        adapter.end_machine(region, id_)
    assert cloud.machines() == []

    user.gpufleet("down", "train")
    assert cloud.leftovers() == []
    assert open_store(url).read("job/greeting") == b"hello"
    state = about_bucket_stack(user, "export", *cloud.buckets())["deployment"]["resources"]
    assert {each.get("protect") for each in state if each["type"].startswith(name)} == {True}
    assert [denial for denial in cloud.denials() if denial[0] == USER] == []


def about_bucket_stack(user, question, bucket):
    stack = f"organization/gpufleet-buckets/{bucket}"
    return json.loads(user.shell(f"pulumi stack {question} --stack {stack}").stdout)


def set_stop_time(user, stop_at):
    """Also dates the prices today: GCP itself keeps a stop time only if it is near them."""
    path = user.root / "stacks/Pulumi.train.yaml"
    text = re.sub(r" +(stop_at|priced_at): .*\n", "", path.read_text())
    lines = rf'\g<0>\1stop_at: {stop_at}\n\1priced_at: "{time.strftime("%Y-%m-%d")}"\n'
    path.write_text(re.sub(r"( +)machine: .*\n", lines, text))


def on_node(user, program, argument, code=0):
    """In the agent's own Python, over SSH."""
    command = f"PYTHONPATH={layout.ARCHIVE} {layout.PYTHON} - {argument} 2>&1"
    return user.gpufleet("ssh", "train", "--", command, stdin=program, code=code)


def check_limits(name, cloud, user, inventory, stop_at):
    node = cloud.node(inventory["nodes"][0]["id"])

    def limits():
        return node.run("cd /var/lib/gpufleet && cat stop-at idle-seconds").stdout.split()

    assert limits() == [str(stop_at), "3600"]
    assert "systemctl enable --now gpufleet-expiry.timer" in node.power_requests or name == "aws"
    assert inventory["nodes"][0].get("deleted_at") == (stop_at if name == "gcp" else None)
    set_stop_time(user, stop_at + 60)
    assert {kind for _, kind, _ in user.preview("train")} <= {"Fleet"}

    user.shell(f"pyinfra @gpufleet/train playbooks/deploy.py -y --data gpufleet_stop_at={2**32}")
    assert limits() == [str(2**32), "3600"]
    node.run("touch -d yesterday /var/lib/gpufleet/busy", check=True)
    assert len(deploy_changes(user, "train")) == 1
    assert limits() == [str(stop_at), "3600"]
    assert node.run("find /var/lib/gpufleet/busy -mmin -60").stdout


def make_default_store(name, cloud, user):
    """The first caller is killed once the cloud has made the bucket. Then two race."""

    def default_store(**options):
        return user.run("python", "-c", DEFAULT_STORE, **options)

    cloud.hold("CreateBucket" if name == "aws" else "storage.buckets.insert")
    with ThreadPoolExecutor() as threads:
        killed = threads.submit(default_store, code=None)
        wait_until(lambda: cloud.held() or killed.done())
        user.kill_everything()
        assert killed.result().returncode == -9, killed.result().stderr
        cloud.clear_faults()
        racers = [threads.submit(default_store) for _ in range(2)]
    [url] = {racer.result().stdout.strip() for racer in racers}
    [bucket] = cloud.buckets()
    assert url == f"{'s3' if name == 'aws' else 'gs'}://{bucket}/gpufleet/train"

    def updates():
        return len(about_bucket_stack(user, "history --json", bucket))

    before = updates()
    assert (default_store().stdout.strip(), updates()) == (url, before)
    if name == "gcp":  # the same steps as on AWS, in a third of the time
        cloud.delete_bucket(bucket)
        assert (default_store().stdout.strip(), cloud.buckets()) == (url, [bucket])
    return url


def check_s3(cloud, user, inventory, url):
    [bucket], s3 = cloud.buckets(), cloud.client("s3", inventory["region"])
    assert s3.get_bucket_location(Bucket=bucket)["LocationConstraint"] == inventory["region"]
    assert all(s3.get_public_access_block(Bucket=bucket)["PublicAccessBlockConfiguration"].values())
    assert "AES256" in str(s3.get_bucket_encryption(Bucket=bucket))
    [rule] = s3.get_bucket_lifecycle_configuration(Bucket=bucket)["Rules"]
    assert rule["AbortIncompleteMultipartUpload"] == {"DaysAfterInitiation": 1}
    policy = cloud.client("iam", "us-east-1").get_role_policy(
        RoleName=inventory["identity"], PolicyName="gpufleet-store"
    )
    objects, listing, _ = policy["PolicyDocument"]["Statement"]
    part = url.replace("s3://", "arn:aws:s3:::")
    assert objects["Resource"] == [part, f"{part}/*"]
    assert listing["Condition"]["StringLike"]["s3:prefix"] == ["gpufleet/train", "gpufleet/train/*"]
    assert "to perform: s3:PutObject" in on_node(user, WRITE, f"{url}-2", code=1).stdout


def check_gcs(cloud, user, inventory, url):
    bucket = cloud.bucket(*cloud.buckets())
    assert bucket["location"] == inventory["region"].upper()
    assert bucket["iamConfiguration"]["publicAccessPrevention"] == "enforced"
    assert bucket["iamConfiguration"]["uniformBucketLevelAccess"]["enabled"]
    [rule] = bucket["lifecycle"]["rule"]
    assert rule["action"]["type"] == "AbortIncompleteMultipartUpload"
    assert "not have storage.objects.create" in on_node(user, WRITE, f"{url}-2", code=1).stdout


def check_endings(name, cloud, user, ids):
    """Rank 0 is preempted after a notice. Rank 1 hangs, and then meets its stop time."""
    if name == "aws":
        cloud.recommend_rebalance(ids[0])
        assert on_node(user, HEAR, name).stdout == "rebalance None\n"
    cloud.give_notice(ids[0], seconds=3600)
    assert on_node(user, HEAR, name).stdout.startswith("preemption ")
    cloud.give_notice(ids[0], seconds=0)

    node = cloud.node(ids[1])
    node.freeze()
    assert node.run("ps -o stat= -p $(cat /run/sshd.pid)").stdout.startswith("T")
    assert node.run_expiry_timer() is None
    node.write_file("/var/lib/gpufleet/stop-at", f"{int(time.time())}\n")
    assert node.run_expiry_timer() == "its stop time has come"
    wait_until(lambda: all(entry["ended"] for entry in cloud.ledger()))
