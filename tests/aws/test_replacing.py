"""Nodes that take an hour to end, and nodes that come up with a GPU missing."""

import json
from pathlib import Path

import pytest

from tests.aws.test_failover import NO_CAPACITY, TWO_T4
from tests.support.recovery import assert_counted_to, counting_job, node_ids, wait_at
from tests.support.workspace import CATALOG, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.aws]

RUN = ("run", "job.yaml", "--catalog", CATALOG, "--yes", "--json", "--output", "got")
NO_GPU = "echo 0 > /run/testcloud/visible-gpus"
WAITING = "to end the machines that were released"
SCRIPT = """
import sys
from gpufleet.errors import GpufleetError
from gpufleet.tasks import Run

try:
    with Run("box", {"clouds": "aws", "gpu": "T4"}, catalog=sys.argv[1]) as run:
        run.task()
except GpufleetError as error:
    print(error)
"""


def test_no_recovery_waits_for_a_machine_to_end_unless_it_holds_the_quota(workspace, cloud):
    cloud.set_times(termination=3600)
    counting_job(workspace, TWO_T4, stops=[3, 5, 7, 9], end=10)
    run = workspace.start(*RUN)
    wait_at(run, 1, 3)

    cloud.refuse_launch("MaxSpotInstanceCountExceeded")
    survivor, lost = node_ids(workspace)
    cloud.preempt(lost)
    run.wait_for(WAITING)
    cloud.clear_faults()
    cloud.finish_ending()
    wait_at(run, 2, 5)
    assert survivor in cloud.machines()

    cloud.refuse_launch(NO_CAPACITY, zone_id="use2-az1")
    cloud.refuse_launch(NO_CAPACITY, zone_id="use2-az2", after=1)
    cloud.preempt(survivor)
    wait_at(run, 3, 7)

    cloud.refuse_launch(NO_CAPACITY, region="us-east-2")
    cloud.preempt(node_ids(workspace)[0])
    wait_at(run, 4, 9)

    cloud.preempt(node_ids(workspace)[1])
    run.wait_for("Destroying the fleet")
    wait_until(lambda: not cloud.machines())
    states = [cloud.state(row["id"]) for row in cloud.ledger() if row["id"] != lost]
    assert states == ["shutting-down"] * 8
    cloud.finish_ending()

    assert run.finish() == 0, run.stderr
    zones = [attempt["zone"] for attempt in json.loads(run.stdout)["attempts"]]
    assert zones == ["use2-az1", "use2-az1", "use2-az3", "use1-az4", "use1-az4"]
    assert_counted_to(10, workspace.root / "got")
    assert cloud.leftovers() == []


def test_a_replacement_with_no_gpu_is_replaced_beside_the_survivor(workspace, cloud):
    counting_job(workspace, TWO_T4, stops=[3, 5], end=6)
    run = workspace.start(*RUN)
    wait_at(run, 1, 3)
    survivor, lost = node_ids(workspace)

    cloud.bake_into_images(NO_GPU)
    cloud.preempt(lost)
    run.wait_for("node 1 failed the deploy, and is replaced: ")
    cloud.bake_into_images("")

    wait_at(run, 2, 5)
    assert node_ids(workspace)[0] == survivor
    workspace.gpufleet("down", "job")
    assert cloud.leftovers() == []


def test_a_fleet_with_no_gpus_is_tried_in_three_regions_and_reported(workspace, cloud):
    workspace.job(fleet=TWO_T4 | {"nodes": 1}, run="true")
    cloud.bake_into_images(NO_GPU)

    said = workspace.gpufleet(*RUN, code=1).stderr

    *errors, rest = said.rpartition("keep failing the deploy:\n")[2].splitlines()[:4]
    assert [line.split()[0] for line in errors] == ["use2-az1:", "use1-az4:", "usw2-az1:"]
    assert all("with 1 GPU, but its driver sees 0" in line for line in errors)
    assert Path(rest.removeprefix("The rest is in ")).read_text().count("Check the GPUs") >= 3
    assert cloud.leftovers() == []


def test_a_script_replaces_its_new_node_twice_and_leaves_nothing(workspace, cloud):
    workspace.write("script.py", SCRIPT)
    cloud.bake_into_images(NO_GPU)

    done = workspace.run("python", "script.py", CATALOG)

    assert "its driver sees 0" in done.stdout
    assert (len(cloud.ledger()), cloud.leftovers()) == (3, [])
