"""`doctor --live` on GCP, where a poweroff would leave the node's disk."""

import re
import signal

import pytest

from tests.support.live_doctor import PAIR, SPOT, assert_anonymous, live, play_the_timer
from tests.support.workspace import wait_until

pytestmark = [pytest.mark.slow, pytest.mark.gcp]


def test_nodes_delete_themselves_though_filestore_is_off_and_ctrl_c_leaves_nothing(
    workspace, cloud
):
    cloud.disable_api("file")

    running = workspace.start(*live("gcp"), "--gpu", "--yes")
    play_the_timer(running, cloud)
    running.wait_for("Waiting for a node to end itself")
    wait_until(lambda: running.process.poll() or any(row["gpus"] for row in cloud.ledger()), 900, 1)
    running.signal(signal.SIGINT)

    assert running.finish() == 1, running.stderr
    assert cloud.leftovers() == []
    before_any_launch = running.stderr.partition("all would cost $")[0]
    assert "cannot end themselves: shared storage $0.22" in before_any_launch
    report = running.stdout.partition("bug report")[2]
    assert re.findall(r"^(\w+) +gcp ([\w -]+):", report, re.MULTILINE) == [
        ("failed", "shared storage"),
        *(("ok", subject) for subject in (*PAIR, *SPOT, "GPU destroy")),
    ], running.stderr
    assert re.search(r"shared storage: with it, the launch failed: .*file.googleapis.com", report)
    assert "failed  live checks: cancelled" in report
    assert_anonymous(report, workspace, cloud, cloud.project)
