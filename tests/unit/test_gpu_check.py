"""The GPU check, as far as a CPU can show it."""

import os
import shutil
import subprocess
import sys

import pytest

from gpufleet.control.doctor import gpu_check

pytestmark = pytest.mark.slow


def lines_of(folder):
    """Runs a lone copy, as a node does."""
    done = subprocess.run(
        [sys.executable, shutil.copy(gpu_check.__file__, folder)],
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1
    return [line for line in done.stdout.splitlines() if line.startswith("gpu-check ")]


def test_the_cpu_never_passes_for_a_gpu(tmp_path):
    convolution, nccl = lines_of(tmp_path)
    assert convolution.startswith("gpu-check convolution failed ")
    assert nccl.startswith("gpu-check nccl failed ")
    assert "CUDA" in convolution


def test_a_crash_is_reported_and_hides_no_other_check(tmp_path):
    crash = "import os; print('no symbol in libcudnn', flush=True); os.kill(os.getpid(), 9)"
    (tmp_path / "torch.py").write_text(crash)
    assert lines_of(tmp_path) == [
        f"gpu-check {name} failed it crashed (Killed): no symbol in libcudnn"
        for name in ("convolution", "nccl")
    ]


@pytest.mark.parametrize("factor", [1.1, float("nan")])
def test_a_convolution_with_wrong_values_fails(monkeypatch, factor):
    import torch

    gpu_check.convolve("cpu")

    def faulty(images, *rest, **options):
        wrong_by = factor if images.dtype == torch.float32 else 1
        return torch.conv2d(images, *rest, **options) * wrong_by

    monkeypatch.setattr(torch.nn.functional, "conv2d", faulty)
    with pytest.raises(ArithmeticError):
        gpu_check.convolve("cpu")


def test_a_sum_fails_on_the_rank_that_gets_wrong_values(tmp_path):
    program = """
import pathlib, sys, torch.distributed as dist
from gpufleet.control.doctor.gpu_check import add_up

rank, real = int(sys.argv[1]), dist.all_reduce
dist.all_reduce = lambda total: (real(total), total[-1:].add_(rank))
add_up("gloo", "cpu", rank, pathlib.Path(sys.argv[2]))
"""
    options = {"stderr": subprocess.PIPE, "env": os.environ | {"GLOO_SOCKET_IFNAME": "lo"}}
    right, wrong = (
        subprocess.Popen([sys.executable, "-c", program, rank, tmp_path / "meeting"], **options)
        for rank in ("0", "1")
    )
    assert b"the sum has wrong values" in wrong.communicate()[1]
    right.communicate()
    assert right.returncode == 0
