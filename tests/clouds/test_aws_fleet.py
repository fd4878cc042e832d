"""The AWS adapter against a fleet that real `pulumi up` built, with one of every resource."""

import json
import re

import pytest

from gpufleet.clouds.aws.adapter import AwsAdapter
from gpufleet.clouds.base import STACK_TAG, CloudError, TryElsewhere
from gpufleet.market.signals import Scope
from tests.clouds.aws_support import NEEDS_TEST_CLOUD, OFFER
from tests.support.fixtures import workspace as user
from tests.support.workspace import FIXTURES
from tests.testcloud.aws import AwsTestCloud
from tests.testcloud.permissions import READER

__all__ = ["user"]

pytestmark = NEEDS_TEST_CLOUD

REGION = OFFER.region
P4D = OFFER._replace(machine="p4d.24xlarge", cpus=96)
aws = AwsAdapter()


@pytest.fixture
def cloud(tmp_path, monkeypatch):
    with AwsTestCloud(tmp_path) as made:
        for name, value in made.outer_env.items():
            monkeypatch.setenv(name, value)
        yield made


def everything():
    return [resource for region in aws.regions() for resource in aws.tagged(region)]


def recorded_ids(user):
    state = json.loads(user.shell("pulumi stack export --stack all").stdout)
    return {
        resource["id"]
        for resource in state["deployment"]["resources"]
        # An address's association goes with the address, and a repeat of it does no harm.
        if re.match(r"aws:(?!ec2/eipAssociation)", resource["type"])
    }


def test_a_fleet_is_listed_as_pulumi_knows_it_and_deleted_whole(cloud, user, monkeypatch):
    """One test, because building the fleet takes most of a minute."""
    user.stack(
        "all",
        clouds=["aws"],
        gpu="A100:8",
        market="spot",
        regions=[REGION],
        private=True,
        shared_storage="scratch",
        disk_gib=730,
        aws={"s3_read": ["s3://some-data"]},
    )
    with monkeypatch.context() as reading:
        reading.setenv("AWS_ACCESS_KEY_ID", READER)
        reading.setitem(user.env, "AWS_ACCESS_KEY_ID", READER)
        user.json("select", "--stack", "all", "--catalog", FIXTURES / "catalog")
        aws.observe([P4D], 1)
        aws.checkup([REGION])
        assert everything() == []

    user.shell("pulumi up --stack all --yes --skip-preview")
    found = everything()

    assert {resource.id for resource in found} == recorded_ids(user)
    assert {resource.tags[STACK_TAG] for resource in found} == {"all"}
    (node,) = (resource for resource in found if resource.machine == P4D.machine)
    assert (node.zone, node.market, node.usd_per_hour) == (P4D.zone, "spot", pytest.approx(0.08))
    billing = {resource.kind for resource in found if resource.usd_per_hour}
    assert billing == {"machine", "address", "NAT gateway"}

    # Parts that hang on other resources go alone, and take nothing with them.
    parts = [
        next(resource for resource in found if resource.kind == kind)
        for kind in ("route", "route table association", "mount target", "role policy")
    ]
    aws.delete([node, *parts])
    rest = {resource.id for resource in found} - {resource.id for resource in [node, *parts]}
    assert {resource.id for resource in everything()} == rest

    # The provider's own words for a full zone.
    cloud.refuse_launch("InsufficientInstanceCapacity")
    refused = user.shell("pulumi up --stack all --yes --skip-preview --refresh", code=None)
    error = aws.translate(refused.stdout + refused.stderr, P4D)
    assert isinstance(error, TryElsewhere)
    assert error.scope == Scope("aws", REGION, P4D.zone, P4D.machine, "spot")

    # Left out of the request, the parts still do not hold up what they hang on.
    wholes = [r for r in everything() if r.kind not in {part.kind for part in parts}]
    cloud.fail("DeleteKeyPair", "UnauthorizedOperation")
    with pytest.raises(CloudError, match=r"could not be deleted:\n  key pair .*Unauthorized"):
        aws.delete(wholes)
    assert [leftover.split()[1] for leftover in cloud.leftovers()] == ["key-pair"]
    aws.delete([*found, *wholes])
    assert cloud.leftovers() == []
    assert cloud.denials() == []


def test_the_documented_policy_covers_a_public_fleet_from_up_to_destroy(cloud, user):
    fleet = {"clouds": ["aws"], "gpu": "A100:8", "market": "spot", "regions": [REGION]}
    fleet["shared_storage"] = "scratch"
    user.stack("all", **fleet, aws={"s3_read": ["s3://some-data"]}, tags={"old": "1"})
    user.json("select", "--stack", "all", "--catalog", FIXTURES / "catalog")
    user.shell("pulumi up --stack all --yes --skip-preview")
    assert {resource.id for resource in everything()} == recorded_ids(user)
    machines = cloud.machines()
    user.stack("all", **fleet, disk_gib=730, ssh_cidrs=["192.0.2.1/32"], tags={"new": "1"})
    user.json("select", "--stack", "all", "--catalog", FIXTURES / "catalog")
    user.shell("pulumi up --stack all --yes --skip-preview")
    assert cloud.machines() == machines
    user.shell("pulumi destroy --stack all --yes --skip-preview")

    assert everything() == []
    assert cloud.denials() == []
