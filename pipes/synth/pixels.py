"""Layouts with pictures or clips."""

import csv
import hashlib
import json
from pathlib import Path

import torch
from PIL import Image
from safetensors.torch import save_file

from .maker import Maker, inside


def i2v_flow(root: Path, make: Maker) -> Path:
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


def video_caption(root: Path, make: Maker) -> Path:
    from ..formats.video.writer import write_clip  # loads FFmpeg

    rows = [(f"clip_{number:05}.mp4", make.caption(number)) for number in range(make.samples)]
    with inside(root / "captions.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("video", "caption"), *rows])
    for name, _ in rows:
        frames = make.frames(*make.size((24, 64, 96), (120, 720, 1280)))
        # With mbtree, x264 can read memory that it never set, and one seed gives different clips.
        write_clip(inside(root / "video" / name), frames, options=make.size({"mbtree": "0"}, {}))
    return root
