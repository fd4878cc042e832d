"""The test cloud itself: if it were too lenient, the tests that use it would prove nothing."""

import os
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from botocore.exceptions import ClientError

from tests.support.processes import is_dead
from tests.support.workspace import wait_until
from tests.testcloud.aws import AwsTestCloud, images, unavailable_reason
from tests.testcloud.aws.layer import Refused
from tests.testcloud.aws.throttling import Throttling
from tests.testcloud.service import REPOSITORY

REASON = unavailable_reason()
pytestmark = [
    pytest.mark.aws,
    pytest.mark.slow,
    pytest.mark.skipif(REASON is not None, reason=REASON or ""),
]

REGION = "us-east-2"
IMAGE = "/aws/service/canonical/ubuntu/server/24.04/stable/current/amd64/hvm/ebs-gp3/ami-id"
SPOT = {"MarketType": "spot"}
AT_ONCE = {"boot": 0, "host_keys": 0, "termination": 0}
USER_DATA = """#cloud-config
write_files:
  - {path: /etc/testcloud-greeting, content: hello, permissions: 0640}
runcmd: [touch /etc/testcloud-ran]
"""


class Site:
    """A public subnet, a group open to SSH and to itself, and a key."""

    def __init__(self, cloud):
        self.cloud = cloud
        cloud.set_times(**AT_ONCE)
        cloud.set_throttling(False)
        self.ec2 = ec2 = cloud.client("ec2", REGION)
        self.key = cloud.folder / "key"
        subprocess.run(["ssh-keygen", "-qN", "", "-t", "ed25519", "-f", self.key], check=True)
        ec2.import_key_pair(KeyName="key", PublicKeyMaterial=Path(f"{self.key}.pub").read_bytes())
        vpc = ec2.create_vpc(CidrBlock="10.0.0.0/16")["Vpc"]["VpcId"]
        self.subnet = ec2.create_subnet(
            VpcId=vpc, CidrBlock="10.0.1.0/24", AvailabilityZoneId="use2-az1"
        )["Subnet"]["SubnetId"]
        gateway = ec2.create_internet_gateway()["InternetGateway"]["InternetGatewayId"]
        ec2.attach_internet_gateway(InternetGatewayId=gateway, VpcId=vpc)
        table = ec2.create_route_table(VpcId=vpc)["RouteTable"]["RouteTableId"]
        ec2.create_route(RouteTableId=table, DestinationCidrBlock="0.0.0.0/0", GatewayId=gateway)
        ec2.associate_route_table(RouteTableId=table, SubnetId=self.subnet)
        self.group = ec2.create_security_group(GroupName="g", Description="g", VpcId=vpc)["GroupId"]
        self.ssh_rule = {"IpProtocol": "tcp", "FromPort": 22, "ToPort": 22}
        self.ssh_rule["IpRanges"] = [{"CidrIp": f"{cloud.operator_ip}/32"}]
        peers = {"IpProtocol": "-1", "UserIdGroupPairs": [{"GroupId": self.group}]}
        ec2.authorize_security_group_ingress(
            GroupId=self.group, IpPermissions=[self.ssh_rule, peers]
        )

    def image(self):
        return self.cloud.client("ssm", REGION).get_parameter(Name=IMAGE)["Parameter"]["Value"]

    def nic(self, **more):
        return {"DeviceIndex": 0, "SubnetId": self.subnet, "Groups": [self.group]} | more

    def launch(self, public=True, **more):
        params = {
            "ImageId": self.image(),
            "InstanceType": "m5.large",
            "KeyName": "key",
            "NetworkInterfaces": [self.nic(AssociatePublicIpAddress=public)],
        }
        (instance,) = self.ec2.run_instances(MinCount=1, MaxCount=1, **params | more)["Instances"]
        host_key = self.cloud.host_key(instance["InstanceId"])
        with (self.cloud.folder / "known_hosts").open("a") as known_hosts:
            address = instance.get("PublicIpAddress") or instance["PrivateIpAddress"]
            print(address, host_key, file=known_hosts)
        return instance

    def console(self, instance):
        return self.ec2.get_console_output(InstanceId=instance["InstanceId"])["Output"]

    def ssh(self, address, command, *options, typed=""):
        config = self.cloud.folder / "ssh_config"
        config.write_text(
            f"User ubuntu\nIdentityFile {self.key}\nIdentityAgent none\nBatchMode yes\n"
            f"UserKnownHostsFile {self.cloud.folder}/known_hosts\nConnectTimeout 3\n"
        )
        argv = [*self.cloud.prefix, "ssh", "-F", config, *options, address, command]
        return subprocess.run(argv, input=typed, capture_output=True, text=True, timeout=30)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with AwsTestCloud(tmp_path_factory.mktemp("cloud")) as cloud:
        assert cloud.client("ec2", REGION).describe_vpcs()["Vpcs"]
        assert cloud.leftovers() == []
        yield Site(cloud)


def refusal(action, **params):
    with pytest.raises(ClientError) as caught:
        action(**params)
    return caught.value.response["Error"]["Code"]


def test_node_has_its_own_files_and_runs_no_user_data(site):
    instance = site.launch(InstanceType="g4dn.12xlarge", UserData=USER_DATA)
    address, node = instance["PublicIpAddress"], site.cloud.node(instance["InstanceId"])

    result = site.ssh(address, "sudo stat -c '%n %a' /etc/testcloud-*; nvidia-smi -L | wc -l")
    assert result.stdout == "/etc/testcloud-greeting 640\n4\n", result.stderr
    assert not Path("/etc/testcloud-greeting").exists()
    # Compared, not run: this test must be harmless on the day it fails.
    for name in ("poweroff", "shutdown", "reboot", "halt", "systemctl"):
        node.run(f'cmp "$(command -v {name})" /run/testcloud/standins/power', check=True)

    node.set_visible_gpus(1)
    assert site.ssh(address, "nvidia-smi --query-gpu=name --format=csv,noheader").stdout == (
        "NVIDIA T4\n"
    )
    node.rotate_host_key()
    assert "Host key verification failed" in site.ssh(address, "true").stderr


def test_a_login_is_like_the_gpu_images(site):
    address = site.launch()["PublicIpAddress"]
    for shell in ("bash -c", "env -u LD_LIBRARY_PATH bash -lc"):
        libraries = site.ssh(address, f"{shell} 'echo $LD_LIBRARY_PATH'").stdout.strip()
        assert {"/usr/local/cuda/lib64", "/opt/amazon/efa/lib"} <= set(libraries.split(":"))
    assert "Welcome" in site.ssh(address, "", "-tt", typed="exit\n").stdout


def test_the_bill_has_every_resource_for_as_long_as_it_exists(site):
    def hourly():
        """What the next hour would cost, if nothing changed."""
        now = time.time() + 100
        return Counter(site.cloud.bill(since=now, until=now + 3600, machine_usd_per_hour=2))

    before = hourly()
    ebs = {"VolumeType": "io1", "VolumeSize": 730, "Iops": 1460}
    ids = [site.launch(BlockDeviceMappings=[{"DeviceName": "/dev/sda1", "Ebs": ebs}])["InstanceId"]]
    ids.append(site.launch(public=False)["InstanceId"])
    address = site.ec2.allocate_address(Domain="vpc")["AllocationId"]
    nat = site.ec2.create_nat_gateway(SubnetId=site.subnet, AllocationId=address)["NatGateway"]
    disks = 0.125 + 2 * 0.065 + 8 * 0.10 / 730

    def added():
        return {kind: usd for kind, usd in (hourly() - before).items() if usd > 1e-6}

    assert added() == pytest.approx(
        {"machines": 4, "disks": disks, "addresses": 0.01, "gateways": 0.045}
    )
    site.ec2.stop_instances(InstanceIds=ids)
    site.ec2.delete_nat_gateway(NatGatewayId=nat["NatGatewayId"])
    assert added() == pytest.approx({"disks": disks, "addresses": 0.005})
    site.ec2.terminate_instances(InstanceIds=ids)
    site.ec2.release_address(AllocationId=address)
    assert added() == {}
    assert site.cloud.bill(machine_usd_per_hour=60)["machines"] >= 2  # a minute each, at least


def test_private_node_is_reached_only_through_another(site):
    jump, private = site.launch()["PublicIpAddress"], site.launch(public=False)["PrivateIpAddress"]
    assert "unreachable" in site.ssh(private, "true").stderr
    assert site.ssh(private, "hostname -I", "-J", jump).stdout.split() == [private]


def test_dropping_connections_spares_tmux(site):
    instance = site.launch()
    address, node = instance["PublicIpAddress"], site.cloud.node(instance["InstanceId"])
    with ThreadPoolExecutor() as pool:
        command = "tmux -L test new -d 'sleep 600' && touch /tmp/started && sleep 600"
        session = pool.submit(site.ssh, address, command, "-tt")
        node.run("until [[ -e /tmp/started ]]; do sleep 0.05; done", timeout=10)
        node.drop_connections()
        assert session.result().returncode == 255
    assert site.ssh(address, "tmux -L test has-session").returncode == 0


def test_security_group_is_enforced(site):
    address = site.launch()["PublicIpAddress"]
    rule = {"GroupId": site.group, "IpPermissions": [site.ssh_rule]}
    site.ec2.revoke_security_group_ingress(**rule)
    blocked = site.ssh(address, "true", "-o", "ConnectTimeout=1")
    site.ec2.authorize_security_group_ingress(**rule)
    assert "timed out" in blocked.stderr
    assert site.ssh(address, "true").returncode == 0


def test_nodes_share_a_file_system(site):
    efs = site.cloud.client("efs", REGION)
    file_system = efs.create_file_system()["FileSystemId"]
    target = efs.create_mount_target(FileSystemId=file_system, SubnetId=site.subnet)["IpAddress"]
    first, second = (site.cloud.node(site.launch()["InstanceId"]) for _ in range(2))
    mount = "mkdir -p /mnt/s; echo '{}:/ /mnt/s nfs4 hard,nofail 0 0' >/etc/fstab; mount /mnt/s"

    assert first.run(mount.format("10.0.200.1")).returncode != 0
    first.run(f"{mount.format(target)} && echo shared >/mnt/s/file", check=True)
    assert second.run(f"{mount.format(target)} && cat /mnt/s/file").stdout == "shared\n"


def test_preemption_kills_the_node(site):
    before = site.cloud.leftovers()
    instance_id = site.launch(InstanceMarketOptions=SPOT)["InstanceId"]
    node = site.cloud.node(instance_id)
    assert f"{REGION} instance {instance_id}" in site.cloud.leftovers()

    site.cloud.preempt(instance_id)

    (reservation,) = site.ec2.describe_instances(InstanceIds=[instance_id])["Reservations"]
    assert reservation["Instances"][0]["StateReason"]["Code"] == "Server.SpotInstanceTermination"
    assert not node.alive
    assert site.cloud.leftovers() == before
    assert f"{REGION} subnet {site.subnet}" in before


@pytest.fixture
def slow_site(site):
    yield site
    site.cloud.set_times(**AT_ONCE)
    site.cloud.reset_account()


def test_a_booting_instance_is_pending_and_out_of_reach(slow_site):
    site, cloud = slow_site, slow_site.cloud
    cloud.set_times(boot=600)
    late = site.launch()
    cloud.set_times(boot=0.5)
    soon = site.launch()

    assert late["State"] == {"Code": 0, "Name": "pending"}
    assert "timed out" in site.ssh(late["PublicIpAddress"], "true", "-oConnectTimeout=1").stderr
    wait_until(lambda: cloud.state(soon["InstanceId"]) == "running")
    assert site.ssh(soon["PublicIpAddress"], "true").returncode == 0
    assert cloud.node(soon["InstanceId"]).host_key in site.console(soon)
    cloud.set_times(boot=0, host_keys=600)
    assert "ssh-ed25519" not in site.console(site.launch())


@pytest.mark.parametrize("preempted", [False, True])
def test_an_ending_instance_holds_its_places_but_no_quota(slow_site, preempted):
    site, cloud, ec2 = slow_site, slow_site.cloud, slow_site.ec2
    vpc = ec2.describe_subnets(SubnetIds=[site.subnet])["Subnets"][0]["VpcId"]
    name = f"ending-{preempted}"
    block = {"CidrBlock": f"10.0.{2 + preempted}.0/24", "AvailabilityZoneId": "use2-az1"}
    subnet = ec2.create_subnet(VpcId=vpc, **block)["Subnet"]["SubnetId"]
    group = ec2.create_security_group(GroupName=name, Description="g", VpcId=vpc)["GroupId"]
    ec2.create_placement_group(GroupName=name, Strategy="cluster")
    cloud.set_quota(REGION, "L-B5D1601B", 4)
    cloud.set_times(termination=600)
    spot = {"InstanceType": "inf1.xlarge", "InstanceMarketOptions": SPOT}
    nics = [site.nic(SubnetId=subnet, Groups=[group])]
    before = cloud.leftovers()
    ids = [site.launch(NetworkInterfaces=nics, Placement={"GroupName": name}, **spot)["InstanceId"]]
    node = cloud.node(ids[0])

    cloud.preempt(ids[0]) if preempted else ec2.terminate_instances(InstanceIds=ids)

    assert (cloud.state(ids[0]), node.alive, cloud.leftovers()) == ("shutting-down", False, before)
    assert refusal(ec2.delete_placement_group, GroupName=name) == "InvalidPlacementGroup.InUse"
    assert refusal(ec2.delete_security_group, GroupId=group) == "DependencyViolation"
    assert refusal(ec2.delete_subnet, SubnetId=subnet) == "DependencyViolation"
    assert refusal(ec2.start_instances, InstanceIds=ids) == "IncorrectInstanceState"
    cloud.set_times(termination=0.1)
    cloud.preempt(second := site.launch(**spot)["InstanceId"])
    wait_until(lambda: cloud.state(second) == "terminated")


def test_each_action_has_its_token_bucket_in_each_region():
    throttling = Throttling()

    def admitted(action, at, times, region=REGION, **params):
        call = SimpleNamespace(
            service="ec2", region=region, action=action, params=params, arrived=at
        )
        before = throttling.refused[action]
        for _ in range(times):
            with suppress(Refused):
                throttling.check(call)
        return times - (throttling.refused[action] - before)

    assert [admitted("RunInstances", at, 9, MaxCount=1) for at in (0, 1, 60)] == [5, 2, 5]
    assert admitted("RunInstances", 0, 9, "us-west-2", MaxCount=400) == 2
    assert admitted("TerminateInstances", 0, 200, InstanceIds=["i"]) == 100
    assert admitted("CancelSpotInstanceRequests", 0, 200) == 50
    assert [admitted("GetConsoleOutput", at, 200) for at in (0, 1)] == [100, 20]
    assert admitted("DescribeInstances", 0, 200) == 50
    assert admitted("DescribeInstances", 0, 200, MaxResults=5) == 100


def test_faults_strike_only_where_ordered(site):
    code = "InsufficientInstanceCapacity"
    site.cloud.refuse_launch(code, zone_id="use2-az1", market="spot", after=1)
    site.launch(InstanceMarketOptions=SPOT)
    assert refusal(site.launch, InstanceMarketOptions=SPOT) == code
    site.launch()
    site.cloud.clear_faults()

    site.cloud.fail("CreateBucket", "AccessDenied")
    assert refusal(site.cloud.client("s3", REGION).create_bucket, Bucket="abc") == "AccessDenied"
    site.cloud.fail("DescribeVpcs", "RequestLimitExceeded")
    assert refusal(site.ec2.describe_vpcs) == "RequestLimitExceeded"
    site.ec2.describe_vpcs(MaxResults=5)
    assert site.cloud.calls[-1] == (REGION, "DescribeVpcs", {"MaxResults": 5})


def test_refuses_what_ec2_refuses(site):
    site.ec2.create_placement_group(GroupName="close", Strategy="cluster")
    close = {"GroupName": "close"}
    two_nics = [site.nic(AssociatePublicIpAddress=True), site.nic(DeviceIndex=1)]
    for params in [
        {"InstanceType": "t3.micro", "Placement": close},
        {"NetworkInterfaces": two_nics},
        {"SubnetId": site.subnet},
        {"InstanceMarketOptions": SPOT, "InstanceInitiatedShutdownBehavior": "stop"},
    ]:
        assert refusal(site.launch, **params) == "InvalidParameterCombination"
    assert refusal(site.launch, UserData="x" * 16385) == "InvalidParameterValue"
    site.launch(Placement=close)
    assert refusal(site.ec2.delete_placement_group, **close) == "InvalidPlacementGroup.InUse"


def test_a_disk_must_hold_its_image(site):
    parameter = site.cloud.client("ssm", REGION).get_parameter(Name=images.GPU.format("x86_64"))

    def with_disk(gib):
        disk = {"DeviceName": "/dev/sda1", "Ebs": {"VolumeSize": gib}}
        return {"ImageId": parameter["Parameter"]["Value"], "BlockDeviceMappings": [disk]}

    assert refusal(site.launch, **with_disk(74)) == "InvalidBlockDeviceMapping"
    site.launch(**with_disk(75))


def test_a_card_with_one_interface_has_only_device_0(site):
    def with_device(index):
        second = site.nic(NetworkCardIndex=1, DeviceIndex=index, InterfaceType="efa")
        return {"InstanceType": "hpc6id.32xlarge", "NetworkInterfaces": [site.nic(), second]}

    assert refusal(site.launch, **with_device(1)) == "InvalidParameterValue"
    site.launch(**with_device(0))


def test_quotas_offerings_and_regions_are_enforced(site):
    cloud, gpu = site.cloud, {"InstanceType": "g6.xlarge"}
    cloud.set_quota(REGION, "L-3819A6DF", 7)
    cloud.set_quota(None, "L-DB2E81BA", 0)
    cloud.set_quota(REGION, "L-F678F1CE", 1)
    cloud.set_quota(REGION, "L-0263D0A3", 0)
    cloud.withdraw("use2-az1", "m5.large")

    assert site.launch(InstanceMarketOptions=SPOT, **gpu)["InstanceId"] in cloud.machines()
    assert refusal(site.launch, InstanceMarketOptions=SPOT, **gpu) == "MaxSpotInstanceCountExceeded"
    assert refusal(site.launch, **gpu) == "VcpuLimitExceeded"
    assert refusal(site.launch) == "Unsupported"
    assert refusal(site.ec2.create_vpc, CidrBlock="10.1.0.0/16") == "VpcLimitExceeded"
    assert refusal(site.ec2.allocate_address) == "AddressLimitExceeded"
    assert refusal(cloud.client("ec2", "ap-east-1").describe_vpcs) == "AuthFailure"
    cloud.reset_account()


def test_a_reservation_has_room_where_the_zone_has_none(site):
    target = {"CapacityReservationId": site.cloud.reserve("use2-az1", "m5.large", 1)}
    reserved = {"CapacityReservationSpecification": {"CapacityReservationTarget": target}}
    site.cloud.refuse_launch("InsufficientInstanceCapacity")

    assert refusal(site.launch) == "InsufficientInstanceCapacity"
    assert refusal(site.launch, InstanceType="c5.large", **reserved) == "InvalidParameterValue"
    instance = site.launch(**reserved)
    assert instance["CapacityReservationSpecification"]["CapacityReservationTarget"] == target
    assert refusal(site.launch, **reserved) == "ReservationCapacityExceeded"
    site.cloud.clear_faults()


def test_a_hidden_instance_is_listed_later(site):
    ids = [site.launch()["InstanceId"]]
    site.cloud.hide(ids[0], times=2)
    by_filter = [{"Name": "instance-id", "Values": ids}]
    assert site.ec2.describe_instances(Filters=by_filter)["Reservations"] == []
    assert refusal(site.ec2.describe_instances, InstanceIds=ids) == "InvalidInstanceID.NotFound"
    assert site.ec2.describe_instances(InstanceIds=ids)["Reservations"]


@pytest.mark.parametrize("action", ["CreateKeyPair", None])
def test_a_held_request_is_carried_out_but_not_answered(site, action):
    site.cloud.hold(action, after=1)
    site.ec2.create_key_pair(KeyName=f"passed-{action}")
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(site.ec2.create_key_pair, KeyName=f"held-{action}")
        try:
            assert wait_until(site.cloud.held) == ["CreateKeyPair"]
            assert site.ec2.describe_key_pairs(KeyNames=[f"held-{action}"])["KeyPairs"]
            assert not reply.done()
        finally:
            site.cloud.release()
    assert reply.result()["KeyName"] == f"held-{action}"


def test_publishing_an_image_keeps_the_old_one(site):
    old = site.image()
    site.cloud.publish_image()
    assert len(site.ec2.describe_images(ImageIds=list({old, site.image()}))["Images"]) == 2


PROGRAM = """
import pulumi_aws as aws
from pulumi import ResourceOptions

provider = aws.Provider("aws", region="eu-west-1", default_tags={"tags": {"owner": "test"}})
options = ResourceOptions(provider=provider)
aws.ec2.PlacementGroup("group", strategy="cluster", opts=options)
# On the instance itself this would be a change for ever: the provider reads back only spot.
market = {"market_type": "capacity-block"}
block = aws.ec2.LaunchTemplate("block", instance_market_options=market, opts=options)
for template, reservation in zip([None, {"id": block.id}], RESERVATIONS):
    aws.ec2.Instance(
        f"reserved-{reservation}",
        ami=IMAGE,
        instance_type="m5.large",
        availability_zone=ZONE,
        launch_template=template,
        capacity_reservation_specification={
            "capacity_reservation_target": {"capacity_reservation_id": reservation}
        },
        opts=options,
    )
"""


def test_pulumi_creates_settles_and_destroys(site, tmp_path):
    cloud = site.cloud
    (tmp_path / "Pulumi.yaml").write_text("name: relay\nruntime: python\n")
    image = cloud.client("ssm", "eu-west-1").get_parameter(Name=IMAGE)["Parameter"]["Value"]
    zone = cloud.client("ec2", "eu-west-1").describe_availability_zones()["AvailabilityZones"][0]
    reservations = [cloud.reserve(zone["ZoneId"], "m5.large", 1) for _ in range(2)]
    given = f"IMAGE, ZONE, RESERVATIONS = {image, zone['ZoneName'], reservations}"
    (tmp_path / "__main__.py").write_text(given + PROGRAM)
    env = os.environ | cloud.env
    env |= {
        "PATH": f"{cloud.bin}:{Path(sys.executable).parent}:{env['PATH']}",
        "PULUMI_HOME": str(tmp_path / "home"),
        "PULUMI_BACKEND_URL": tmp_path.as_uri(),
        "PULUMI_CONFIG_PASSPHRASE": "",
    }

    def pulumi(command):
        argv = [*cloud.prefix, "pulumi", *command.split()]
        subprocess.run(argv, cwd=tmp_path, env=env, check=True, timeout=300)
        return [leftover for leftover in cloud.leftovers() if leftover.startswith("eu-west-1")]

    pulumi("stack init test")
    made = pulumi("up --yes --skip-preview")
    assert any(name.startswith("eu-west-1 placement-group group-") for name in made)
    pulumi("preview --refresh --expect-no-changes")
    assert pulumi("destroy --yes --skip-preview") == []


OWNER = """
import subprocess, sys
from tests.testcloud.aws import AwsTestCloud
from tests.testcloud.test_aws import Site

with AwsTestCloud(sys.argv[1]) as cloud:
    Site(cloud).launch()
    subprocess.Popen([*cloud.prefix, "sleep", "600"])
    print("ready", flush=True)
    sys.stdin.read()
"""


def test_nothing_outlives_a_killed_owner(tmp_path):
    argv = [sys.executable, "-c", OWNER, tmp_path]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(argv, cwd=REPOSITORY, **pipes) as owner:
        assert owner.stdout.readline()
        family = psutil.Process(owner.pid).children(recursive=True)
        assert {"sshd", "sleep"} <= {process.name() for process in family}
        owner.kill()
    wait_until(lambda: all(map(is_dead, family)), seconds=10)


def test_of_racing_conditional_writes_only_one_wins(site):
    site.cloud.create_bucket("raced")
    s3 = site.cloud.client("s3", "us-east-1")
    body = bytes(17 << 20)  # moto writes so much to disk, and lets other requests run meanwhile

    def wins(key):
        try:
            s3.put_object(Bucket="raced", Key=key, Body=body, IfNoneMatch="*")
        except ClientError as error:
            return error.response["Error"]["Code"]
        return "won"

    with ThreadPoolExecutor(4) as pool:
        for key in "abc":
            assert sorted(pool.map(wins, [key] * 4)) == ["PreconditionFailed"] * 3 + ["won"]
