"""Generates seeded tensors, images and captions, and saves them with the libraries that write real datasets."""

import csv
import json
import wave
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from ..errors import RecipeError
from ..extras import import_extra

T = TypeVar("T")

_SUBJECTS = "a red kite", "two otters", "a paper boat", "an old tram", "a lighthouse", "a field of rye"
_SCENES = "at dawn", "in the rain", "seen from above", "in slow motion", "under neon light"


class SampleWriter:
    """Generates and saves a recipe's sample data: `samples` samples, in the folder `root`."""

    def __init__(self, root: Path, samples: int, seed: int, full_size: bool) -> None:
        self.root, self.samples, self.full_size = root, samples, full_size
        self._generator = torch.Generator().manual_seed(seed)

    def size(self, small: T, full: T) -> T:
        return full if self.full_size else small

    def noise(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=self._generator, dtype=torch.float32)

    def latent(self, *shape: int) -> torch.Tensor:
        """Return a grainy tensor that is smooth over its last two dimensions, like the latent of an image."""
        coarse = self.noise(int(np.prod(shape[:-2])), 1, 3, 3)
        smooth = torch.nn.functional.interpolate(coarse, shape[-2:], mode="bicubic", align_corners=True)
        return smooth.view(shape) + 0.2 * self.noise(*shape)

    def integers(self, count: int, *shape: int) -> torch.Tensor:
        return torch.randint(count, shape, generator=self._generator)

    def mask(self, length: int) -> torch.Tensor:
        return torch.arange(length) <= self.integers(length)

    def caption(self, number: int) -> str:
        return f"{_SUBJECTS[number % len(_SUBJECTS)]} {_SCENES[number % len(_SCENES)]}, take {number}"

    def frames(self, count: int, height: int, width: int) -> NDArray[np.uint8]:
        """Return frames [F, H, W, 3] of a disc that crosses drifting, grainy hills."""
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

    def sound(self, seconds: float, rate: int, number: int) -> NDArray[np.float32]:
        """Return a mono sound [1, N] of plucked notes, whose pitch depends on `number`."""
        time = np.arange(round(seconds * rate)) / rate
        notes = 0.6 * np.sin(2 * np.pi * (220 + 20 * (number % 50)) * time) * np.exp(-12 * (time % 0.25))
        return np.asarray(notes[None], np.float32)

    def shards(self) -> list[range]:
        """Divide the samples' numbers evenly among up to four shards."""
        count = min(4, self.samples)
        return [range(self.samples * shard // count, self.samples * (shard + 1) // count) for shard in range(count)]

    def path(self, name: str) -> Path:
        """Return the path of the file `name` in `root`, and create its folder."""
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def save(self, name: str, content: Any, **options: Any) -> None:
        """Write `content` in the format of the file's extension. `options` go to the library that writes it."""
        path = self.path(name)
        match path.suffix:
            case ".pt" | ".pth":
                torch.save(content, path, **options)
            case ".safetensors":
                from safetensors.torch import save_file

                save_file(content, path, **options)
            case ".npy":
                np.save(path, content, **options)
            case ".npz":
                np.savez(path, **content)
            case ".png" | ".jpg":
                Image.fromarray(content).save(path, **options)
            case ".mp4":
                from ..formats.video.writer import write_clip  # loads FFmpeg

                write_clip(path, content, **options)
            case ".wav":
                with wave.open(str(path), "wb") as sound:
                    sound.setparams((len(content), 2, options["rate"], 0, "NONE", ""))
                    sound.writeframes((content.T * 32767).astype("<i2").tobytes())
            case ".json":
                path.write_text(json.dumps(content))
            case ".jsonl":
                path.write_text("".join(f"{json.dumps(record)}\n" for record in content))
            case ".txt":
                path.write_text("".join(f"{line}\n" for line in content), encoding="utf-8")
            case ".csv":
                with path.open("w", newline="", encoding="utf-8") as file:
                    csv.writer(file).writerows(content)
            case _:
                raise RecipeError(f"save cannot write {name}. Write the file yourself, to path({name!r}).")

    def save_mds(self, rows: Iterable[Mapping[str, Any]], **options: Any) -> None:
        """Write `rows` into `root` as MDS shards. `options` go to `streaming.MDSWriter`."""
        streaming = import_extra("streaming", "mds", "Writing MDS")
        self.root.mkdir(parents=True, exist_ok=True)
        with streaming.MDSWriter(out=str(self.root.resolve()), **options) as writer:
            for row in rows:
                writer.write(row)
