"""The test clouds refuse what the manual's policies, and the nodes' own, do not allow."""

import pytest
from botocore.exceptions import ClientError

from gpufleet.clouds.aws.adapter import AwsAdapter
from gpufleet.clouds.aws.machines import IMAGE_PARAMETERS
from gpufleet.clouds.aws.store_policy import s3_policy
from gpufleet.clouds.base import CloudError
from gpufleet.clouds.gcp.api import Api
from gpufleet.clouds.gcp.prober import GcpProber
from gpufleet.store import NotFound, StoreError, open_store
from tests.clouds.aws_support import OFFER, launch_with_a_role, make_role
from tests.gcp.conftest import api, gcp
from tests.gcp.support import T4, TAGS, use
from tests.testcloud.aws import AwsTestCloud, unavailable_reason
from tests.testcloud.gcp.protocol import PROJECT
from tests.testcloud.gcs import Refusal
from tests.testcloud.permissions import READER, USER

__all__ = ["api", "gcp"]

REGION = OFFER.region
aws = AwsAdapter()


@pytest.fixture(scope="module")
def shared_cloud(tmp_path_factory):
    if reason := unavailable_reason():
        pytest.skip(reason)
    with AwsTestCloud(tmp_path_factory.mktemp("cloud")) as cloud:
        yield cloud


@pytest.fixture
def cloud(shared_cloud, monkeypatch):
    use(monkeypatch, shared_cloud.outer_env)
    shared_cloud.lag_grants(seconds=0)
    yield shared_cloud
    shared_cloud.reset_account()


def refusal(request, **params):
    with pytest.raises(ClientError) as raised:
        request(**params)
    return "{Code}: {Message}".format(**raised.value.response["Error"])


@pytest.mark.parametrize("action", ["ec2:RunInstances", "ec2:CreateTags", "iam:PassRole"])
def test_a_launch_on_aws_needs_each_of_its_actions(cloud, action):
    name = make_role(cloud, action[4:])
    cloud.deny(action)
    said = refusal(launch_with_a_role, cloud=cloud, name=name)
    assert said.startswith("UnauthorizedOperation: You are not authorized")
    assert f"to perform: {action} on" in said


def test_efs_reads_an_interface_in_the_callers_name(cloud):
    cloud.deny("ec2:DescribeNetworkInterfaceAttribute")
    read = cloud.client("efs", REGION, USER).describe_mount_target_security_groups
    assert "perform: ec2:DescribeNetworkInterfaceA" in refusal(read, MountTargetId="fsmt-12345678")


def test_the_users_policy_reaches_only_the_resources_that_it_names(cloud):
    iam, s3, ssm = (cloud.client(service, "us-east-1", USER) for service in ("iam", "s3", "ssm"))
    role = {"RoleName": "admin", "AssumeRolePolicyDocument": "{}"}
    assert refusal(iam.create_role, **role).startswith("AccessDenied: ")
    assert refusal(s3.create_bucket, Bucket="other").startswith("AccessDenied: ")
    assert refusal(ssm.get_parameter, Name="/secret").startswith("AccessDeniedException: ")
    s3.create_bucket(Bucket="gpufleet-x")
    assert "perform: s3:DeleteBucket" in refusal(s3.delete_bucket, Bucket="gpufleet-x")
    assert ssm.get_parameter(Name=IMAGE_PARAMETERS["gpu-x86"])


def test_a_reader_on_aws_changes_nothing(cloud):
    cloud.create_bucket("state")
    ec2, s3 = (cloud.client(service, REGION, READER) for service in ("ec2", "s3"))
    assert ec2.describe_vpcs()["Vpcs"]
    assert s3.list_objects_v2(Bucket="state")["KeyCount"] == 0
    assert "perform: ec2:CreateVpc" in refusal(ec2.create_vpc, CidrBlock="10.0.0.0/16")
    assert "perform: s3:PutObject" in refusal(s3.put_object, Bucket="state", Key="a")


def test_a_node_on_aws_has_what_its_role_is_granted_once_that_holds(cloud, monkeypatch):
    cloud.create_bucket("team")
    name = make_role(cloud, "node")
    cloud.lag_grants(seconds=3600)
    assert "Invalid IAM Instance Profile" in refusal(launch_with_a_role, cloud=cloud, name=name)
    cloud.lag_grants(seconds=0)
    node = launch_with_a_role(cloud, name)
    aws.grant_store(name, "s3://team/runs")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", node)
    own, beside = open_store("s3://team/runs"), open_store("s3://team/runs-2")

    cloud.lag_grants(seconds=3600)
    with pytest.raises(StoreError, match="perform: s3:PutObject"):
        own.put("a/b", b"1")
    cloud.lag_grants(seconds=0)
    own.create("a/b", b"1")
    assert (own.read("a/b"), own.children("a")) == (b"1", ["b"])
    with pytest.raises(NotFound):
        own.read("absent")
    for request in (beside.read, beside.children, beside.delete):
        with pytest.raises(StoreError, match="AccessDenied"):
            request("a")
    assert aws.bucket_region(REGION, "team") == "us-east-1"
    with pytest.raises(CloudError, match="UnauthorizedOperation"):
        aws.regions()


def test_a_controllers_node_on_aws_can_tell_when_its_role_is_in_force(cloud, monkeypatch):
    node = launch_with_a_role(cloud, name := make_role(cloud, "controller"))
    aws.grant_control(name)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", node)
    cloud.lag_grants(seconds=3600)
    assert not aws.control_is_in_force()
    cloud.lag_grants(seconds=0)
    cloud.fail("ListRoles", "AccessDenied")
    assert not aws.control_is_in_force()
    assert aws.control_is_in_force()


@pytest.mark.parametrize(
    ("sound", "unsound"),
    [("StringLike", "StringStartsWith"), ("s3:prefix", "s3:key"), ("ListBucket", "GetObject")],
)
def test_aws_refuses_a_condition_that_could_never_hold(cloud, sound, unsound):
    put = cloud.client("iam", REGION).put_role_policy
    role = {"RoleName": make_role(cloud, unsound[3:]), "PolicyName": "store"}
    put(**role, PolicyDocument=(policy := s3_policy([], ["s3://team/runs"])))
    said = refusal(put, **role, PolicyDocument=policy.replace(sound, unsound))
    assert said.startswith("MalformedPolicyDocument: ")


@pytest.mark.parametrize(
    "permission",
    [
        "compute.instances.create",
        "compute.disks.setLabels",
        "compute.networks.updatePolicy",
        "compute.subnetworks.useExternalIp",
    ],
)
def test_a_launch_on_gcp_needs_each_of_its_permissions(api, gcp, permission):
    api.access.deny([permission])
    prober = GcpProber(gcp, "probe-1", TAGS, ["192.0.2.1/32"])
    with pytest.raises(CloudError, match=f"Required '{permission}' permission for"):
        prober.probe_group(T4, "node", 1, 60).launch()


def test_only_who_may_act_as_an_account_can_give_it_to_a_machine(api):
    api.access.deny(["iam.serviceAccounts.actAs"])
    machine = {"name": "node", "serviceAccounts": [{"email": "nodes@x.gserviceaccount.com"}]}
    with pytest.raises(CloudError, match="does not have access to service account"):
        Api().call("POST", "compute", f"projects/{PROJECT}/zones/{T4.zone}/instances", machine)


def test_the_role_on_gcp_holds_for_objects_and_a_reader_has_none(api):
    api.buckets.add("team")
    objects = api.buckets.objects
    objects.add(objects.buckets["team"], "old", b"")
    api.access.deny(["storage.objects.delete"])
    objects.authorize(USER, "PUT", "team", "new")
    for request in ((USER, "PUT", "team", "old"), (READER, "GET", "team", "old")):
        with pytest.raises(Refusal):
            objects.authorize(*request)


@pytest.mark.parametrize(
    "expression", ['resource.name.matches("a.*")', 'api.getAttribute("objectListPrefix", "")']
)
def test_gcp_refuses_a_condition_that_it_does_not_support(api, expression):
    api.buckets.add("team")
    binding = {"role": "roles/storage.objectUser", "members": ["user:a@example.com"]}
    binding["condition"] = {"title": "part", "expression": expression}
    policy = {"version": 3, "etag": "CAE=", "bindings": [binding]}
    with pytest.raises(CloudError, match="HTTP 400"):
        Api().call("PUT", "storage", "b/team/iam", policy)
