"""Real Ray, in a network namespace with no route out."""

import json
import os
import signal
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from gpufleet.files import remove
from gpufleet.ray_config import report
from gpufleet.ray_config.cluster import sealed_environment, short_folder
from gpufleet.ray_config.outcomes import DrillResult, Result
from tests.ray_config.support import packets_with_no_route
from tests.support.manual import line, typed
from tests.support.workspace import wait_until
from tests.testcloud.network import namespace_of

_CONFIG_IN_FORCE = """
import json, ray
ray.init(address="auto", log_to_driver=False)
assert ray.get(ray.remote(lambda: 6 * 7).remote()) == 42
print(json.dumps(ray._private.state.state.get_system_config()))
"""


@pytest.fixture
def folder():
    """Asked for before `network`, so that it is removed after Ray has ended."""
    made = short_folder()
    yield made
    remove(made)


def inside(network):
    """The processes that have not ended, but for the one that holds the namespace."""
    holder = int(network.prefix[1].split("/")[2])
    namespace = namespace_of(holder)
    return [
        p for p in psutil.process_iter() if p.pid != holder and namespace_of(p.pid) == namespace
    ]


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["strict", "recommended", "relaxed"])
def test_ray_starts_with_each_profile(workspace, folder, network, mode):
    config = workspace.gpufleet("ray", "profile", mode).stdout
    sealed = sealed_environment(folder)
    workspace.env |= {name: value for name, value in sealed.items() if os.getenv(name) != value}
    small = "--num-cpus=1 --object-store-memory=100000000 --include-dashboard=false"
    workspace.run("bash", "-ec", f"{line('ray start --head').replace('strict', mode)} {small}")
    in_force = json.loads(workspace.run(sys.executable, "-c", _CONFIG_IN_FORCE).stdout)
    assert json.loads(config).items() <= in_force.items()


@pytest.mark.slow
def test_each_fault_meets_its_fate_with_nobody_contacted(workspace, network):
    (result,) = json.loads(workspace.gpufleet(*typed("ray drill custom")).stdout)["profiles"]

    fates = [
        (fault["declared_dead_after"] is not None, fault["call_answered_after"] is not None)
        for fault in result["faults"]
    ]
    assert fates == [(True, False), (True, False), (False, True), (True, False)]
    assert [kind for kind, seen in result["seconds_to_detect"].items() if seen] == [
        "kill",
        "freeze",
    ]
    assert result["false_deaths"] == 1
    assert result["tasks_per_second_by_round"] == [result["tasks_per_second"]] != [0]
    assert not inside(network)
    assert packets_with_no_route(workspace) == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("number", "when_frozen"),
    [(signal.SIGINT, False), (signal.SIGKILL, True)],
    ids=["ctrl-c in the start", "killed with a worker frozen"],
)
def test_nothing_is_left_after_a_signal(workspace, network, number, when_frozen):
    checks = {"period_ms": 100, "timeout_ms": 300_000, "failure_threshold": 20}
    patient = [f"--set=health_check_{name}={value}" for name, value in checks.items()]
    drill = workspace.start("ray", "drill", "custom", *patient, "--fault=freeze", "--rounds=1")

    def rays_folder():
        assert drill.process.poll() is None, drill.stderr
        for process in inside(network):
            with suppress(psutil.NoSuchProcess):
                is_due = process.status() == psutil.STATUS_STOPPED or not when_frozen
                if is_due and process.name() == "raylet":
                    return process.environ().get("RAY_TMPDIR")
        return None

    folder = Path(wait_until(rays_folder))
    assert folder.is_dir()
    drill.signal(number)
    assert drill.finish() != 0
    wait_until(lambda: not inside(network))
    assert not folder.exists()
    assert "Traceback" not in drill.stderr


def test_the_table_tells_each_fate():
    outcomes = [
        DrillResult("kill", 300, declared_dead_after=3.14),
        DrillResult("freeze", 300),
        DrillResult("stall", 5, call_answered_after=5.1),
        DrillResult("stall", 20, call_failed_after=15),
        DrillResult("stall", 80, declared_dead_after=61, call_failed_after=61),
    ]
    assert dict(zip(*report.rows([Result("mine", {}, [9, 30, 10], outcomes)]), strict=True)) == {
        "PROFILE": "mine",
        "KILL SEEN": "3.1s",
        "FREEZE SEEN": "not in 300s",
        "STALL 5s": "survived",
        "STALL 20s": "call lost",
        "STALL 80s": "dead at 61.0s",
        "FALSE DEATHS": "2 of 3",
        "TASKS/S": "10 (9-30)",
    }
