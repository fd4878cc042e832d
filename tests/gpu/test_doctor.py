"""The program that `doctor --live --gpu` runs on its node."""

import os
import subprocess
import sys

import pytest

from gpufleet.control.doctor import gpu_check

pytestmark = pytest.mark.slow


def verdicts(**variables):
    command, env = [sys.executable, gpu_check.__file__], os.environ | variables
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    print(done.stdout)
    lines = [line.split() for line in done.stdout.splitlines() if line.startswith(gpu_check.MARK)]
    return done.returncode, {name: verdict for _, name, verdict, *_ in lines}


def test_it_passes_on_a_gpu():
    assert verdicts() == (0, {"convolution": "ok", "nccl": "ok"})


def test_it_fails_with_the_gpu_hidden():
    assert verdicts(CUDA_VISIBLE_DEVICES="") == (1, {"convolution": "failed", "nccl": "failed"})


def test_a_network_that_nccl_cannot_use_fails_only_nccl():
    assert verdicts(NCCL_SOCKET_IFNAME="=absent") == (1, {"convolution": "ok", "nccl": "failed"})
