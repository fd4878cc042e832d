"""Runs that are interrupted, on the local cloud."""

import json
from pathlib import Path

import pytest

from gpufleet.clouds.local import destroy_folder
from tests.local.test_run import assert_nothing_is_left
from tests.support.recovery import (
    assert_counted_to,
    counting_job,
    freeze,
    history,
    node_ids,
    wait_at,
)
from tests.support.workspace import REPOSITORY, wait_until

pytestmark = pytest.mark.slow

ONE = {"clouds": ["local"], "market": "spot"}
TWO = ONE | {"nodes": 2}
RUN = ("run", "job.yaml", "--json", "--output", "got")


@pytest.mark.core
def test_a_run_goes_on_through_notices_losses_and_moves(workspace):
    counting_job(workspace, TWO, stops=[3, 7, 9, 11], end=14)
    run = workspace.start(*RUN)
    wait_at(run, 1, 3)
    first = node_ids(workspace)
    assert "there is no rank 2" in workspace.gpufleet("preempt", "job", "--node=2", code=2).stderr
    assert "stays in sim-east-a" in workspace.gpufleet("migrate", "job", "--to=x", code=2).stderr

    workspace.gpufleet("preempt", "job", "--node", "1")  # both ranks commit, and exit with 0
    wait_at(run, 2, 7)
    second = node_ids(workspace)
    assert (second[0] == first[0], second[1] == first[1]) == (True, False)

    workspace.gpufleet("preempt", "job", "--no-notice")  # rank 1 commits step 7 in vain
    wait_at(run, 3, 9)
    assert workspace.json("checkpoint", "now", "job")["step"] == 9

    assert workspace.json("migrate", "job", "--to", "SIM-WEST*")["step"] == 9
    wait_at(run, 4, 11)
    workspace.gpufleet("preempt", "job", "--sold-out")

    assert run.finish() == 0, run.stderr
    assert history(run.stdout) == [
        (None, "preempted"),
        (3, "node-lost"),
        (6, "migrated"),
        (9, "preempted"),
        (11, "succeeded"),
    ]
    zones = [attempt["zone"] for attempt in json.loads(run.stdout)["attempts"]]
    assert zones == ["sim-east-a"] * 3 + ["sim-west-a", "sim-east-a"]
    assert_counted_to(14, workspace.root / "got")
    logs = workspace.gpufleet("logs", "job", "--node", "0").stdout
    assert [line[-2:].strip() for line in logs.splitlines() if "begins" in line] == [
        *("0", "3", "6", "9", "11")
    ]
    assert_nothing_is_left(workspace)


def test_a_node_lost_in_the_deploy_and_a_hung_one_are_replaced(workspace):
    counting_job(workspace, ONE, stops=[3], end=5, limits={"hung_after": "20s"})
    run = workspace.start(*RUN)
    run.wait_for("Deploying")
    [node] = workspace.home.glob("local/node-*")
    destroy_folder(str(node))
    wait_at(run, 1, 3, nodes=1)
    assert "rank 0 was lost before the job started" in run.stderr

    freeze(*node_ids(workspace))

    assert run.finish() == 0, run.stderr
    assert history(run.stdout) == [(None, "node-hung"), (2, "succeeded")]
    assert_counted_to(5, workspace.root / "got", nodes=1)
    assert_nothing_is_left(workspace)


def test_a_controller_that_dies_in_mid_move_is_followed_by_one_that_finishes_it(workspace):
    counting_job(workspace, ONE, stops=[3], end=5)
    run = workspace.start(*RUN)
    wait_at(run, 1, 3, nodes=1)
    workspace.gpufleet("preempt", "job", "--sold-out")
    run.wait_for("spot sim.cpu in sim-west-a")
    run.process.kill()
    run.finish()

    report = workspace.json(*RUN)

    assert history(report) == [(None, "preempted"), (3, "succeeded")]
    assert report["attempts"][1]["zone"] == "sim-west-a"
    assert_counted_to(5, workspace.root / "got", nodes=1)
    assert_nothing_is_left(workspace)


def test_of_two_controllers_one_recovers_and_the_other_changes_nothing(workspace):
    workspace.env["PULUMI_BACKEND_URL"] = f"file://{workspace.user_home}"
    counting_job(workspace, ONE, stops=[3], end=5)
    first = workspace.start(*RUN)
    wait_at(first, 1, 3, nodes=1)
    for lock in (workspace.home / "locks").iterdir():  # as if the second were on another machine
        lock.unlink()
    second = workspace.start("attach", "job", "--json")
    second.wait_for("waits at 3")

    workspace.gpufleet("preempt", "job")

    winner, loser = sorted((first, second), key=lambda run: run.finish())
    assert "has taken over this run" in loser.stderr
    assert "Releasing" not in loser.stderr
    assert history(winner.stdout) == [(None, "preempted"), (3, "succeeded")]
    assert_nothing_is_left(workspace)


def test_a_stack_is_mended_for_its_job_until_the_attempts_are_used_up(workspace):
    workspace.stack("train", **ONE)
    workspace.gpufleet("up", "--stack", "train")
    counting_job(workspace, "train", stops=[3, 5], end=9, limits={"max_attempts": 2})
    run = workspace.start(*RUN)
    for attempt, step in ((1, 3), (2, 5)):
        wait_at(run, attempt, step, nodes=1)
        workspace.gpufleet("preempt", "job", "--no-notice")

    assert run.finish() == 1
    assert history(run.stdout) == [(None, "node-lost"), (2, "node-lost")]
    assert "limits.max_attempts (2) is used up" in run.stderr
    assert_counted_to(4, workspace.root / "got", nodes=1)  # they travelled with the last commit


def test_a_stacks_node_is_replaced_from_the_runs_own_catalog(workspace):
    usual = (REPOSITORY / "src/gpufleet/clouds/local/vms.csv").read_text()
    mine = workspace.write("../prices/local/vms.csv", usual.replace("sim.", "own.")).parents[1]
    workspace.stack("train", **ONE)
    workspace.gpufleet("up", "--stack", "train", "--catalog", mine)
    counting_job(workspace, "train", stops=[3], end=5)
    run = workspace.start(*RUN, "--catalog", mine)
    wait_at(run, 1, 3, nodes=1)

    workspace.gpufleet("preempt", "job", "--no-notice")

    assert run.finish() == 0, run.stderr
    assert workspace.inventory("train")["machine"] == "own.cpu"


def test_a_stack_that_its_owner_destroys_is_not_built_again(workspace):
    workspace.stack("train", **ONE)
    workspace.gpufleet("up", "--stack", "train")
    counting_job(workspace, "train", stops=[3], end=9, secrets=["TOKEN"])
    workspace.env["TOKEN"] = "a secret"
    run = workspace.start(*RUN)
    wait_at(run, 1, 3, nodes=1)
    run.process.kill()
    workspace.shell("pulumi destroy --stack train --yes --skip-preview")

    token = workspace.env.pop("TOKEN")
    assert "TOKEN" in workspace.gpufleet("attach", "job", code=1).stderr
    workspace.env["TOKEN"] = token

    assert "the stack train was destroyed" in workspace.gpufleet("attach", "job", code=1).stdout
    assert_nothing_is_left(workspace)


SAVE_THREE_STEPS = """
    echo "begins at ${GPUFLEET_RESUME_STEP:-zero}"
    [ -z "$GPUFLEET_RESUME_FROM" ] || exit 4
    for step in 1 2 3; do
      echo "weights of step $step on rank $GPUFLEET_RANK" > "$GPUFLEET_CHECKPOINT_DIR/w"
      gpufleet-commit $step
      until gpufleet checkpoint list "$STORE" --json | grep -q "\\"step\\": $step"; do :; done
    done
    [ "$GPUFLEET_RANK" = 0 ] || exit 3
"""


def damage(store, text):
    found = [path for path in store.rglob("*") if path.is_file() and text in path.read_bytes()]
    assert found
    for path in found:
        path.write_bytes(path.read_bytes().replace(text, text.upper()))


def test_a_failed_job_is_not_retried_but_resumes_when_it_is_run_again(workspace):
    workspace.stack("train", **TWO)
    workspace.gpufleet("up", "--stack", "train")
    store = workspace.root / "my store"
    job = {"stack": "train", "run": SAVE_THREE_STEPS, "env": {"STORE": str(store)}}
    workspace.job(**job, checkpoint={"store": "my store", "per_node": True, "keep": 9})
    assert history(workspace.json(*RUN, code=3)) == [(None, "failed")]

    damage(store, b"step 3 on rank 1")
    done = workspace.gpufleet(*RUN, code=4)
    assert history(done.stdout) == [(3, "checkpoint-damaged"), (2, "failed")]
    assert "all ranks fall back from step 3" in done.stderr
    assert "begins at 3" not in done.stderr

    workspace.write("a change.py", "")
    assert "--resume" in workspace.gpufleet(*RUN, code=2).stderr
    assert "the steps are 1, 2, 3" in workspace.gpufleet(*RUN, "--from-step=7", code=2).stderr
    assert history(workspace.json(*RUN, "--from-step=1", code=4)) == [(1, "failed")]

    damage(store, b"on rank 0")
    done = workspace.gpufleet(*RUN, "--resume", code=1)
    assert "will not start again from zero" in done.stderr
    assert "begins at" not in done.stderr
    assert {reason for _, reason in history(done.stdout)} == {"checkpoint-damaged"}

    assert "begins at zero" in workspace.gpufleet(*RUN, "--fresh", code=3).stderr
    nodes = [Path(node["id"]) for node in workspace.inventory("train")["nodes"]]
    wait_until(lambda: not workspace.processes(), seconds=30)
    assert [path for node in nodes for path in node.glob(".gpufleet/runs/*/checkpoint")] == []


def test_a_job_whose_outputs_were_lost_just_after_its_success_resumes(workspace):
    counting_job(workspace, {}, stops=[3], end=5)
    run = workspace.start("run", "job.yaml", "--output", "got", "--json")
    wait_at(run, 1, 3, nodes=1)
    [node], [record] = node_ids(workspace), workspace.home.glob("state/.gpufleet/**/000001")
    (obstacle := record / "logs").touch()  # it holds the collection up
    [work] = Path(node).glob(".gpufleet/jobs/*/work")
    (work / "proceed").touch()
    run.wait_for("a store is out of reach")

    destroy_folder(node)
    obstacle.unlink()

    assert run.finish() == 0
    assert_counted_to(5, workspace.root / "got", nodes=1)
    assert history(run.stdout) == [(None, "node-lost"), (4, "succeeded")]
