"""A run under the deadline policy, on the wall clock."""

import json

import pytest

from gpufleet.records import history
from tests.policy.support import records_of
from tests.support.recovery import counting_job, node_ids, wait_at
from tests.support.workspace import CATALOG


@pytest.mark.slow
@pytest.mark.aws
def test_the_policy_on_aws_passes_a_refusal_and_spends_its_last_attempt_on_demand(
    workspace, cloud, monkeypatch
):
    fleet = {"clouds": ["aws"], "gpu": "T4", "regions": ["us-east-2"]}
    limits = {"work": "5h", "deadline": "6h", "max_attempts": 2}
    counting_job(workspace, fleet, stops=[3], end=6, limits=limits)
    cloud.refuse_launch("InsufficientInstanceCapacity", zone_id="use2-az1", market="spot")
    run = workspace.start("run", "job.yaml", "--catalog", CATALOG, "-y", "--json", "-o", "got")
    wait_at(run, 1, 3, nodes=1)
    decisions = workspace.json("status", "job")[0]["decisions"]
    assert [each["zone"] for each in decisions[:2]] == ["use2-az1", "use2-az2"]
    cloud.give_notice(lost := node_ids(workspace)[0])

    assert run.finish() == 0, run.stderr
    attempts = json.loads(run.stdout)["attempts"]
    assert [(each["market"], each["resumed_step"]) for each in attempts] == [
        ("spot", None),
        ("on-demand", 3),
    ]
    seen = history.since(records_of(workspace, monkeypatch), 0)
    assert [each.id for each in seen if each.outcome == "preempted"] == [lost]
    assert cloud.leftovers() == []
