"""What reads `nvidia-smi`, against the real one and PyTorch's view of the same GPUs."""

import os
import shutil
import subprocess
import sys
from contextlib import contextmanager

import pytest
import torch

from gpufleet.agent.criu.machine import this_machine
from gpufleet.clouds.first_boot import Expiry
from tests.support.expiry import HOUR, Machine

pytestmark = pytest.mark.slow

HOLD = "import torch; held = torch.ones(1, device='cuda'); print(flush=True); input()"
CHECK = """
from gpufleet.playbooks import software

software.gpus(name="Count the GPUs", expected={})
"""


@contextmanager
def gpu_in_use():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", HOLD], **pipes) as holder:
        assert holder.stdout.readline()
        yield
        holder.communicate(b"\n")


def test_a_deploy_fails_only_if_a_gpu_is_missing(workspace):
    count = torch.cuda.device_count()
    workspace.write("enough.py", CHECK.format(count))
    workspace.write("short.py", CHECK.format(count + 1))

    workspace.run("pyinfra", "@local", "enough.py", "-y")
    refused = workspace.run("pyinfra", "@local", "short.py", "-y", code=1)

    assert f"rented with {count + 1} GPUs, but its driver sees {count}" in refused.stderr


def test_a_process_image_records_the_gpus_and_the_driver():
    here = this_machine(os.environ)

    names = subprocess.check_output(["nvidia-smi", "-L"], text=True).splitlines()
    assert len(here.gpus) == torch.cuda.device_count()
    assert names[0].startswith(f"GPU 0: {here.gpus[0]} (UUID")
    assert f"Driver Version: {here.driver} " in subprocess.check_output(["nvidia-smi"], text=True)


def test_a_node_is_not_idle_while_a_process_holds_its_gpu(tmp_path):
    """Nothing else may be using the GPU."""
    machine = Machine(tmp_path, Expiry(idle_seconds=HOUR))
    (tmp_path / "bin/nvidia-smi").unlink()
    (tmp_path / "bin/nvidia-smi").symlink_to(shutil.which("nvidia-smi"))
    assert machine.verdict() == "it is idle"

    with gpu_in_use():
        assert machine.verdict() == ""
