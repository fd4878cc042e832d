"""The manual's examples that rent nothing, run as they stand on its pages."""

import json
import os
import re
import shutil

import pytest

from tests.review.support import OHIO, commit, git, stack
from tests.support.buckets import s3
from tests.support.manual import example, line
from tests.support.workspace import REPOSITORY, wait_until

__all__ = ["s3"]

pytestmark = pytest.mark.slow


def follow(workspace, lines):
    return workspace.run("bash", "-ec", lines)


def test_the_tutorial(workspace, tmp_path):
    workspace.root = tmp_path / "empty"
    go = tmp_path / "go"
    # In place of the clock, a step waits for the reader's next command.
    pause = f"while not (stopping.is_set() or request.exists() or Path({str(go)!r}).exists()): "
    program = example("python", "counting on from")
    workspace.write("count.py", program.replace("time.sleep(1)", pause + "time.sleep(0.05)"))

    def starts():
        log = follow(workspace, example("sh", "gpufleet logs count")).stdout
        return [int(step) for step in re.findall(r"counting on from (\d+)", log)]

    assert follow(workspace, example("sh", "greet.yaml")).stdout.endswith("hello from rank 1\n")

    follow(workspace, example("sh", "count.yaml --detach"))
    wait_until(lambda: starts() == [0], every=1)
    assert "is saved" in follow(workspace, example("sh", "checkpoint now count")).stdout

    follow(workspace, example("sh", "preempt count"))
    wait_until(lambda: len(starts()) == 2, every=1)
    assert (preempted_at := starts()[1]) >= 2

    down, run_again = example("sh", "down count").split("\n", 1)
    follow(workspace, down)
    go.touch()
    assert follow(workspace, run_again).stdout.endswith("16290\n")
    assert starts()[0] > preempted_at
    assert workspace.json("status") == []


def test_a_fleet_is_kept_up(workspace):
    shutil.copy(REPOSITORY / "stacks/Pulumi.local.yaml", workspace.root / "stacks")
    workspace.env["PULUMI_SKIP_CONFIRMATIONS"] = "true"

    done = follow(workspace, example("sh", "gpufleet select --stack local"))

    assert "Install the agent" in done.stderr
    assert list(workspace.home.glob("local/*")) == workspace.json("status") == []


def test_files_go_to_a_fleet_and_back(workspace):
    workspace.stack("train", clouds=["local"], nodes=2)
    workspace.write("data/a", "sent")
    workspace.gpufleet("up", "--stack", "train")
    workspace.gpufleet("ssh", "train", "mkdir results; echo fetched > results/b")
    lines = [line("cp data train:"), line("cp train:results"), line("ssh-config train")]

    done = follow(workspace, "\n".join(lines))

    assert workspace.gpufleet("exec", "train", "--", "cat", "data/a").stdout.count("sent") == 2
    assert (workspace.root / "results/b").read_text() == "fetched\n", done.stderr


def test_a_checkpoint_is_saved_by_the_command_and_from_python(workspace, s3):
    def fresh_bucket(text):
        return text.replace("s3://bucket/run", f"s3://{s3.name}/{len(text)}")

    keys = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")
    workspace.env |= {key: os.environ[key] for key in keys} | {"AWS_ENDPOINT_URL": s3.endpoint}
    weights = workspace.write("state/weights", "first")
    save, restore = fresh_bucket(example("sh", "gpufleet checkpoint save")).splitlines()

    follow(workspace, f"{save}\necho second > state/weights\n{restore}")
    assert weights.read_text() == "first"

    program = fresh_bucket(example("python", "Repository(")) + "print(saved.checkpoint)"
    assert workspace.run("python", "-c", program).stdout == "100\nNone\n"


def test_the_simulator_reads_the_manuals_trace(workspace):
    trace = json.loads(example("json", "gap_seconds"))
    longer = {key: trace[key] * 240 for key in ("data", "prices")}
    workspace.write("DIR/use2-az1.json", json.dumps(trace | longer))

    done = follow(workspace, example("sh", "--plot timeline.svg"))

    assert done.stdout.count("perfect foresight") == 2
    assert "<svg" in (workspace.root / "timeline.svg").read_text()


def test_a_probe_with_no_account_is_reported_and_exported(workspace):
    lines = [line("probe run --cloud local"), line("probe report"), line("probe export")]

    follow(workspace, "\n".join(lines))

    assert "simulated" in (workspace.root / "report.html").read_text()
    assert list(workspace.root.glob("traces/*.json"))


def test_a_new_repository_is_previewed_under_the_manuals_rules(workspace, tmp_path):
    workspace.env["AWS_ENDPOINT_URL"] = "http://127.0.0.1:9"
    workspace.root = tmp_path / "new"
    workspace.root.mkdir()
    init, preview = example("sh", "what the working tree changes").splitlines()
    follow(workspace, init)
    workspace.write("gpufleet-rules.yaml", example("yaml", "required_tags"))
    commit(workspace.root)
    git(workspace.root, "update-ref", "refs/remotes/origin/main", "HEAD")
    stack(workspace, "train", {"clouds": ["aws"], "gpu": "T4", "regions": ["us-*"]}, OHIO)

    done = workspace.run("bash", "-ec", preview, code=1)

    assert "required-tags" in done.stdout
    assert "allowed-" not in done.stdout


def test_an_editors_schema_is_written(workspace):
    follow(workspace, example("sh", "job.schema.json"))

    assert "run" in json.loads((workspace.root / "job.schema.json").read_text())["properties"]
