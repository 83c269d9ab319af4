"""Layouts with a tensor file or two for each sample."""

import csv
import hashlib
import json
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from safetensors.torch import save_file

from .maker import SampleWriter, inside


def mochi_latents(root: Path, make: SampleWriter) -> Path:
    shape, (length, width) = make.size((3, 12, 20), (28, 60, 106)), make.size((16, 64), (256, 4096))
    for number in range(make.samples):
        name = f"part{number % 2}/clip_{number:05}"
        moments = torch.cat([make.latent(1, 12, *shape), make.noise(1, 12, *shape) - 5], 1)
        mean, logvar = moments.to(torch.bfloat16, memory_format=torch.channels_last_3d).chunk(2, 1)
        torch.save({"mean": mean, "logvar": logvar}, inside(root / f"videos/{name}.latent.pt"))
        caption = {"y_feat": [make.noise(1, length, width)], "y_mask": [make.mask(length)[None]]}
        torch.save(caption, inside(root / f"captions/{name}.embed.pt"))
    return root / "videos"


def cogvideox_cache(root: Path, make: SampleWriter) -> Path:
    frames, height, width = make.size((9, 64, 96), (49, 480, 720))
    prompts = [make.caption(number) for number in range(make.samples)]
    stems = [f"clip.{number:05}" for number in range(make.samples)]
    inside(root / "videos.txt").write_text("".join(f"videos/{stem}.mp4\n" for stem in stems))
    (root / "prompts.txt").write_text("".join(f"{prompt}\n" for prompt in prompts))
    for stem, prompt in zip(stems, prompts, strict=True):
        video = make.latent(16, frames // 4 + 1, height // 8, width // 8, dtype=torch.bfloat16)
        folder = root / f"cache/video_latent/cogvideox-i2v/{frames}x{height}x{width}"
        save_file({"encoded_video": video}, inside(folder / f"{stem}.safetensors"))
        embedding = make.noise(*make.size((10, 32), (226, 4096)), dtype=torch.bfloat16)
        name = hashlib.sha256(prompt.encode()).hexdigest()
        save_file({"prompt_embedding": embedding}, inside(root / f"cache/prompt_embeddings/{name}.safetensors"))
        Image.fromarray(make.frames(1, height, width)[0]).save(inside(root / f"first_frames/{stem}.png"))
    return root


def wan_tensors(root: Path, make: SampleWriter) -> Path:
    shape = make.size((3, 8, 12), (21, 60, 104))
    with inside(root / "metadata.csv").open("w", newline="") as file:
        rows = [(f"video_{number:05}.mp4", make.caption(number)) for number in range(make.samples)]
        csv.writer(file).writerows([("file_name", "text"), *rows])
    for name, _ in rows:
        content = {
            "latents": make.latent(16, *shape, dtype=torch.bfloat16),
            "prompt_emb": {"context": make.noise(1, *make.size((12, 32), (512, 4096)), dtype=torch.bfloat16)},
            "image_emb": {
                "clip_feature": make.noise(1, *make.size((5, 16), (257, 1280)), dtype=torch.bfloat16),
                "y": make.latent(1, 20, *shape, dtype=torch.bfloat16),
            },
        }
        torch.save(content, inside(root / f"train/{name}.tensors.pth"))
    return root


def repa_moments(root: Path, make: SampleWriter) -> Path:
    side = make.size(16, 32)
    names = [f"{number // 1000:05}/img-mean-std-{number:08}.npy" for number in range(make.samples)]
    for name in names:
        moments = torch.cat([make.latent(4, side, side) * 5, make.noise(4, side, side).abs() * 0.1])
        np.save(inside(root / "vae-sd" / name), moments.numpy())
    labels = list(zip(names, make.integers(1000, make.samples).tolist(), strict=True))
    (root / "vae-sd/dataset.json").write_text(json.dumps({"labels": labels}))
    return root


def musubi_cache(root: Path, make: SampleWriter) -> Path:
    """Two shapes, and two stretches of each clip, which share its text."""
    frames, short, long = make.size((3, 8, 12), (21, 60, 104))
    for number in range(make.samples):
        clip, part = divmod(number, 2)
        height, width = (long, short) if clip % 3 == 2 else (short, long)
        stem, length = f"my_clip_{clip:04}", 4 * frames - 3
        source = "0720x1280" if clip % 3 == 2 else "1920x1080" if clip % 3 else "1280x0720"
        latents = {f"latents_{frames}x{height}x{width}_bfloat16": make.latent(16, frames, height, width).bfloat16()}
        save_file(latents, inside(root / f"{stem}_{part * length:05}-{length:03}_{source}_wan.safetensors"))
        if not part:
            text = make.noise(4 + int(make.integers(make.size(8, 200))), make.size(32, 4096))
            save_file({"varlen_t5_bfloat16": text.bfloat16()}, root / f"{stem}_wan_te.safetensors")
    return root


def ltx_precomputed(root: Path, make: SampleWriter) -> Path:
    """Landscape and portrait, which have equally many tokens."""
    (frames, short, long), text = make.size((3, 8, 12), (7, 16, 24)), make.size((16, 32), (256, 4096))
    for number in range(make.samples):
        name, (height, width) = f"videos/clip_{number:05}.pt", (long, short) if number % 8 > 5 else (short, long)
        tokens = make.latent(128, frames, height, width, dtype=torch.bfloat16).flatten(1).T.contiguous()
        video = {"latents": tokens, "num_frames": frames, "height": height, "width": width, "fps": 24000 / 1001}
        torch.save(video, inside(root / ".precomputed/latents" / name))
        prompt = {"prompt_embeds": make.noise(*text, dtype=torch.bfloat16), "prompt_attention_mask": make.mask(text[0])}
        torch.save(prompt, inside(root / ".precomputed/conditions" / name))
    return root


def diffsynth_cache(root: Path, make: SampleWriter) -> Path:
    """Wan's inputs from two ranks, less the Pillow frames, so that they load without `allow_pickle`."""
    frames, height, width = make.size((3, 8, 12), (21, 60, 104))
    for number in range(make.samples):
        shared = {
            "height": 8 * height,
            "width": 8 * width,
            "num_frames": 4 * frames - 3,
            "cfg_scale": 1,
            "tiled": False,
            "rand_device": torch.device("cpu"),
            "max_timestep_boundary": 1.0,
            "min_timestep_boundary": 0.0,
            "input_latents": make.latent(1, 16, frames, height, width, dtype=torch.bfloat16),
        }
        text = {"context": make.noise(1, *make.size((12, 32), (512, 4096)), dtype=torch.bfloat16)}
        inputs = shared, {"prompt": make.caption(number)} | text, text
        torch.save(inputs, inside(root / f"{number % 2}/{number // 2}.pth"))
    return root
