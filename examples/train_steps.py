"""Train with gradient accumulation, stratified timesteps and a mix that moves from small images to large ones.

Kill it at any time and run it again on any number of ranks that divides --batches. Every optimizer step has the same
samples, timesteps and noise.

torchrun --nproc-per-node 2 examples/train_steps.py
python examples/train_steps.py
"""

import argparse
import os
from contextlib import nullcontext
from itertools import islice
from pathlib import Path

import torch
import torch.distributed as dist
from toy import Denoiser
from train_ddp import save

import latentpipes as lp


def made_up_latents(count, side):
    latents = torch.randn(count, 4, side, side, generator=torch.Generator().manual_seed(side))
    return lp.from_dataset(list(latents), to="latents")


def add_noise(sample, rng):
    return sample | {"noise": rng.normal(sample["latents"].shape)}


def make_loader(accumulate, workers, device):
    sources = [made_up_latents(40, side=8), made_up_latents(20, side=16)]
    pipe = (
        lp.mix(sources, proportion={0: [8, 2], 1: [3, 7]}, epoch_size=60, names=["small", "large"])
        .map(add_noise)
        .stratified("t")
        .select("latents", "noise", "t", step="__step__", step_size="__step_size__", padding="__padding__")
        .cast({"t": "float32"})
        .shuffle()
        .batch(by="stream", sizes=lambda stream: 4 if stream == 0 else 1, per_rank=True)
        .to_device(device)
    )
    return lp.Loader(pipe, accumulate=accumulate, num_workers=workers, seed=0)


def train(args, rank, world_size, device):
    if args.batches % world_size:
        raise SystemExit(f"--batches must be a multiple of the {world_size} ranks.")
    torch.manual_seed(0)
    model = Denoiser().to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    loader = make_loader(args.batches // world_size, args.workers, device)
    parts, path = {"model": model, "optimizer": optimizer, "data": loader}, args.out / "checkpoint.pt"
    if path.exists():
        for name, state in torch.load(path, map_location="cpu").items():
            parts[name].load_state_dict(state)
    wrapped = torch.nn.parallel.DistributedDataParallel(model) if world_size > 1 else model

    batches = loader.forever()
    for step in range(loader.global_step // loader.accumulate, args.steps):
        for count, batch in enumerate(islice(batches, loader.accumulate), 1):
            # The model returns its batch's mean, and DDP averages over ranks. This gives every sample equal weight.
            weight = (~batch["padding"]).sum() * world_size / batch["step_size"][0]
            with wrapped.no_sync() if world_size > 1 and count < loader.accumulate else nullcontext():
                (wrapped(batch) * weight).backward()
        optimizer.step()
        optimizer.zero_grad()
        if rank == 0 and (step + 1) % args.save_every == 0:
            save({name: part.state_dict() for name, part in parts.items()}, path)
            print(f"saved after step {step}, which had {batch['step_size'][0]} samples")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path("runs", "train_steps"), help="the folder for checkpoints")
    parser.add_argument("--steps", type=int, default=24, help="optimizer steps")
    parser.add_argument("--batches", type=int, default=4, help="in an optimizer step, over all ranks")
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--save-every", type=int, default=4, help="optimizer steps")
    args = parser.parse_args()
    rank, world_size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    device = torch.device("cpu")
    if torch.cuda.is_available():
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))))
    if world_size > 1:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    train(args, rank, world_size, device)
    if world_size > 1:
        dist.barrier()
        dist.destroy_process_group()
