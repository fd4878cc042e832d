"""What both clouds' tests of `doctor --live` share."""

import re

from tests.support.workspace import CATALOG, wait_until

PAIR = [
    "launch",
    "host keys",
    "deploy",
    "expiry timer",
    "self-termination",
    "checkpoint",
    "destroy",
]
SPOT = [
    f"spot {stage}" for stage in ("launch", "host keys", "deploy", "self-termination", "destroy")
]


def live(cloud):
    return ("doctor", "--live", "--cloud", cloud, "--catalog", CATALOG)


def play_the_timer(running, cloud):
    """Gives one tick to the node whose stop time has been set, since test nodes have no systemd."""
    running.wait_for("Waiting for the expiry timer")
    [second] = [
        row["id"] for row in cloud.ledger() if not row["ended"] and _is_due(cloud, row["id"])
    ]
    assert cloud.node(second).run_expiry_timer() == "its stop time has come"
    wait_until(lambda: second not in cloud.machines())


def _is_due(cloud, machine):
    return cloud.node(machine).run("cat /var/lib/gpufleet/stop-at").stdout == "1\n"


def assert_anonymous(report, workspace, cloud, *names):
    private = [*names, *cloud.buckets(), str(workspace.root.parent), workspace.root.name, "/home/"]
    assert [name for name in private if name in report] == []
    assert not re.search(r"\d+\.\d+\.\d+\.\d+|arn:", report)
