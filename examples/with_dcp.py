"""Checkpoint with torch.distributed.checkpoint, which loads on another number of ranks than it saved on.

torchrun --nproc-per-node 2 examples/with_dcp.py --epochs 1
python examples/with_dcp.py
"""

import os

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from toy import Denoiser, arguments, make_loader


def train(args, world_size):
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(Denoiser()) if world_size > 1 else Denoiser()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    loader = make_loader(args, world_size)

    def state():  # dcp calls the loader's state_dict and load_state_dict
        weights, moments = get_state_dict(model, optimizer)
        return {"model": weights, "optimizer": moments, "data": loader}

    if finished := sorted(args.out.glob("*/.metadata")):  # dcp writes this file last
        dcp.load(saved := state(), checkpoint_id=finished[-1].parent)
        set_state_dict(model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"])

    for epoch in range(loader.epoch, args.epochs):
        for batch in loader:
            loss = model(batch)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            if loader.step % args.save_every == 0:
                dcp.save(state(), checkpoint_id=args.out / f"{loader.epoch:04}-{loader.step:08}")
        if loader.rank == 0:
            print(f"epoch {epoch}: loss {loss.item():.4f}")


if __name__ == "__main__":
    args, world_size = arguments("with_dcp", __doc__), int(os.environ.get("WORLD_SIZE", 1))
    if world_size > 1:
        dist.init_process_group("gloo")
    train(args, world_size)
    if world_size > 1:
        dist.destroy_process_group()
