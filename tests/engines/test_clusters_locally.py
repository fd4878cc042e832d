"""Ray and Open MPI on the local cloud, in a network of their own with no route out."""

import os
import shutil

import pytest

from gpufleet.clouds.local import destroy_folder
from tests.ray_config.support import packets_with_no_route
from tests.support.manual import typed
from tests.support.workspace import REPOSITORY, Workspace, wait_until
from tests.testcloud.network import Network

pytestmark = pytest.mark.slow

CODE = "examples/engines"
PI = "pi is 3.14159, by ranks 0 1\n"


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    if os.geteuid() != 0 or not shutil.which("mpirun"):
        pytest.skip("these need Open MPI, and root to make a network namespace")
    with Network() as network:
        workspace = Workspace(tmp_path_factory.mktemp("engines"))
        workspace.prefix = network.prefix
        try:
            shutil.copytree(REPOSITORY / CODE, workspace.root / CODE)
            workspace.stack("two", clouds=["local"], nodes=2)
            workspace.gpufleet("up", "--stack", "two")
            yield workspace
        finally:
            workspace.kill_everything()


def run(workspace, engine, script, **fields):
    workspace.job(stack="two", work_dir=CODE, engine=engine, run=script, **fields)
    return workspace.gpufleet("run", "job.yaml", "--output", engine, code=None)


@pytest.mark.parametrize("command", [typed("ray.yaml"), typed("mpi.yaml")], ids=["ray", "mpi"])
def test_the_manuals_example_finds_pi(fleet, command):
    assert PI in fleet.gpufleet(*command).stderr


def test_mpi_runs_in_each_nodes_own_folder_and_the_script_gives_the_exit_code(fleet):
    script = """
        mpirun python pi_mpi.py
        mkdir -p "it's here" && mpirun mkdir -p "it's here" && cd "it's here"
        mpirun sh -c 'echo "$GPUFLEET_RANK $GREETING" > said'
        cat <<'PLAN'
PLAN
        exit 3
    """
    done = run(fleet, "mpi", script, env={"GREETING": "é $x #"}, outputs=["it's here"])

    assert (done.returncode, PI in done.stdout + done.stderr) == (3, True), done.stderr
    for rank in range(2):
        assert (fleet.root / f"mpi/{rank}/it's here/said").read_text() == f"{rank} é $x #\n"


def test_a_jobs_ray_runs_beside_one_that_stands_and_takes_a_replaced_node_in(fleet):
    strays_before = packets_with_no_route(fleet)
    fleet.gpufleet("deploy", "--stack", "two", "--engine", "ray")
    no_token = "RAY_AUTH_MODE=disabled python -c 'import ray; ray.init()' 2>&1 | grep -i token"
    script = f"python pi_ray.py; ss -Hltn > listening; ({no_token}) > refused || true"

    done = run(fleet, "ray", script, outputs=["listening", "refused"], ray={"profile": "relaxed"})

    assert (done.returncode, PI in done.stdout + done.stderr) == (0, True), done.stderr
    listening = (fleet.root / "ray/0/listening").read_text().splitlines()
    assert len(listening) > 4
    assert [line for line in listening if "127.0.0.1" not in line.split()[3]] == []
    assert "token" in (fleet.root / "ray/0/refused").read_text().lower()

    destroy_folder(fleet.inventory("two")["nodes"][1]["id"])
    fleet.gpufleet("up", "--stack", "two", "--yes")
    fleet.gpufleet("deploy", "--stack", "two")
    lives = "import ray; ray.init(); print(*sorted(node['Alive'] for node in ray.nodes()))"
    standing = f'. .gpufleet/engines/ray/env; python -c "{lives}"'
    wait_until(lambda: fleet.gpufleet("ssh", "two", standing).stdout.endswith("False True True\n"))

    fleet.gpufleet("deploy", "--stack", "two", "--engine", "none")
    wait_until(lambda: fleet.run("ss", "-Hltn").stdout == "")
    assert packets_with_no_route(fleet) == strays_before


def test_what_cannot_work_locally_is_refused_by_name(fleet):
    refused = run(fleet, "slurm", "true")
    assert refused.returncode == 2
    assert "slurm cannot run on the local cloud" in refused.stderr
    refused = fleet.gpufleet("deploy", "--stack", "two", "--engine", "mpi", code=2)
    assert "mpi cannot stand on the local cloud" in refused.stderr


SAVING = """
import signal, sys, time
signal.signal(signal.SIGTERM, lambda *_: (time.sleep(float(sys.argv[1])), sys.exit()))
print("is saving for", sys.argv[1], flush=True)
time.sleep(1000)
"""


def test_a_script_does_not_go_on_when_a_signal_has_ended_its_ranks(fleet):
    """Another process is slow to exit, so that the script has time to go on if it is spared."""
    inner = 'mpirun python -c "$SAVING" 0; echo goes on'
    script = f"python -c \"$SAVING\" 3 &\nbash -c '{inner}'\necho goes on"
    fleet.job(stack="two", work_dir=CODE, engine="mpi", run=script, env={"SAVING": SAVING})
    running = fleet.start("run", "job.yaml")
    wait_until(lambda: running.stderr.count("is saving for") == 3)

    fleet.gpufleet("down", "job")

    running.finish()
    assert "goes on" not in running.stderr
