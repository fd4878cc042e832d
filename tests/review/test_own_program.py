"""Fleets that a program declares itself are priced and checked like those in stack files."""

import pytest

from gpufleet.review.checks import Evidence, findings
from gpufleet.review.components import bill_of
from gpufleet.review.rules import Rules
from gpufleet.review.steps import PulumiPlan
from gpufleet.review.subjects import Side, Subject
from tests.review.support import OHIO, commit, preview, rules_broken, survey
from tests.unit.test_aws_components import KEY

SURVEY = survey()
PROGRAM = f"""
from pulumi_aws import ec2
from gpufleet.components import aws, gcp, program
from gpufleet.spec.fleet import Fleet
from gpufleet.spec.placement import Placement
from gpufleet.spec.terms import Gpu

def on_aws(name, nodes, **options):
    fleet = Fleet(nodes=nodes, ssh_keys=["{KEY}"], ssh_cidrs=["10.1.0.0/16"], aws=options)
    aws.AwsFleet(name, fleet, Placement(**{OHIO | {"usd_per_hour": 0}}))
"""
PARTS = """
vpc = ec2.Vpc("ours")
subnet = ec2.Subnet("ours", vpc_id=vpc.id)
subnet.id.apply(lambda id: on_aws("late", 3, vpc_id="vpc-1", subnets={"use2-az1": id}))
aws.Nodes("bare", aws.NodesArgs(
    4, "g4dn.xlarge", "on-demand", "use2-az1", "ami-1", subnet.id, "sg-1", "key", ""))
gcp.Nodes("bare", gcp.NodesArgs("lab-gpus", 2, gcp.MachineArgs(
    "g2-standard-4", "us-central1-b", "image", "subnet", "tag", [], Gpu("L4"), "spot")))
"""


def declare(workspace, lines):
    workspace.write("stacks/__main__.py", f"{PROGRAM}\n{lines}\n")


def nodes_usd(report):
    return report["usd_per_hour_before"], report["usd_per_hour_after"]


@pytest.mark.slow
@pytest.mark.parametrize("file", ["stacks/Pulumi.default.yaml", None])
def test_a_fleet_that_grows_in_code_meets_the_ceiling(workspace, file):
    if file:
        workspace.write(file, "config:\n  aws:region: us-east-2\n")
    workspace.write("gpufleet-rules.yaml", "max_usd_per_hour: 1\n")
    declare(workspace, "on_aws('gpus', 2)")
    commit(workspace.root)
    declare(workspace, "on_aws('gpus', 8)")

    found = preview(workspace, code=1)["default"]

    assert nodes_usd(found) == (0.32, 1.28)
    assert found["cost_after"]["items"]["disks"] == pytest.approx(8 * 200 * 0.08 / 730, abs=1e-5)
    assert rules_broken(found) == {("cost-ceiling", "error")}


@pytest.mark.slow
def test_components_beside_the_stack_files_fleet_count_and_a_failure_is_unknown(workspace):
    workspace.stack("dev")
    rules = "max_usd_per_hour: 3\ngpus: [T4]\nseverity: {preview-failed: off}\n"
    workspace.write("gpufleet-rules.yaml", rules)
    commit(workspace.root)
    declare(workspace, f"program.main()\n{PARTS}")

    found = preview(workspace, code=1)["dev"]

    on_gcp = next(o for o in SURVEY.catalog.offers() if o.place[2:] == GCP_PLACE).usd_per_hour
    assert nodes_usd(found) == pytest.approx((0.06, 0.06 + 3 * 0.16 + 4 * 0.526 + 2 * on_gcp))
    assert rules_broken(found) >= {("cost-ceiling", "error"), ("allowed-gpus", "error")}

    declare(workspace, "raise SystemExit(3)")
    failed = preview(workspace, code=1)["dev"]
    assert nodes_usd(failed) == (0.06, None)
    assert ("cost-ceiling", "error") in rules_broken(failed)


GCP_PLACE = ("us-central1-b", "g2-standard-4", "l4:1", "spot")


def resource(types, name="gpus", **inputs):
    urn = f"urn:pulumi:dev::team::{'$'.join(types)}::{name}"
    parent = {"parent": resource(types[:-1])["urn"]} if types[1:] else {}
    custom = not types[-1].startswith("gpufleet:")
    return {"urn": urn, "type": types[-1], "custom": custom, "inputs": inputs, **parent}


FLEET, NODES = "gpufleet:aws:Fleet", "gpufleet:aws:Nodes"
INSTANCE = "aws:ec2/instance:Instance"


@pytest.mark.parametrize(
    "unknown",
    [
        resource([FLEET], aim={**OHIO, "machine": "p9.48xlarge"}, options={}),
        resource([FLEET], aim="[secret]"),
        resource([FLEET], aim=OHIO, options={"nodes": "04da6b54-80e4-46f7-96ec-b56ff0331ba9"}),
        resource([NODES]),
        resource([NODES], count=1, zone="use2-az9", machine="g4dn.xlarge", market="spot"),
    ],
)
def test_what_cannot_be_read_or_priced_is_unknown_and_passes_no_ceiling(unknown):
    known = resource([FLEET], "known", aim=OHIO, options={})
    bill = bill_of([known, unknown], lambda clouds: SURVEY)
    assert (bill.cost.items["nodes"], bill.cost.total_usd_per_hour) == (None, None)
    subject = Subject("stack", None, Side("x", None))
    seen = Evidence(subject, None, None, bill.cost, PulumiPlan("declared"), components=bill.fleets)
    assert [found.rule for found in findings(seen, Rules(max_usd_per_hour=999))] == ["cost-ceiling"]


def test_a_fleet_in_a_state_without_its_options_is_priced_by_its_nodes():
    state = [
        resource([FLEET], aim=OHIO, shared_storage="none"),
        resource([FLEET, NODES]),
        *(resource([FLEET, NODES, INSTANCE], f"gpus-node-{rank}") for rank in range(3)),
    ]
    assert bill_of(state, lambda clouds: SURVEY).cost.items["nodes"] == 0.48


def test_gateways_and_shared_files_that_stand_alone_are_priced():
    gateway, files = "gpufleet:aws:Gateway", "gpufleet:gcp:SharedStorage"
    parts = [
        resource([gateway, INSTANCE]),
        resource([gateway, "aws:ec2/natGateway:NatGateway"]),
        resource([files, "gcp:filestore/instance:Instance"], fileShares={"capacityGb": 2048}),
    ]
    assert bill_of(parts, lambda clouds: SURVEY).cost.items == pytest.approx(
        {"nodes": 0, "addresses": 0.0663, "shared_storage": 2048 * 0.16 / 730}, abs=1e-6
    )
