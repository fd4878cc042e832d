"""`doctor --live`, from the question to the empty account."""

import pytest

from tests.support.workspace import CATALOG

pytestmark = [pytest.mark.slow, pytest.mark.aws]

LIVE = ("doctor", "--live", "--cloud", "aws", "--catalog", CATALOG)


def test_one_small_node_saves_a_checkpoint_and_ends_itself(workspace, cloud):
    cloud.enable_regions(["us-east-1", "us-east-2"])
    assert "declined; nothing was created" in workspace.gpufleet(*LIVE, stdin="n\n", code=1).stderr
    assert cloud.ledger() == []

    checks = workspace.json(*LIVE, "--yes")

    stages = ["launch", "deploy", "checkpoint", "self-termination", "destroy"]
    assert [(c["subject"], c["verdict"]) for c in checks[-5:]] == [
        (f"aws {stage}", "ok") for stage in stages
    ]
    assert "stopped billing" in checks[-2]["detail"]
    assert [(row["machine"], row["market"]) for row in cloud.ledger()] == [
        ("m6i.large", "on-demand")
    ]
    assert cloud.leftovers() == []
