"""Scenarios on two nodes of the AWS test cloud: over real SSH, and under a real Slurm."""

import json

import pytest

from tests.bench.scenarios import (
    NO_PUBLIC_DATA,
    PUBLIC,
    YEARS,
    assert_slept_in_order,
    by_id,
    depends,
    printed,
    scenario,
    shell,
    sleep,
    sleep_flags,
)
from tests.support import gpu_image
from tests.support.fixtures import cloud, workspace
from tests.support.workspace import CATALOG, REPOSITORY, wait_until

__all__ = ["cloud", "workspace"]

pytestmark = [pytest.mark.slow, pytest.mark.aws]

SLURM = ("--system-config", REPOSITORY / "examples/bench/slurm-on-a-stack.toml")
FIGURE = {"pattern": r"figure (\d+)"}


def test_scenarios_run_over_ssh_and_under_slurm(workspace, cloud):
    fleet = {"nodes": 2, "market": "spot", "regions": ["us-east-2"], "shared_storage": "scratch"}
    workspace.stack("train", clouds=["aws"], **fleet)
    workspace.gpufleet("up", "--stack", "train", "--catalog", CATALOG, "--yes")
    ids = [node["id"] for node in workspace.inventory("train")["nodes"]]
    nodes = [cloud.node(id_) for id_ in ids]

    under_slurm_every_end_is_told_apart(workspace, nodes)
    for year in YEARS if PUBLIC.is_dir() else ():
        assert_slept_in_order(year, workspace.json("bench", *sleep_flags(year), *SLURM))
    only_what_was_built_against_the_images_cuda_sees_it(workspace, nodes)
    a_dropped_connection_loses_nothing(workspace, nodes)
    a_lost_node_fails_only_its_own_test(workspace, cloud, ids[1], nodes[0])
    if not PUBLIC.is_dir():
        pytest.skip(NO_PUBLIC_DATA)


def under_slurm_every_end_is_told_apart(workspace, nodes):
    workspace.write("hook/h.toml", scenario(shell("h", "hostname"), name="hook"))
    entries = [
        shell("each", "echo figure 1$GPUFLEET_RANK", FIGURE, nodes=["main:pair:max_avail"]),
        shell("mpi", "echo $PMIX_RANK$LD_LIBRARY_PATH", {"launch": "mpi"}, num_nodes=2),
        shell("exits", "echo broken >&2; exit 3", nodes=["node-1"]),
        sleep("overdue", 600, time_limit="1s"),
        shell("cancelled", "scancel $SLURM_JOB_ID; sleep 600"),
    ]
    workspace.write("s.toml", scenario(*entries, job_status_check=False, pre_test="hook"))

    done = workspace.json("bench", "run", *SLURM, "--test-scenario", "s.toml", code=1)

    each, mpi, exits, overdue, cancelled = done["tests"]
    assert each["measurement"]["per_node"] == {"node-0": 10, "node-1": 11}, each
    assert sorted(printed(done, mpi).split()) == [rank + gpu_image.FOR_EFA for rank in "01"]
    assert exits["reason"] == "it exited with 3: broken"
    assert printed(done, exits, "pre_test/h/stdout.txt") == nodes[1].run("hostname").stdout
    assert overdue["reason"] == "it passed its time limit of 1s"
    assert cancelled["status"] == "failed"


def only_what_was_built_against_the_images_cuda_sees_it(workspace, nodes):
    show = "printenv LD_LIBRARY_PATH"
    nodes[0].write_file("/usr/local/bin/all_reduce_perf", f"#!/bin/sh\n{show}", mode="755")
    arguments = {"docker_image_url": "", "subtest_name": "all_reduce_perf"}
    nccl = {"id": "nccl", "test_template_name": "NcclTest", "cmd_args": arguments}
    entries = shell("ranks", show, {"launch": "mpi"}, num_nodes=2), nccl | {"nodes": ["node-0"]}
    workspace.write("s.toml", scenario(*entries, job_status_check=False))

    done = workspace.json("bench", "run", "--stack", "train", "--test-scenario", "s.toml", code=1)

    ranks, nccl = (printed(done, test).split() for test in done["tests"])
    assert (ranks, nccl) == ([gpu_image.FOR_EFA] * 2, [gpu_image.WITH_THE_TOOLKIT])


def a_dropped_connection_loses_nothing(workspace, nodes):
    waits = "echo >> /tmp/starts; until [ -e /tmp/go ]; do sleep 0.05; done; echo figure 7"
    later = shell("later", "true", num_nodes=2, dependencies=depends(start_post_comp="waits"))
    workspace.write("s.toml", scenario(shell("waits", waits, FIGURE, num_nodes=2), later))
    running = workspace.start("bench", "--stack", "train", "--test-scenario", "s.toml", "--json")
    running.wait_for("waits started")
    for node in nodes:
        node.drop_connections()
        node.run("touch /tmp/go", check=True)

    assert running.finish() == 0, running.stderr
    assert "node 1 dropped the connection" in running.stderr
    tests = by_id(json.loads(running.stdout))
    assert tests["waits"]["measurement"]["per_node"] == {"node-0": 7, "node-1": 7}
    assert tests["later"]["status"] == "passed"
    for node in nodes:
        assert node.run("cat /tmp/starts; ls /home/ubuntu/.gpufleet/bench/runs").stdout == "\n"


def a_lost_node_fails_only_its_own_test(workspace, cloud, lost_id, head):
    spared = shell("spared", "true", dependencies=depends(start_post_comp="hit"), nodes=["node-0"])
    entries = [shell("hit", "sleep 601", num_nodes=2), spared]
    workspace.write("s.toml", scenario(*entries, job_status_check=False))
    running = workspace.start("bench", "--stack", "train", "--test-scenario", "s.toml", "--json")
    running.wait_for("hit started")
    cloud.node(lost_id).drop_connections()
    cloud.preempt(lost_id)

    assert running.finish() == 1
    hit, spared = json.loads(running.stdout)["tests"]
    assert hit["reason"].startswith("node-1 was lost: node 1 is "), hit
    assert spared["status"] == "passed"
    wait_until(lambda: "sleep 601" not in head.run("ps -eo args").stdout)
