import os

import pytest

from tests.testcloud.network import Network


@pytest.fixture
def network(workspace):
    """For whatever loads the real Ray: the workspace's commands get no route out."""
    if os.geteuid() != 0:
        pytest.skip("a network namespace needs root")
    with Network() as made:
        workspace.prefix = made.prefix
        yield made
