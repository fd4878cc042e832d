"""Local nodes that share this machine's first GPU. `engines/test_training.py` uses it too."""

import re

import pytest

from gpufleet.benchmarks.results import Results
from tests.bench.test_workloads_on_nodes import write_scenario
from tests.support.workspace import wait_until

pytestmark = pytest.mark.slow

FLEET = {"clouds": ["local"], "gpu": "T4:1", "nodes": 2, "market": "spot"}
SUM_OVER_NCCL = """
import torch, torch.distributed as dist

dist.init_process_group("nccl")
total = torch.tensor(dist.get_rank() + 1, device="cuda")
dist.all_reduce(total)
print(f"the sum is {total.item()} on {total.device}", flush=True)
dist.destroy_process_group()
"""
BUSY = """
import torch

square = torch.rand(4096, 4096, device="cuda")
print("multiplying", flush=True)
while True:
    (square @ square).sum().item()
"""
TRIAL = """
import os, torch

total = torch.full((3,), int(os.environ["N"]), device="cuda").sum().item()
print(f"{total} on {torch.cuda.device_count()} GPU")
"""


@pytest.fixture(autouse=True)
def one_gpu(workspace):
    workspace.env["CUDA_VISIBLE_DEVICES"] = "0"


def test_two_nodes_pass_the_gate_and_join_over_nccl(workspace):
    workspace.write("add.py", SUM_OVER_NCCL)
    # The built-in tests leave local nodes alone.
    write_scenario(workspace, "gate", {name: (name, {}) for name in ("Matmul", "AllReduce")})
    accept = {"scenario": "gate.toml", "min_ratio": 0.1}
    workspace.job(fleet=FLEET, accept=accept, engine="torchrun", run="python add.py")

    done = workspace.gpufleet("run", "job.yaml", "-o", "out")

    assert done.stderr.count("the sum is 3 on cuda:0") == 2
    outcomes = [o for n in "12" for o in Results.read(workspace.root / "out/accept" / n).outcomes]
    assert {outcome.workload for outcome in outcomes} == {"Matmul", "AllReduce"}
    assert all("GPU" in outcome.measurement.metric for outcome in outcomes)


def test_the_pytorch_workloads_measure_the_gpu(workspace):
    workloads = {
        "Matmul": {},
        "MemoryBandwidth": {},
        "AllReduce": {"minbytes": "1M", "maxbytes": "16M", "iters": 3},
        "Training": {"steps": 3, "warmup_steps": 1, "layers": 2},
    }
    workspace.stack("pair", **FLEET)
    workspace.gpufleet("up", "--stack", "pair", "--yes")
    write_scenario(workspace, "gpu", {name: (name, args) for name, args in workloads.items()})

    done = workspace.json("bench", "run", "--stack", "pair", "--test-scenario", "gpu.toml")

    outcomes = Results.read(workspace.root / done["output_dir"]).outcomes
    assert [(o.id, o.status) for o in outcomes] == [(name, "passed") for name in workloads]
    assert all("GPU" in outcome.measurement.metric for outcome in outcomes)


def test_each_trial_of_a_sweep_gets_a_gpu(workspace):
    workspace.write("trial.py", TRIAL)
    workspace.job(
        fleet=FLEET, matrix={"N": [1, 2, 3]}, run="python trial.py > sum", outputs=["sum"]
    )

    workspace.gpufleet("run", "job.yaml", "-o", "out")

    sums = sorted(path.read_text() for path in workspace.root.glob("out/**/sum"))
    assert sums == [f"{total} on 1 GPU\n" for total in (3, 6, 9)]


def test_the_watch_shows_a_busy_gpu(workspace):
    workspace.write("busy.py", BUSY)
    workspace.job(fleet=FLEET | {"nodes": 1}, run="python busy.py")
    workspace.start("run", "job.yaml").wait_for("multiplying")

    watcher = workspace.start("status", "--watch")

    wait_until(lambda: re.search(r"job +running +1 running +[1-9]\d*%", watcher.stdout), 60)
