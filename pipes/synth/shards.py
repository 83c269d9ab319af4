"""Layouts with many samples a file."""

import io
import json
import tarfile
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save, save_file

from ..extras import import_extra
from .maker import SampleWriter, inside


def _stretches(samples: int, most: int = 4) -> list[range]:
    count = min(most, samples)
    return [range(samples * shard // count, samples * (shard + 1) // count) for shard in range(count)]


def latent_shards(root: Path, make: SampleWriter) -> Path:
    side, features = make.size(16, 32), make.size((16, 48), (256, 768))
    shards = _stretches(make.samples)
    for number, rows in enumerate(shards):
        latents = make.latent(len(rows), 4, side, side)
        tensors = {"latents": latents, "latents_flip": latents.flip(-1), "labels": make.integers(1000, len(rows))}
        tensors["encoder_0_features"] = make.noise(len(rows), *features)
        metadata = {"total_size": str(len(rows)), "shard": str(number), "num_shards": str(len(shards))}
        save_file(tensors, inside(root / f"latents_shard{number:02}_of_{len(shards):02}.safetensors"), metadata)
    index = {"num_shards": len(shards), "total_samples": make.samples, "encoder_types": ["dinov2-vit-b"]}
    (root / "dataset_index.json").write_text(json.dumps(index))
    stats = {"mean": 0.1 * make.noise(1, 4, 1, 1), "std": 1 + 0.1 * make.noise(1, 4, 1, 1).abs()}
    torch.save(stats, root / "latents_stats.pt")
    return root


def mds_latents(root: Path, make: SampleWriter) -> Path:
    streaming = import_extra("streaming", "mds", "Writing MDS")
    shape, (length, width) = make.size((16, 3, 8, 12), (16, 9, 60, 104)), make.size((16, 64), (256, 4096))
    arrays = ["latents", "latents_cond", "prompt_embeds", "pooled_prompt_embeds", "prompt_attention_mask"]
    columns = dict.fromkeys(arrays, "ndarray") | {"caption": "str"}
    root.mkdir(parents=True, exist_ok=True)
    with streaming.MDSWriter(
        out=str(root.resolve()), columns=columns, size_limit=make.size(1 << 18, 1 << 28)
    ) as writer:
        for number in range(make.samples):
            values = [make.latent(*shape), make.latent(*shape), make.noise(length, width)]
            values += [make.noise(make.size(24, 768)), make.mask(length).float()]
            row = {name: value.numpy() for name, value in zip(arrays, values, strict=True)}
            writer.write(row | {"caption": make.caption(number)})
    return root


def webdataset_latents(root: Path, make: SampleWriter) -> Path:
    side, text = make.size(16, 64), make.size((8, 32), (77, 768))
    for shard, numbers in enumerate(_stretches(make.samples)):
        with tarfile.open(inside(root / f"{shard:05}.tar"), "w") as archive:
            for number in numbers:
                latent, embedding = io.BytesIO(), io.BytesIO()
                np.save(latent, make.latent(4, side, side).numpy())
                torch.save(make.noise(*text, dtype=torch.float16), embedding)
                members = {
                    "npy": latent.getvalue(),
                    "pth": embedding.getvalue(),
                    "safetensors": save({"pooled": make.noise(text[1])}),
                    "txt": make.caption(number).encode(),
                    "json": json.dumps({"id": number, "score": number % 7 / 2}).encode(),
                }
                for ending, data in members.items():
                    info = tarfile.TarInfo(f"{number:08}.{ending}")
                    info.size = len(data)
                    archive.addfile(info, io.BytesIO(data))
    return root
