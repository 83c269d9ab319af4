"""Seeded tensors, pictures and captions."""

from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

T = TypeVar("T")

_SUBJECTS = "a red kite", "two otters", "a paper boat", "an old tram", "a lighthouse", "a field of rye"
_SCENES = "at dawn", "in the rain", "seen from above", "in slow motion", "under neon light"


class SampleWriter:
    def __init__(self, samples: int, seed: int, full_size: bool) -> None:
        self.samples, self.full_size = samples, full_size
        self._generator = torch.Generator().manual_seed(seed)

    def size(self, small: T, full: T) -> T:
        return full if self.full_size else small

    def noise(self, *shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return torch.randn(shape, generator=self._generator).to(dtype)

    def latent(self, *shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        """Smooth over the last two dimensions, as latents of pictures are, with some grain."""
        coarse = self.noise(int(np.prod(shape[:-2])), 1, 3, 3)
        smooth = torch.nn.functional.interpolate(coarse, shape[-2:], mode="bicubic", align_corners=True)
        return (smooth.view(shape) + 0.2 * self.noise(*shape)).to(dtype)

    def integers(self, count: int, *shape: int) -> torch.Tensor:
        return torch.randint(count, shape, generator=self._generator)

    def mask(self, length: int) -> torch.Tensor:
        return torch.arange(length) <= self.integers(length)

    def caption(self, number: int) -> str:
        return f"{_SUBJECTS[number % len(_SUBJECTS)]} {_SCENES[number % len(_SCENES)]}, take {number}"

    def frames(self, count: int, height: int, width: int) -> NDArray[np.uint8]:
        """[F, H, W, 3]: a disc that crosses drifting, grainy hills."""
        tint, phase = self.noise(3).numpy() * 25, float(self.noise(1)) * 3
        y, x = np.ogrid[0 : 1 : height * 1j, 0 : 2 : width * 2j]
        hills = 110 + 60 * np.sin(5 * x + 4 * y + phase) * np.cos(3 * y) + 4 * self.noise(height, 2 * width).numpy()
        scene = (hills[..., None] + tint).clip(0, 255).astype(np.uint8)
        frames = np.empty((count, height, width, 3), np.uint8)
        for number, frame in enumerate(frames):
            time = (number + 0.5) / count
            frame[:] = scene[:, int(time * width / 4) :][:, :width]
            across = (x[:, :width] - 0.2 - 0.6 * time) * width / height
            frame[across**2 + (y - 0.5 - 0.2 * np.sin(6 * time + phase)) ** 2 < 0.02] = 235
        return frames


def inside(path: Path) -> Path:
    """`path`, with its folder made."""
    path.parent.mkdir(parents=True, exist_ok=True)
    return path
