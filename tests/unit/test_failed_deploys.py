"""Which failed deploys are worth the price of other machines."""

from types import SimpleNamespace

import pytest

from gpufleet.fleet.deploy import DeployFailed
from gpufleet.playbooks.failures import Failure


@pytest.mark.parametrize(
    ("cloud", "nodes", "causes", "unused", "replaced"),
    [
        ("aws", "ab", {1: "command"}, "b", [1]),
        ("gcp", "ab", {0: "command", 1: "silence"}, "ab", [0, 1]),
        ("aws", "a", {0: "silence"}, "a", [0]),
        ("aws", "ab", {0: "silence", 1: "silence"}, "ab", []),
        ("aws", "ab", {0: "command", 1: "other"}, "ab", []),
        ("aws", "ab", {0: "command", 1: "command"}, "b", []),
        ("aws", "ab", {}, "ab", []),
        ("pool", "ab", {1: "command"}, "ab", []),
    ],
)
def test_only_new_rented_nodes_are_replaced(cloud, nodes, causes, unused, replaced):
    fleet = SimpleNamespace(cloud=cloud, nodes=[SimpleNamespace(id=id_) for id_ in nodes])
    failed = DeployFailed("", {rank: Failure(cause, "no\n GPU") for rank, cause in causes.items()})

    assert failed.worth_replacing(fleet, set(unused)) == dict.fromkeys(replaced, "no GPU")
