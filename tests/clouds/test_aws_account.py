"""The AWS adapter against the test cloud: signals, machine states, strays and the checkup."""

import pytest

from gpufleet.clouds.aws.adapter import AwsAdapter
from gpufleet.clouds.base import STACK_TAG, CloudError, StopLaunch
from gpufleet.market.signals import Scope
from tests.clouds.aws_support import G_SPOT, NEEDS_TEST_CLOUD, OFFER, launch
from tests.support.workspace import wait_until
from tests.testcloud.aws import AwsTestCloud
from tests.testcloud.times import Times

pytestmark = NEEDS_TEST_CLOUD

REGION = OFFER.region
GARBLES = ["empty", "hollow", "no-rows", "malformed", "html"]
aws = AwsAdapter()


@pytest.fixture(scope="module")
def shared_cloud(tmp_path_factory):
    with AwsTestCloud(tmp_path_factory.mktemp("cloud")) as cloud:
        cloud.set_throttling(False)  # the tests launch one after another, and do not retry
        yield cloud


@pytest.fixture
def cloud(shared_cloud, monkeypatch):
    for name, value in shared_cloud.outer_env.items():
        monkeypatch.setenv(name, value)
    yield shared_cloud
    shared_cloud.clear_faults()
    shared_cloud.reset_account()
    if machines := shared_cloud.machines():
        shared_cloud.client("ec2", REGION).terminate_instances(InstanceIds=machines)


def actions_during(cloud, action):
    before = len(cloud.calls)
    action()
    return {name for _, name, _ in cloud.calls[before:]}


def test_each_source_reaches_its_offer(cloud):
    zones = [OFFER._replace(zone=f"use2-az{number}") for number in (1, 2, 3)]
    others = [OFFER._replace(machine=machine) for machine in ("g5.xlarge", "g6.xlarge")]
    on_demand = OFFER._replace(market="on-demand")
    closed = OFFER._replace(region="ap-east-1", zone="ape1-az1")
    for number, offer in enumerate([*others, *zones], 1):  # three pages
        cloud.set_spot_price(offer.zone, offer.machine, number / 10)
    cloud.withdraw("use2-az2", OFFER.machine)
    cloud.set_placement_score("use2-az3", 9)
    cloud.set_quota(REGION, G_SPOT, 12)
    launch(cloud, "g4dn.2xlarge", spot=True)

    signals = aws.observe([*zones, *others, on_demand, closed], nodes=2)

    first, withdrawn, last = (signals.by_place[offer.place] for offer in zones)
    assert (first.usd_per_hour, first.obtainability) == (0.3, None)
    assert (last.usd_per_hour, last.obtainability) == (0.5, 0.9)
    assert withdrawn.unavailable == "g4dn.xlarge is not offered in use2-az2"
    assert "ap-east-1 is not enabled" in signals.by_place[closed.place].unavailable
    (quota,) = first.quotas
    assert (quota.code, quota.per_node, quota.left) == (G_SPOT, 4, 4)
    assert quota.request_for(2).endswith(f"--quota-code {G_SPOT} --desired-value 16")
    dearer = signals.by_place[on_demand.place]
    assert (dearer.usd_per_hour, dearer.quotas[0].used) == (None, 0)
    assert [note.partition(":")[0] for note in signals.notes] == ["AWS Spot Advisor"]


def test_only_quota_is_asked_again(cloud):
    cloud.set_spot_price(OFFER.zone, OFFER.machine, 0.2)
    aws.observe([OFFER], 1)
    launch(cloud, spot=True)

    asked = actions_during(cloud, lambda: aws.observe([OFFER], 1))

    assert asked == {"GetServiceQuota", "DescribeInstances"}
    assert aws.observe([OFFER], 1).by_place[OFFER.place].quotas[0].used == 4


def test_another_account_does_not_share_the_cache(cloud, monkeypatch):
    aws.observe([OFFER], 1, prices=False)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "another")
    assert actions_during(cloud, lambda: aws.observe([OFFER], 1, prices=False)) == {
        "DescribeRegions",
        "DescribeInstanceTypeOfferings",
        "GetServiceQuota",
        "DescribeInstances",
    }


@pytest.mark.parametrize("kind", GARBLES)
def test_spoiled_replies_leave_everything_unknown(cloud, kind):
    cloud.set_spot_price(OFFER.zone, OFFER.machine, 0.2)
    for action in ("Regions", "InstanceTypeOfferings", "SpotPriceHistory"):
        cloud.garble(f"Describe{action}", kind)
    cloud.garble("GetServiceQuota", "hollow" if kind == "no-rows" else kind)

    signals = aws.observe([OFFER], 1)

    signal = signals.by_place[OFFER.place]
    assert (signal.usd_per_hour, signal.unavailable, signal.quotas) == (None, None, ())
    assert len([note for note in signals.notes if ": missing (" in note]) == 5


def test_throttling_costs_only_its_own_source(cloud):
    cloud.set_spot_price(OFFER.zone, OFFER.machine, 0.2)
    cloud.fail("DescribeSpotPriceHistory", "RequestLimitExceeded")
    cloud.fail("GetServiceQuota", "TooManyRequestsException", times=9)

    signals = aws.observe([OFFER], 1)

    signal = signals.by_place[OFFER.place]
    assert (signal.usd_per_hour, signal.quotas) == (0.2, ())
    assert signals.notes[0].startswith(f"AWS quota {G_SPOT} for {REGION}: missing")


def test_p5_spot_has_its_own_quota_where_aws_keeps_one(cloud):
    p5 = OFFER._replace(machine="p5.48xlarge", cpus=192)
    cloud.set_quota(REGION, "L-C4BD4855", 0)
    cloud.set_quota(REGION, "L-7212CCBC", 384)

    def quota():
        (found,) = aws.observe([p5], 1, prices=False).by_place[p5.place].quotas
        return found.code, found.limit

    assert quota() == ("L-C4BD4855", 0)
    cloud.fail("GetServiceQuota", "NoSuchResourceException")
    assert quota() == ("L-7212CCBC", 384)


def test_machine_states(cloud):
    running, taken, ended = (launch(cloud, spot=True) for _ in range(3))
    cloud.preempt(taken)
    cloud.client("ec2", REGION).terminate_instances(InstanceIds=[ended])
    never = "i-0123456789abcdef0"
    wait_until(lambda: cloud.state(running) == "running")
    cloud.set_times(boot=600)
    booting = launch(cloud)
    cloud.set_times(boot=Times.boot)
    assert aws.machine_states(REGION, [booting, running, taken, ended, never]) == {
        booting: "starting",
        running: "running",
        taken: "preempted",
        ended: "gone",
        never: "gone",
    }


def test_a_bad_listing_never_makes_a_machine_gone(cloud):
    machine = launch(cloud)
    for kind in GARBLES:
        cloud.garble("DescribeInstances", kind)
        if kind == "no-rows":
            assert aws.machine_states(REGION, [machine]) == {machine: "unknown"}
        else:
            with pytest.raises(CloudError):
                aws.machine_states(REGION, [machine])


def test_strays_are_deleted_and_their_untagged_neighbours_spared(cloud):
    ec2 = cloud.client("ec2", REGION)

    def ours(kind):
        tags = [{"Key": STACK_TAG, "Value": "old"}]
        return {"TagSpecifications": [{"ResourceType": kind, "Tags": tags}]}

    zone, subnet = f"{REGION}a", ec2.describe_subnets()["Subnets"][0]["SubnetId"]
    ec2.create_volume(AvailabilityZone=zone, Size=1)
    ec2.create_security_group(GroupName="theirs", Description="not gpufleet's")
    before = cloud.leftovers()
    ec2.create_volume(AvailabilityZone=zone, Size=730, **ours("volume"))
    ec2.create_network_interface(SubnetId=subnet, **ours("network-interface"))
    groups = [
        ec2.create_security_group(GroupName=name, Description=name, **ours("security-group"))
        for name in "ab"
    ]
    for group, peer in (groups, groups[::-1]):
        rule = {"IpProtocol": "-1", "UserIdGroupPairs": [{"GroupId": peer["GroupId"]}]}
        ec2.authorize_security_group_ingress(GroupId=group["GroupId"], IpPermissions=[rule])

    strays = aws.tagged(REGION)

    assert sorted((stray.kind, round(stray.usd_per_hour, 3)) for stray in strays) == [
        ("disk", 0.08),
        ("network interface", 0),
        ("security group", 0),
        ("security group", 0),
    ]
    cloud.fail("DeleteVolume", "VolumeInUse")
    aws.delete(strays)
    assert cloud.leftovers() == before


@pytest.mark.parametrize("kind", ["empty", "hollow", "malformed"])
def test_a_bad_listing_is_not_a_clean_region(cloud, kind):
    cloud.garble("DescribeNatGateways", kind)
    with pytest.raises(CloudError):
        aws.tagged(REGION)


def test_auth_failure_is_about_the_region_only_if_it_is_not_enabled(cloud):
    text = "api error AuthFailure: AWS was not able to validate the provided access credentials"
    assert isinstance(aws.translate(text, OFFER), StopLaunch)
    cloud.enable_regions(["us-east-1"])
    assert aws.translate(text, OFFER).scope == Scope("aws", REGION)
    cloud.fail("DescribeRegions", "AuthFailure")
    assert isinstance(aws.translate(text, OFFER), StopLaunch)


def test_checkup_gives_a_remedy_for_each_trouble(cloud):
    def checkup(*regions):
        return {check.subject: check for check in aws.checkup(regions)}

    cloud.deny("ec2:RunInstances", "iam:PassRole")
    cloud.set_quota(None, G_SPOT, 0)
    cloud.set_quota("eu-west-1", G_SPOT, 8)

    checks = checkup("us-east-*")

    assert {subject for subject, check in checks.items() if check.verdict != "ok"} == {
        "AWS permissions",
        "AWS spot role",
        "AWS GPU quota: G spot",
    }
    assert checks["AWS permissions"].detail.endswith("denies ec2:RunInstances, iam:PassRole")
    assert "create-service-linked-role" in checks["AWS spot role"].remedy
    assert checks["AWS GPU quota: G spot"].remedy.endswith(f"{G_SPOT} --desired-value 4")

    cloud.reset_account()
    cloud.client("iam", REGION).create_role(
        RoleName="AWSServiceRoleForEC2Spot",
        Path="/aws-service-role/spot.amazonaws.com/",
        AssumeRolePolicyDocument="{}",
    )
    assert {check.verdict for check in checkup(REGION).values()} == {"ok"}
    assert checkup("mars-*")["AWS regions"].verdict == "failed"
    cloud.fail("GetCallerIdentity", "InvalidClientTokenId")
    assert [(c.subject, c.verdict) for c in checkup().values()] == [("AWS credentials", "failed")]
