"""Times arithmetic or memory on each GPU of this node in turn, or on its CPU."""

import math
import statistics
import time
from collections.abc import Callable
from types import SimpleNamespace

import torch

from .harness import VALUES_PER_MB, fail, report, run
from .torch_group import finish, gpu_count, label

# Of a typical entry of the product. Rounding to bfloat16 stays under a quarter of it.
_TOLERANCE = 0.1


def median_seconds(
    args: SimpleNamespace,
    result: torch.Tensor,
    compute: Callable[[], object],
    is_right: Callable[[], torch.Tensor],
) -> float:
    times = []
    for _ in range(args.warmup_iters + args.iters):
        result.zero_()
        finish(result.device)
        started = time.perf_counter()
        compute()
        finish(result.device)
        times.append(time.perf_counter() - started)
        if wrong := int(torch.count_nonzero(~is_right())):
            fail(f"{result.device} gave {wrong} wrong values of {result.numel()}")
    return statistics.median(times[args.warmup_iters :])


def matmul(args: SimpleNamespace, device: torch.device) -> float:
    """Returns a device's speed at multiplying matrices, in TFLOP/s."""
    on_gpu = device.type == "cuda"
    size: int = args.size or (8192 if on_gpu else 1024)
    dtype = getattr(torch, args.dtype or ("float16" if on_gpu else "float32"))
    left, right, product = (torch.randn(size, size, device=device).to(dtype) for _ in range(3))
    finer = torch.float64 if dtype == torch.float32 else torch.float32
    expected = left.to(finer) @ right.to(finer)
    seconds = median_seconds(
        args,
        product,
        lambda: torch.matmul(left, right, out=product),
        lambda: (product - expected).abs_() <= _TOLERANCE * math.sqrt(size),
    )
    return 2 * size**3 / seconds / 1e12


def copy(args: SimpleNamespace, device: torch.device) -> float:
    """Returns a device's memory bandwidth in GB/s, counting what is read and what is written."""
    size_mb: int = args.size_mb or (1000 if device.type == "cuda" else 250)
    source = torch.rand(size_mb * VALUES_PER_MB, device=device)
    target = torch.empty_like(source)
    seconds = median_seconds(args, target, lambda: target.copy_(source), lambda: target == source)
    return 2 * size_mb / 1000 / seconds


def main(args: SimpleNamespace) -> None:
    measure = {"matmul": matmul, "copy": copy}[args.measure]
    gpus = [torch.device("cuda", index) for index in range(gpu_count(args.gpus))]
    devices = gpus or [torch.device("cpu")]
    report(device=label(devices[0]), rates=[measure(args, device) for device in devices])


if __name__ == "__main__":
    run(main)
