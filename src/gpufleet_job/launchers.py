"""Makes other launchers form one world under `engine: torchrun`, and notes whether any did."""

from __future__ import annotations

import functools
import os
from typing import Any

from gpufleet_job import agent, group

_optimizer_hook: Any = None
_has_joined = False


def _setting(name: str) -> int:
    return int(os.environ[f"PET_{name}"])


def watch_optimizers(module: Any) -> None:
    """Notes that the job uses torch, and whether it takes a step without the other nodes."""
    global _optimizer_hook
    agent.note("torch")
    if int(os.environ.get("GROUP_WORLD_SIZE", 1)) > 1:
        agent.note("launched")
    if hasattr(module, "register_optimizer_step_post_hook"):  # since torch 2.0
        _optimizer_hook = module.register_optimizer_step_post_hook(lambda *_: agent.note("alone"))


def watch_process_groups(module: Any) -> None:
    plain = module.init_process_group

    @functools.wraps(plain)
    def init_process_group(*more: Any, **named: Any) -> Any:
        global _has_joined
        result = plain(*more, **named)
        if _spans_the_nodes(group.size()):
            _has_joined = True
            agent.note("joined")
            if _optimizer_hook:
                _optimizer_hook.remove()
        return result

    module.init_process_group = init_process_group


def _spans_the_nodes(processes: int) -> bool:
    if "GROUP_WORLD_SIZE" in os.environ:  # torchrun's count of the nodes
        return int(os.environ["GROUP_WORLD_SIZE"]) > 1 and processes > 1
    return processes > _setting("NPROC_PER_NODE")


def join_accelerate(module: Any) -> None:
    """Gives `accelerate launch` the fleet's nodes, unless its flags name several already."""
    plain = module.launch_command

    @functools.wraps(plain)
    def launch_command(args: Any) -> Any:
        if (args.num_machines or 1) == 1:
            args.num_machines, args.machine_rank = _setting("NNODES"), _setting("NODE_RANK")
            per_node = args.num_processes or _setting("NPROC_PER_NODE")
            args.num_processes = per_node * args.num_machines
            args.main_process_ip = os.environ["PET_MASTER_ADDR"]
            args.main_process_port = _setting("MASTER_PORT")
            args.rdzv_backend, args.same_network = "static", True
            args.deepspeed_multinode_launcher = "standard"  # the others log in to the nodes
        return plain(args)

    # Accelerate takes this one when it sees no GPUs or just one, and it starts a lone process.
    module.simple_launcher = functools.partial(_launch_plainly, module, module.simple_launcher)
    module.launch_command = launch_command


def _launch_plainly(module: Any, simple_launcher: Any, args: Any) -> Any:
    if args.mpirun_hostfile:
        return simple_launcher(args)
    if args.cpu:
        os.environ["ACCELERATE_USE_CPU"] = "true"
    return module.multi_gpu_launcher(args)


def join_lightning(launching_class: Any) -> None:
    """Gives a Lightning `Trainer` or `Fabric` the fleet's nodes, unless it names several."""
    plain = launching_class.__init__

    @functools.wraps(plain)
    def __init__(instance: Any, **named: Any) -> None:  # noqa: N807
        devices = named.get("devices")
        # Lightning's manual has scripts test on one device, once the training is over.
        if not (devices == 1 and _has_joined):
            if named.get("num_nodes", 1) == 1:
                named["num_nodes"] = _setting("NNODES")
            if named.get("strategy", "auto") == "auto":
                named["strategy"] = "ddp"
            if isinstance(devices, int) and devices > 1:
                _leave_the_launch_to_lightning()
        plain(instance, **named)

    launching_class.__init__ = __init__


def _leave_the_launch_to_lightning() -> None:
    """Removes torchrun's variables if it has started only one process for the node.

    The script asks for more, which Lightning then starts.
    """
    if os.environ.get("LOCAL_WORLD_SIZE") == "1":
        for name in ("TORCHELASTIC_RUN_ID", "LOCAL_WORLD_SIZE", "LOCAL_RANK", "RANK", "WORLD_SIZE"):
            os.environ.pop(name, None)
