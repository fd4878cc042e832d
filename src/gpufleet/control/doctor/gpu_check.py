"""Tries a convolution and an NCCL sum on this machine's GPU. `doctor --live --gpu` runs it.

It needs only PyTorch and Python 3.10. Each check has processes of its own, because mismatched CUDA
libraries crash. It prints `gpu-check NAME ok|failed DETAIL` for each, and exits 1 if one failed.
"""

from __future__ import annotations

import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

MARK = "gpu-check"
PROCESSES = {"convolution": 1, "nccl": 2}
_LIMIT_SECONDS = 300
_TOLERANCE = 0.02  # of the largest value; a GPU may round float32 to ten bits


def convolve(device: str) -> None:
    """Raises unless a convolution and its gradients on the device are those of the CPU."""
    import torch

    inputs = torch.randn(8, 16, 32, 32), torch.randn(32, 16, 3, 3)

    def results(where: str, dtype: torch.dtype) -> list[torch.Tensor]:
        images, filters = (each.to(where, dtype, copy=True).requires_grad_() for each in inputs)
        output = torch.nn.functional.conv2d(images, filters, padding=1)
        gradients = torch.autograd.grad(output.square().sum(), (images, filters))
        return [each.detach().cpu().double() for each in (output, *gradients)]

    pairs = zip(results(device, torch.float32), results("cpu", torch.float64), strict=True)
    for found, expected in pairs:
        if not (found - expected).abs().max() <= _TOLERANCE * expected.abs().max():
            raise ArithmeticError("the convolution gave wrong values")


def add_up(backend: str, device: str, rank: int, meeting: Path) -> None:
    """Raises unless both ranks get the sum of their tensors."""
    import torch
    import torch.distributed as dist

    dist.init_process_group(backend, meeting.as_uri(), world_size=2, rank=rank)
    values = torch.arange(1 << 20, device=device)
    total = values * (rank + 1)
    dist.all_reduce(total)
    if not torch.equal(total, values * 3):
        raise ArithmeticError("the sum has wrong values")
    dist.destroy_process_group()


def _on_the_gpu(name: str, rank: int, meeting: Path) -> str:
    import torch

    version = f"torch {torch.__version__}"
    if not torch.cuda.is_available():
        torch.cuda.init()  # type: ignore[no-untyped-call]  # it raises the reason
    gpus = torch.cuda.device_count()
    torch.cuda.set_device(rank % gpus)
    if name == "convolution":
        convolve("cuda")
        cudnn = torch.backends.cudnn.version()  # type: ignore[no-untyped-call]
        return f"{version} with cuDNN {cudnn} on {torch.cuda.get_device_name()}"
    if gpus == 1:  # NCCL refuses two ranks of one host on one GPU
        os.environ["NCCL_HOSTID"] = f"{MARK}-{rank}"
    add_up("nccl", "cuda", rank, meeting)
    nccl = ".".join(map(str, torch.cuda.nccl.version()))  # type: ignore[no-untyped-call]
    return f"NCCL {nccl} summed over two ranks on {'one GPU' if gpus == 1 else 'two GPUs'}"


def _check(name: str, folder: Path) -> tuple[bool, str]:
    """Runs a check's processes until all have ended or one has failed."""
    logs = [folder / f"{rank}.log" for rank in range(PROCESSES[name])]
    processes = []
    for rank, log in enumerate(logs):
        with log.open("wb") as output:
            command = [sys.executable, __file__, name, str(rank), str(folder)]
            processes.append(subprocess.Popen(command, stdout=output, stderr=output))
    deadline = time.monotonic() + _LIMIT_SECONDS
    while None in (codes := [process.poll() for process in processes]):
        if any(codes) or time.monotonic() > deadline:
            break
        time.sleep(0.1)
    for process in processes:
        process.kill()
        process.wait()
    texts = [log.read_text(errors="replace") for log in logs]
    print(*texts, sep="", end="", flush=True)
    for rank, code in enumerate(codes):
        if code and (error := folder / f"{rank}.error").exists():
            return False, error.read_text()
        if code:
            how = signal.strsignal(-code) if code < 0 else f"exit code {code}"
            return False, ": ".join([f"it crashed ({how})", *texts[rank].strip().splitlines()[-1:]])
    if None in codes:
        return False, f"it hung for {_LIMIT_SECONDS} s"
    return True, (folder / "0.result").read_text()


def _take_part(name: str, rank: str, folder: str) -> None:
    try:
        result = _on_the_gpu(name, int(rank), Path(folder, "meeting"))
        Path(folder, f"{rank}.result").write_text(result)
    except Exception as error:
        Path(folder, f"{rank}.error").write_text(f"{type(error).__name__}: {error}")
        raise


def main() -> int:
    all_passed = True
    for name in PROCESSES:
        with tempfile.TemporaryDirectory() as folder:
            passed, detail = _check(name, Path(folder))
        print(f"\n{MARK}", name, "ok" if passed else "failed", *detail.split(), flush=True)
        all_passed &= passed
    return 0 if all_passed else 1


if __name__ == "__main__":
    if sys.argv[1:]:
        _take_part(*sys.argv[1:])
    else:
        sys.exit(main())
