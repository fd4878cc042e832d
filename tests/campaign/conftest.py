import os

import pytest

from perf.campaign.quick_world import QuickWorld


@pytest.fixture
def make_world(tmp_path):
    if os.geteuid() != 0:
        pytest.skip("the nodes' small disks need root")
    return lambda *bugs: QuickWorld(tmp_path, bugs)
