"""Layouts with pictures or clips."""

import csv
import hashlib
import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from safetensors.torch import save_file

from .maker import SampleWriter, inside


def i2v_flow(root: Path, make: SampleWriter) -> Path:
    """The latents' folder has its default name, whatever their size."""
    shape, text = make.size((16, 3, 8, 12), (16, 13, 60, 90)), make.size((10, 32), (226, 4096))
    with inside(root / "metadata.jsonl").open("w") as manifest:
        for number in range(make.samples):
            path = f"videos/{number:05}.mp4"
            code = hashlib.md5(path.encode(), usedforsecurity=False).hexdigest()
            print(json.dumps({"video_path": path, "hash_code": code, "prompt": make.caption(number)}), file=manifest)
            for folder, tensors in {
                "prompt_embeddings": {"prompt_embedding": make.noise(*text, dtype=torch.bfloat16)},
                "video_latent/49x480x720": {"encoded_video": make.latent(*shape, dtype=torch.bfloat16)},
                "flow_direct_f_latent": {"encoded_flow_f": make.latent(*shape, dtype=torch.bfloat16)},
            }.items():
                save_file(tensors, inside(root / folder / f"{code}.safetensors"))
            picture = make.frames(1, *make.size((72, 96), (480, 720)))[0]
            Image.fromarray(picture).save(inside(root / f"first_frames/{code}.png"))
    return root


def image_caption(root: Path, make: SampleWriter) -> Path:
    """Every fifth picture is upright."""
    with inside(root / "metadata.jsonl").open("w") as manifest:
        for number in range(make.samples):
            name, size = f"images/{number:05}.jpg", make.size((64 + number % 2 * 2, 100), (1024, 1600))
            picture = make.frames(1, *(size[::-1] if number % 5 == 4 else size))[0]
            Image.fromarray(picture).save(inside(root / name), quality=92)
            print(json.dumps({"file_name": name, "text": make.caption(number)}), file=manifest)
    return root


def kohya_cache(root: Path, make: SampleWriter) -> Path:
    """For Flux, with flip_aug. Every fifth picture is upright, and the last of several has no caption."""
    tokens, channels = make.size((8, 32), (512, 4096))
    for number in range(make.samples):
        stem, size = inside(root / f"1_scenery/{number:05}"), make.size((8, 12), (104, 152))
        height, width = size[::-1] if number % 5 == 4 else size
        tall, wide = 8 * height, 8 * width + 4  # of the picture, which is cropped a little
        Image.fromarray(make.frames(1, tall, wide)[0]).save(f"{stem}.jpg")
        if number < max(make.samples - 1, 1):
            Path(f"{stem}.txt").write_text(f"{make.caption(number)}\n")
        latents, fitted = make.latent(16, height, width), tall * 8 * width / wide
        top = (tall - fitted) // 2
        arrays = {
            "latents": latents.numpy(),
            "original_size": np.array([wide, tall]),
            "crop_ltrb": np.array([0, top, 8 * width, top + fitted]),
            "latents_flipped": latents.flip(-1).numpy(),
        }
        sized: dict[str, Any] = {f"{key}_{height}x{width}": array for key, array in arrays.items()}
        np.savez(f"{stem}_{wide:04}x{tall:04}_flux.npz", **sized)
        np.savez(
            f"{stem}_flux_te.npz",
            l_pooled=make.noise(make.size(16, 768)).numpy(),
            t5_out=make.noise(tokens, channels).numpy(),
            txt_ids=np.zeros((tokens, 3), np.float32),
            t5_attn_mask=make.mask(tokens).long().numpy(),
            apply_t5_attn_mask=False,
        )
    return root


def video_caption(root: Path, make: SampleWriter) -> Path:
    from ..formats.video.writer import write_clip  # loads FFmpeg

    rows = [(f"clip_{number:05}.mp4", make.caption(number)) for number in range(make.samples)]
    with inside(root / "captions.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("video", "caption"), *rows])
    for name, _ in rows:
        frames = make.frames(*make.size((24, 64, 96), (120, 720, 1280)))
        # With mbtree, x264 can read memory that it never set, and one seed gives different clips.
        write_clip(inside(root / "video" / name), frames, options=make.size({"mbtree": "0"}, {}))
    return root
