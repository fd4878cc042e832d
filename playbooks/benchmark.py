"""Benchmarks a fleet from pyinfra.

Run with: pyinfra @gpufleet/<stack> playbooks/benchmark.py -y [--data gpufleet_scenario=FILE]

It deploys, and then runs the scenario once for the whole fleet, as `gpufleet bench run` does.
`gpufleet_output`, `gpufleet_system`, `gpufleet_tests`, `gpufleet_templates` and `gpufleet_hooks`
stand for that command's other options.
"""

import subprocess
import sys

from pyinfra.api import Host, State
from pyinfra.operations import python

from gpufleet.playbooks.node import prepare_node

_FLAGS = {
    "gpufleet_stack": "--stack",
    "gpufleet_scenario": "--test-scenario",
    "gpufleet_output": "--output-dir",
    "gpufleet_system": "--system-config",
    "gpufleet_tests": "--tests-dir",
    "gpufleet_templates": "--test-templates-dir",
    "gpufleet_hooks": "--hook-dir",
}


def run_scenario(state: State, host: Host) -> bool:
    """Runs the scenario, and tells whether it passed.

    It uses a process of its own, because pyinfra has patched this one's threads. pyinfra heeds the
    result only of a function that takes these two arguments.
    """
    given = [f"{flag}={host.data.get(key)}" for key, flag in _FLAGS.items() if host.data.get(key)]
    command = [sys.executable, "-m", "gpufleet", "bench", "run", *given]
    return subprocess.run(command, stdin=subprocess.DEVNULL, stdout=sys.stderr).returncode == 0


prepare_node()
python.call(name="Run the benchmarks", function=run_scenario, _run_once=True)
