"""A loop whose state is sharded by FSDP or by DeepSpeed's ZeRO, as its argument says."""

import json
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist

from gpufleet_job import Checkpoints


def with_fsdp(model):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
    from torch.distributed.fsdp import fully_shard

    fully_shard(model)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)

    def state():
        return dict(zip(("model", "optim"), get_state_dict(model, optimizer), strict=True))

    def load(folder):
        dcp.load(saved := state(), checkpoint_id=folder)
        set_state_dict(
            model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optim"]
        )

    def learn(loss):
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return model, learn, lambda folder: dcp.save(state(), checkpoint_id=folder), load


def with_deepspeed(model):
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it takes minutes to compile
    config = {"train_micro_batch_size_per_gpu": 8, "zero_optimization": {"stage": 2}}
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)

    def learn(loss):
        engine.backward(loss)
        engine.step()

    return engine, learn, engine.save_checkpoint, engine.load_checkpoint


device = os.environ.get("DEVICE", "cpu")
dist.init_process_group("gloo" if device == "cpu" else "nccl")
torch.manual_seed(0)
network = torch.nn.Sequential(torch.nn.Linear(4, 16), torch.nn.Tanh(), torch.nn.Linear(16, 2))
network.to(device)
model, learn, save, load = {"fsdp": with_fsdp, "deepspeed": with_deepspeed}[sys.argv[1]](network)
checkpoints = Checkpoints(save, load, every=10)
losses = Path("losses.txt").open("a")  # noqa: SIM115
for step in range(checkpoints.resume() + 1, 41):
    x = torch.randn(8, 4, generator=torch.Generator().manual_seed(2 * step + dist.get_rank()))
    x = x.to(device)
    learn(loss := (model(x) - x[:, :2].sin()).square().mean())
    print(step, loss.item(), file=losses)
    checkpoints.step(step)
losses.close()
weights = [getattr(each, "full_tensor", each.clone)().tolist() for each in network.parameters()]
saved = Path(os.environ["GPUFLEET_CHECKPOINT_DIR"]).rglob("*")
print("this node holds", *sorted(path.name for path in saved if path.is_file()))
Path("result.json").write_text(json.dumps([weights, Path("losses.txt").read_text()]))
dist.destroy_process_group()
