"""A program of the user's own, which makes its fleet's network and bucket, on the test cloud."""

import pytest

from tests.review.support import OHIO, commit, preview, rules_broken
from tests.review.test_live import cloud, on_aws
from tests.support.recovery import assert_counted_to, counting_job, history, node_ids, wait_at

__all__ = ["cloud", "on_aws"]

pytestmark = [pytest.mark.slow, pytest.mark.aws]

KEY = "from gpufleet.remote.openssh import operator_public_key as key; print(key())"
PROGRAM = """
import pulumi
from pulumi_aws import s3
from gpufleet.components import aws
from gpufleet.spec.fleet import Fleet
from gpufleet.spec.placement import Placement

network = aws.Network("lab", aws.NetworkArgs("us-east-2", ["use2-az1"]))
data = s3.Bucket("gpufleet-data")  # the manual's policy lets its user make no other
options = {{
    "vpc_id": network.vpc_id,
    "subnets": network.public_subnet_ids,
    "s3_read": pulumi.Output.concat("s3://", data.bucket),
}}
aws.AwsFleet("gpus", Fleet(nodes=1, ssh_keys=[{key!r}], aws=options), Placement(**{place}))
"""
LATE = """
s3.Bucket("new").id.apply(
    lambda _: aws.AwsFleet("late", Fleet(nodes=8, ssh_keys=[{key!r}]), Placement(**{place})))
"""


def test_its_fleet_takes_outputs_is_previewed_live_and_outlasts_a_preemption(on_aws, cloud):
    key = on_aws.run("python", "-c", KEY).stdout.strip()
    program = PROGRAM.format(key=key, place=OHIO)
    on_aws.write("stacks/__main__.py", program)
    on_aws.write("gpufleet-rules.yaml", "max_usd_per_hour: 1\n")
    on_aws.shell(
        "pulumi stack init own; pulumi config set aws:region us-east-2\n"
        "pulumi up --yes --skip-preview"
    )
    commit(on_aws.root)

    on_aws.write("stacks/__main__.py", program + LATE.format(key=key, place=OHIO))
    live = preview(on_aws, code=1)["own"]
    assert live["mode"] == "live", live["notes"]
    assert (live["usd_per_hour_before"], live["usd_per_hour_after"]) == (0.16, 1.44)
    assert ("cost-ceiling", "error") in rules_broken(live)

    counting_job(on_aws, "own", stops=[3], end=5)
    run = on_aws.start("run", "job.yaml", "--yes", "--json", "--output", "got")
    wait_at(run, 1, 3, nodes=1)
    cloud.preempt(*node_ids(on_aws))

    assert run.finish() == 0, run.stderr
    assert history(run.stdout) == [(None, "preempted"), (2, "succeeded")]
    assert_counted_to(5, on_aws.root / "got", nodes=1)
    assert (len(cloud.ledger()), len(cloud.machines())) == (2, 1)
