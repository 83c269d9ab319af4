"""The small diffusion model and the data that the training examples share."""

import argparse
import tempfile
from pathlib import Path

import torch
from torch import nn

import latentpipes as lp

_scratch = tempfile.TemporaryDirectory()


def arguments(name, about, **more):
    """`more` are the example's own options, with their defaults."""
    parser = argparse.ArgumentParser(description=about, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data_dir", nargs="?", help="in the repa_moments layout; by default, made-up data")
    parser.add_argument("--out", type=Path, default=Path("runs", name), help="the folder for checkpoints")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--global-batch", type=int, default=8, help="samples a step, over all ranks")
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--save-every", type=int, default=4, help="optimizer steps")
    for option, default in more.items():
        parser.add_argument(f"--{option}", type=int, default=default, help="default: %(default)s")
    return parser.parse_args()


def add_noise(sample, rng):
    """`rng` is the sample's own, so these draws are the same on any number of ranks, and after a resume."""
    return sample | {"t": torch.tensor(rng.uniform()), "noise": rng.normal(sample["latents"].shape)}


def make_loader(args, world_size, device="cpu"):
    if args.global_batch % world_size:
        raise SystemExit(f"--global-batch must be a multiple of the {world_size} ranks.")
    data_dir = args.data_dir or lp.synthesize("repa_moments", tempfile.mkdtemp(dir=_scratch.name), samples=48)
    pipe = lp.recipes.repa_moments(data_dir, latent_scale=0.18215, dtype="float32").map(add_noise)
    pipe = pipe.shuffle().batch(args.global_batch // world_size).to_device(device)
    return lp.Loader(pipe, num_workers=args.workers, seed=0)  # the same seed on every rank


class Denoiser(nn.Module):
    """Called on a batch, it gives the flow-matching loss."""

    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Conv2d(5, 16, 3, padding=1), nn.SiLU(), nn.Conv2d(16, 4, 3, padding=1))

    def forward(self, batch):
        clean, noise, t = batch["latents"], batch["noise"], batch["t"].view(-1, 1, 1, 1)  # [B, 4, H, W]
        noisy = torch.cat([clean.lerp(noise, t), t.expand_as(clean[:, :1])], dim=1)
        return nn.functional.mse_loss(self.net(noisy), noise - clean)
