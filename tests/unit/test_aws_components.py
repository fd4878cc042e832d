"""Names and wiring under Pulumi's mocks, and the plain values behind them."""

import asyncio
import json
from ipaddress import IPv4Network
from itertools import combinations

import pulumi
import pytest
from moto.ec2.models.instance_types import INSTANCE_TYPES

from gpufleet.clouds.aws import machines, permissions, store_policy
from gpufleet.clouds.aws.hardware import is_arm
from gpufleet.components.aws import AwsFleet, plans
from gpufleet.components.local.provider import FolderProvider
from gpufleet.components.pool.provider import LeaseProvider
from gpufleet.errors import BadInput
from gpufleet.spec.fleet import Fleet
from gpufleet.spec.placement import Placement

KEY = "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIIk0aT38nXBLnqTPJw4li2Y6EqIGtA28rB8YUlTUPXPb"
PLACEMENT = {
    "cloud": "aws",
    "region": "us-east-2",
    "zone": "use2-az1",
    "machine": "p4d.24xlarge",
    "gpu": "A100:8",
    "market": "spot",
    "usd_per_hour": 9.83,
    "image": "ami-123",
    "ssh_key": KEY,
    "owner": "me",
    "backend_id": "b1",
}


def declared(fleet, **placement):
    """The inputs of each resource that a user's own program would declare, by type and name."""
    found = {}

    class Recorder(pulumi.runtime.Mocks):
        def new_resource(self, args):
            found[args.typ.rpartition(":")[2], args.name.removeprefix("gpus")] = args.inputs
            return f"{args.name}-id", {"name": args.name, "ipAddress": "10.80.0.9", **args.inputs}

        def call(self, args):
            return {"value": "ami-newest"}

    @pulumi.runtime.test
    def program():
        return AwsFleet("gpus", Fleet(**fleet), Placement(**PLACEMENT | placement)).inventory

    with asyncio.Runner():  # a loop of its own, since an earlier test may have left none
        pulumi.runtime.set_mocks(Recorder(), "project", "stack", preview=False)
        program()
    return found


EVERYTHING = {
    "shared_storage": "keep",
    "private": True,
    "aws": {"s3_read": "s3://data"},
    "tags": {"a": "b"},
}


NAMES = """
    Access  Fleet  Gateway  Image  Image-jump  Network  Nodes  SharedStorage  aws
    Vpc-vpc  VpcEndpoint-s3  InternetGateway-internet  Eip-nat  NatGateway-nat
    RouteTable-public  Route-public-default  Subnet-public-use2-az1
    RouteTable-private  Route-private-default  Subnet-private-use2-az1
    RouteTableAssociation-public-use2-az1  RouteTableAssociation-private-use2-az1
    SecurityGroup-nodes  KeyPair-key  Role-role  RolePolicy-s3  InstanceProfile-profile
    LaunchTemplate-gpu-x86  LaunchTemplate-jump-cpu-x86  LaunchTemplate-launch
    PlacementGroup-cluster-use2-az1  Instance-node-0  Instance-jump
    FileSystem-shared  SecurityGroup-shared  MountTarget-shared-use2-az1
"""


def test_names_are_public_and_must_not_change():
    assert {kind + name for kind, name in declared(EVERYTHING)} == set(NAMES.split())


def test_the_providers_paths_are_in_stored_state_and_must_not_change():
    assert [f"{p.__module__}.{p.__name__}" for p in (FolderProvider, LeaseProvider)] == [
        "gpufleet.components.local.provider.FolderProvider",
        "gpufleet.components.pool.provider.LeaseProvider",
    ]


def test_all_that_can_be_tagged_is_and_all_that_is_stored_is_encrypted():
    found = declared(EVERYTHING)
    untaggable = ("Route", "RouteTableAssociation", "MountTarget", "RolePolicy")
    components = ("Access", "Fleet", "Gateway", "Image", "Network", "Nodes", "SharedStorage", "aws")
    ours = {"a": "b", "gpufleet:stack": "stack", "gpufleet:owner": "me", "gpufleet:backend": "b1"}
    for (kind, name), inputs in found.items():
        assert kind in untaggable + components or ours.items() <= inputs["tags"].items(), name
    assert found["FileSystem", "-shared"]["encrypted"]
    assert all(
        found["Instance", name]["rootBlockDevice"]["encrypted"] for name in ("-jump", "-node-0")
    )


def test_only_ssh_comes_in_and_only_from_the_listed_networks():
    rules = declared({"ssh_cidrs": "203.0.113.0/24"})["SecurityGroup", "-nodes"]["ingress"]
    outside = [rule for rule in rules if not rule.get("self")]
    assert [(r["fromPort"], r["toPort"], r["cidrBlocks"]) for r in outside] == [
        (22, 22, ["203.0.113.0/24"])
    ]


def test_each_market_ends_its_node_on_shutdown_in_its_own_way():
    spot = declared({})["Instance", "-node-0"]
    assert spot["instanceMarketOptions"] == {"marketType": "spot"}
    assert "instanceInitiatedShutdownBehavior" not in spot
    burstable = declared({}, market="on-demand", machine="t3.large", gpu=None, image=None)
    node = burstable["Instance", "-node-0"]
    assert (node["instanceInitiatedShutdownBehavior"], node["ami"]) == ("terminate", "ami-newest")
    assert "placementGroup" not in node


def test_a_capacity_block_is_its_own_market():
    block = {
        "cloud": "aws",
        "id": "cr-1",
        "zone": "use2-az1",
        "machine": "p4d.24xlarge",
        "capacity_block": True,
    }
    found = declared({"reservations": [block]}, market="on-demand")
    market = found["LaunchTemplate", "-launch"]["instanceMarketOptions"]
    assert market == {"marketType": "capacity-block"}
    assert "placementGroup" not in found["Instance", "-node-0"]


def test_subnets_never_overlap():
    blocks = [
        IPv4Network(plans.subnet_cidr(f"use1-az{n}", private=p))
        for n in range(1, 17)
        for p in (False, True)
    ]
    assert all(block.subnet_of(IPv4Network(plans.VPC_CIDR)) for block in blocks)
    assert not any(a.overlaps(b) for a, b in combinations(blocks, 2))


def test_the_role_reaches_only_the_named_prefixes():
    policy = store_policy.s3_policy(["s3://data/sets/"], ["s3://out/run"])
    statements = json.loads(policy)["Statement"]
    writable = [s["Resource"] for s in statements if "s3:PutObject" in s["Action"]]
    assert writable == [["arn:aws:s3:::out/run", "arn:aws:s3:::out/run/*"]]
    assert statements[1]["Condition"] == {"StringLike": {"s3:prefix": ["sets", "sets/*"]}}


def test_the_role_may_use_a_buckets_own_key_only_through_s3_and_for_that_bucket():
    policy = store_policy.s3_policy(["s3://data/sets"], ["s3://out"])
    reading, writing = (s for s in json.loads(policy)["Statement"] if "kms:Decrypt" in s["Action"])
    assert ["kms:GenerateDataKey" in s["Action"] for s in (reading, writing)] == [False, True]
    assert reading["Condition"]["StringLike"] == {
        "kms:ViaService": "s3.*.amazonaws.com",
        "kms:EncryptionContext:aws:s3:arn": ["arn:aws:s3:::data", "arn:aws:s3:::data/*"],
    }


def test_the_policy_has_what_efs_asks_of_ec2_on_the_callers_behalf():
    """The EFS guide's table of API permissions lists these, and no request shows them."""
    for_efs = "CreateNetworkInterface DeleteNetworkInterface DescribeSubnets"
    for_efs += " DescribeNetworkInterfaces DescribeNetworkInterfaceAttribute"
    allowed = {action for each in permissions.READ + permissions.BUILD for action in each.actions}
    assert {f"ec2:{name}" for name in for_efs.split()} <= allowed


def test_machine_facts_agree_with_ec2s_own_descriptions():
    for name, described in INSTANCE_TYPES.items():
        network = described["NetworkInfo"]
        efa = network.get("EfaSupported") and (
            network["EfaInfo"]["MaximumEfaInterfaces"],
            network["MaximumNetworkCards"],
        )
        assert machines.efa_of(name) == (efa or None), name
        assert machines.can_cluster(name) == (
            "cluster" in described["PlacementGroupInfo"]["SupportedStrategies"]
        ), name
        if not name.startswith("mac"):
            assert is_arm(name) == (
                "arm64" in described["ProcessorInfo"]["SupportedArchitectures"]
            ), name


def test_efa_is_on_every_card_that_has_it_at_a_device_that_the_card_has():
    for name, described in INSTANCE_TYPES.items():
        if efa := machines.efa_of(name):
            interfaces = plans.efa_interfaces(name)
            room = [c["MaximumNetworkInterfaces"] for c in described["NetworkInfo"]["NetworkCards"]]
            assert sum(i.kind.startswith("efa") for i in interfaces) == efa.interfaces, name
            assert all(i.device < room[i.card] for i in interfaces), name
            assert len({i[:2] for i in interfaces}) == len(interfaces), name
            assert [i[:2] for i in interfaces if i.kind != "efa-only"] == [(0, 0)], name
            assert all(room[i.card] == 1 for i in interfaces[1:] if i.device == 0), name


def test_no_address_is_attached_to_what_may_not_be_the_primary_interface():
    hpc = {"machine": "hpc6id.32xlarge", "gpu": None}
    with pytest.raises(BadInput, match="private: true"):
        declared({}, **hpc)
    assert (
        len(declared({"private": True}, **hpc)["LaunchTemplate", "-launch"]["networkInterfaces"])
        == 2
    )
