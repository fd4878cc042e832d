"""`doctor --live` on GCP, where a node can only stop itself."""

import pytest

from tests.support.workspace import CATALOG

pytestmark = [pytest.mark.slow, pytest.mark.gcp]


def test_the_node_stops_itself_and_the_doctor_deletes_its_disk(workspace, cloud):
    checks = workspace.json("doctor", "--live", "--cloud", "gcp", "--catalog", CATALOG, "--yes")

    stages = ["launch", "deploy", "checkpoint", "self-termination", "destroy"]
    assert [(c["subject"], c["verdict"]) for c in checks[-5:]] == [
        (f"gcp {stage}", "ok") for stage in stages
    ]
    assert "its disk bills until" in checks[-2]["detail"]
    assert cloud.leftovers() == []
