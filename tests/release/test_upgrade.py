"""What the first release's own code has started, today's code carries on with."""

import json
import subprocess
from contextlib import contextmanager

import pytest

from tests.support.recovery import assert_counted_to, counting_job, history, wait_at
from tests.support.workspace import REPOSITORY

pytestmark = pytest.mark.slow

RELEASE = "fd311d7"
TWO_NODES = {"nodes": 2, "market": "spot"}


@pytest.fixture
def released(workspace, tmp_path):
    """Within it, the workspace's commands are the release's. It needs the repository's history."""
    (source := tmp_path / "release").mkdir()
    archive = subprocess.check_output(["git", "archive", RELEASE], cwd=REPOSITORY)
    subprocess.run(["tar", "-x", "-C", source], input=archive, check=True)

    @contextmanager
    def in_use():
        workspace.env["PYTHONPATH"] = str(source / "src")
        where = workspace.run("python", "-c", "import gpufleet; print(gpufleet.__file__)").stdout
        assert where.startswith(str(source))
        yield
        del workspace.env["PYTHONPATH"]

    return in_use


def test_a_run_on_a_stack_is_attached_to_and_recovered_and_the_stack_destroyed(workspace, released):
    workspace.stack("box", clouds=["local"], **TWO_NODES)
    counting_job(workspace, "box", stops=[3], end=6)
    with released():
        workspace.gpufleet("up", "--stack", "box", "--yes")
        run = workspace.start("run", "job.yaml", "--output", "got")
        wait_at(run, 1, 3)
        run.process.kill()

    attached = workspace.start("attach", "job", "--json")
    attached.wait_for("waits at 3")
    workspace.gpufleet("preempt", "job", "--node", 1)

    assert attached.finish() == 0, attached.stderr
    assert history(attached.stdout) == [(None, "preempted"), (3, "succeeded")]
    assert_counted_to(6, workspace.root / "got")
    workspace.shell("pulumi destroy --stack box --yes --skip-preview")
    assert workspace.json("status") == []


def test_a_failed_run_is_resumed(workspace, released):
    counting_job(workspace, TWO_NODES, stops=[], end=4)
    job = json.loads((workspace.root / "job.yaml").read_text())
    workspace.job(**job | {"run": f"{job['run']}; exit 7"})
    with released():
        workspace.gpufleet("run", "job.yaml", code=7)
    workspace.job(**job | {"env": job["env"] | {"END": "8"}})

    resumed = workspace.json("run", "job.yaml", "--resume", "--output", "got")

    assert history(resumed) == [(4, "succeeded")]
    assert_counted_to(8, workspace.root / "got")
