"""Links the processes that train together. Without `torch.distributed`, there is only this one."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

_PIECE_BYTES = 64 << 20


def distributed() -> Any:
    """Returns `torch.distributed` if the job has joined a process group, or else None."""
    module = sys.modules.get("torch.distributed")
    return module if module and module.is_available() and module.is_initialized() else None


def rank() -> int:
    return int(dist.get_rank()) if (dist := distributed()) else 0


def size() -> int:
    return int(dist.get_world_size()) if (dist := distributed()) else 1


def maximum(values: Sequence[int]) -> list[int]:
    """Returns the largest that any process gives for each value. Every process must call it."""
    if not (dist := distributed()):
        return list(values)
    device = _device(dist)
    tensor = sys.modules["torch"].tensor(values, dtype=sys.modules["torch"].int32, device=device)
    dist.all_reduce(tensor, dist.ReduceOp.MAX)
    return list(tensor.tolist())


def barrier() -> None:
    maximum([0])


def leads_its_node() -> bool:
    """Says whether this process has its node's lowest rank. Every process must call it."""
    node, nodes = (int(os.environ.get(f"GPUFLEET_{n}", d)) for n, d in (("RANK", 0), ("NODES", 1)))
    votes = [-rank() if each == node else -size() for each in range(nodes)]
    return maximum(votes)[node] == -rank()


def share_file(name: str) -> None:
    """Copies rank 0's file to the nodes that lack it. Every process must call it."""
    if not (dist := distributed()):
        return
    torch, path, leads = sys.modules["torch"], Path(name), leads_its_node()
    told = [path.stat().st_size if rank() == 0 and path.is_file() else 0]
    dist.broadcast_object_list(told, 0)
    lacks = leads and bool(name) and not (path.is_file() and path.stat().st_size == told[0])
    if not (maximum([lacks])[0] and told[0]):
        return
    if lacks:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
    file: Any
    with (path if lacks or rank() == 0 else Path(os.devnull)).open("wb" if lacks else "rb") as file:
        for start in range(0, told[0], _PIECE_BYTES):
            piece = bytearray(min(_PIECE_BYTES, told[0] - start))
            if rank() == 0:
                file.readinto(piece)
            here = torch.frombuffer(piece, dtype=torch.uint8)
            dist.broadcast(sent := here.to(_device(dist)), 0)
            if lacks:
                here.copy_(sent)
                file.write(piece)
    barrier()


def _device(dist: Any) -> str:
    return "cuda" if "nccl" in str(dist.get_backend()) else "cpu"
