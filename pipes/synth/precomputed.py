"""An output of `precompute`."""

from pathlib import Path
from typing import Any

import torch

from ..pipe import from_table
from ..tools.precompute import precompute
from .maker import SampleWriter


def precomputed(root: Path, maker: SampleWriter) -> Path:
    shape, (length, width) = maker.size((16, 3, 8, 12), (16, 21, 60, 104)), maker.size((12, 32), (200, 4096))
    rows = [{"clip": f"clip_{number:05}.mp4", "caption": maker.caption(number)} for number in range(maker.samples)]

    def encode(batch: dict[str, list[str]]) -> dict[str, Any]:
        lengths = [int(maker.integers(length)) + 1] * len(batch["caption"])
        return {
            "latents": maker.latent(len(lengths), *shape, dtype=torch.bfloat16),
            "text": [maker.noise(own, width, dtype=torch.bfloat16) for own in lengths],
        }

    pipe, size = from_table(rows, key="clip").select("caption").batch(2), maker.size("40kB", "512MB")
    precompute(pipe, encode, root, version="made-up", device="cpu", num_workers=0, world_size=1, shard_size=size)
    return root
