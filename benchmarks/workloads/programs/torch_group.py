"""Starts a torch.distributed process for each GPU of each node, or on the CPU if it has none."""

import os
import shutil
import subprocess
from collections.abc import Callable
from datetime import timedelta
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch.distributed import TCPStore  # type: ignore[attr-defined]
from torch.multiprocessing.spawn import start_processes

from .harness import fail
from .team import PATIENCE_SECONDS, Team

Work = Callable[[SimpleNamespace, torch.device], None]
_PATIENCE = timedelta(seconds=PATIENCE_SECONDS)


def gpu_count(expected: int) -> int:
    """Returns how many GPUs PyTorch sees, and fails if that is fewer than expected.

    The CPU never stands in unasked for GPUs that were paid for.
    """
    found, chosen = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    if chosen is not None:  # by the user, or by Slurm
        expected = min(expected, len(chosen.split(",")) if chosen else 0)
    if found < expected:
        fail(f"PyTorch {torch.__version__} sees {found} of this node's {expected} GPUs")
    return found


def label(device: torch.device) -> str:
    return "GPU" if device.type == "cuda" else "CPU"


def finish(device: torch.device) -> None:
    """Waits until a device has done its work, since a GPU works on after a call has returned."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def run_group(work: Work, args: SimpleNamespace, gpus: int, fewest: int = 1) -> None:
    """Runs `work` in each of this node's processes of the group.

    It takes `fewest` processes to make the work meaningful. With fewer GPUs in all, it uses CPUs.
    """
    team = Team()
    store = None
    if team.rank == 0:
        store = TCPStore(team.address, 0, is_master=True, wait_for_workers=False)
    nodes = team.share([gpus, team.address, store.port if store else None])
    counts = [node[0] for node in nodes]
    if len(set(counts)) > 1:
        fail(f"the nodes see different numbers of GPUs: {counts}")
    on_gpus = sum(counts) >= fewest
    here = gpus if on_gpus else -(-fewest // team.size)
    _use_interface_of(team.address)
    _, host, port = nodes[0]
    place = (work, args, on_gpus, team.rank * here, team.size * here, host, port)
    if here == 1:
        _member(0, *place)
    else:
        start_processes(_member, place, here, daemon=True)  # type: ignore[no-untyped-call]
    team.share()


def _member(
    local_rank: int,
    work: Work,
    args: SimpleNamespace,
    on_gpus: bool,
    first_rank: int,
    size: int,
    host: str,
    port: int,
) -> None:
    device = torch.device("cuda", local_rank) if on_gpus else torch.device("cpu")
    if on_gpus:
        torch.cuda.set_device(device)
    dist.init_process_group(
        "nccl" if on_gpus else "gloo",
        store=TCPStore(host, port, timeout=_PATIENCE),
        rank=first_rank + local_rank,
        world_size=size,
        timeout=_PATIENCE,
    )
    work(args, device)
    dist.barrier()
    dist.destroy_process_group()


def _use_interface_of(address: str) -> None:
    """Points gloo at the interface that has this address.

    Left alone, gloo takes the address of the host's name, which is often on loopback.
    """
    if shutil.which("ip"):
        listing = subprocess.run(
            ["ip", "-o", "address", "show", "to", address], capture_output=True
        )
        for name in listing.stdout.decode().split()[1:2]:
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
