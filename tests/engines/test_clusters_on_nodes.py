"""Real Ray, Open MPI and Slurm, side by side on two nodes of the AWS test cloud."""

import json
import re
import shutil
from pathlib import Path

import pytest

from tests.support.fixtures import cloud, workspace
from tests.support.manual import line, typed
from tests.support.recovery import history
from tests.support.workspace import CATALOG, deploy_changes, wait_until
from tests.testcloud.setup import ENGINE_WHEELS

__all__ = ["cloud", "workspace"]

pytestmark = [pytest.mark.slow, pytest.mark.aws]

DAEMONS = {"gcs_server", "raylet", "orted", "munged", "slurmctld", "slurmd", "slurmstepd"}
SECRET = "s3cret-of-the-job"
BATCH = "#!/bin/bash\n#SBATCH --nodes 2 --gpus-per-node 1\nsrun python clustered.py slurm\n"
SCRIPTS = {
    "ray": "python clustered.py ray",
    "mpi": "mpirun python clustered.py mpi",
    "slurm": "sbatch --wait batch.sh || { cat slurm-*.out; exit 1; }",
}
EXIT_CODES = {"ray": 0, "mpi": 7, "slurm": 0}


def test_each_engine_runs_a_job_and_takes_a_replaced_node_back_in(workspace, cloud):
    fleet = {"clouds": ["aws"], "gpu": "T4", "nodes": 2, "market": "spot", "regions": ["us-east-2"]}
    workspace.stack("train", **fleet, aws={"s3_write": "s3://steps"})
    workspace.gpufleet("up", "--stack", "train", "--catalog", CATALOG, "--yes")
    deployed = workspace.shell(line("gpufleet_engine=slurm") + " -vvv")
    head_id, lost_id = machine_ids(workspace)
    head, lost = cloud.node(head_id), cloud.node(lost_id)
    key = head.run("cat /home/ubuntu/.gpufleet/engines/slurm/key", check=True).stdout
    assert len(key) == 64
    assert key not in deployed.stdout + deployed.stderr + head.run("ps -eww -o args").stdout

    write_jobs(workspace, cloud)
    run_until_preempted(workspace, cloud, head, lost, lost_id)
    runs = {"ray": workspace.start("attach", "ray", "--json")}
    runs["ray"].wait_for("Resuming from step")  # it has replaced the node for all three
    runs |= {engine: workspace.start("attach", engine, "--json") for engine in ("mpi", "slurm")}

    exit_codes = {engine: run.finish() for engine, run in runs.items()}
    assert exit_codes == EXIT_CODES, "\n".join(run.stderr for run in runs.values())
    nodes = [cloud.node(id_) for id_ in machine_ids(workspace)]
    assert lost_id not in machine_ids(workspace)
    hosts = [node.run("hostname").stdout.strip() for node in nodes]
    for engine, run in runs.items():
        assert_resumed_on_both_nodes(workspace, engine, run, hosts)

    # The jobs' deploys have also taken the replacement into the Slurm that stands.
    assert deploy_changes(workspace, "train") == []
    workspace.gpufleet(*typed("train --engine slurm"))
    nodes[0].write_file("/home/ubuntu/bench.sh", "#!/bin/sh\nsrun hostname > out\n")
    workspace.gpufleet(*typed("sbatch --wait"))
    assert sorted(nodes[0].run("cat /home/ubuntu/out").stdout.split()) == sorted(hosts)
    gpus = workspace.gpufleet(*typed("exec train -- nvidia-smi")).stdout
    assert sorted(re.findall(r"\[(\d)\] GPU 0: .*T4", gpus)) == ["0", "1"], gpus
    workspace.gpufleet("deploy", "--stack", "train", "--engine", "mpi")
    said = workspace.gpufleet("ssh", "train", "--node", "1", "mpirun hostname").stdout
    assert sorted(said.split()) == sorted(hosts)

    workspace.gpufleet(*typed("train --engine none"))
    for node in nodes:
        wait_until(lambda node=node: DAEMONS.isdisjoint(node.run("ps -eo comm").stdout.split()))
        assert node.run("ls -d /tmp/gpufleet-* /dev/shm/gpufleet-* /etc/slurm/*m.conf").stdout == ""
        assert node.run(f"grep -rlF {SECRET} /home/ubuntu/.gpufleet/runs").stdout == ""


def machine_ids(workspace):
    return [node["id"] for node in workspace.inventory("train")["nodes"]]


def write_jobs(workspace, cloud):
    shutil.copy(Path(__file__).with_name("clustered.py"), workspace.write("code/clustered.py", ""))
    workspace.write("code/batch.sh", BATCH)
    shutil.copytree(ENGINE_WHEELS, cloud.folder / "shares/wheels")
    cloud.create_bucket("steps")
    workspace.env["TOKEN"] = SECRET
    pip = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": "/run/testcloud/shares/wheels"}
    own = {
        "ray": {"ray": {"profile": "relaxed", "settings": {"health_check_failure_threshold": 17}}},
        "mpi": {"setup": "pip install -q mpi4py"},
    }
    for engine, script in SCRIPTS.items():
        after = f"echo the script has run; gpufleet-commit 2; exit {EXIT_CODES[engine]}"
        workspace.job(
            engine,
            stack="train",
            work_dir="code",
            engine=engine,
            run=f"{script}\n{after}",
            env=pip | {"PIP_NO_COMPILE": "0"},  # pip's way to say yes
            secrets=["TOKEN"],
            outputs=["found.json"],
            checkpoint={"store": f"s3://steps/{engine}"},
            **own.get(engine, {}),
        )


def run_until_preempted(workspace, cloud, head, lost, lost_id):
    """With no controller at the notice: one job's would release the node under the others."""
    homes = [Path(f"/proc/{node.pid}/root/home/ubuntu/.gpufleet") for node in (head, lost)]
    runs = {
        engine: workspace.start("run", f"{engine}.yaml", "--catalog", CATALOG, "--output", engine)
        for engine in SCRIPTS
    }

    def all_are_waiting():
        for run in runs.values():
            assert run.process.poll() is None, run.stderr
        return sum(len([*home.glob("jobs/*/work/waiting")]) for home in homes) == 2 * len(runs)

    def all_have_ended():
        states = [state for home in homes for state in home.glob("runs/*/1/state.json")]
        return {json.loads(state.read_text())["phase"] for state in states} == {"ended"}

    wait_until(all_are_waiting, 900)
    for run in runs.values():
        run.process.kill()
        run.finish()
    cloud.give_notice(lost_id, seconds=1800)
    wait_until(all_have_ended)
    cloud.preempt(lost_id)


def assert_resumed_on_both_nodes(workspace, engine, run, hosts):
    end = "failed" if EXIT_CODES[engine] else "succeeded"
    assert history(run.stdout) == [(None, "preempted"), (1, end)], run.stderr
    assert re.findall(r"\[(\d)\] the script has run", run.stderr) == ["0"], run.stderr
    assert "the checkpoint of step 2 is saved" in run.stderr
    own = {"ray": {"gpu": "0", "threshold": 17}, "slurm": {"gpu": "0"}}.get(engine, {})
    for rank, host in enumerate(hosts):
        assert json.loads((workspace.root / f"{engine}/{rank}/found.json").read_text()) == own | {
            "rank": str(rank),
            "host": host,
            "size": 2,
            "python": f"/home/ubuntu/.gpufleet/jobs/{engine}/python",
            "secret": SECRET[::-1],
            "shards": ["shard-0", "shard-1"],
        }
