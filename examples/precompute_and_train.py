"""From a folder of clips and images with captions to a trained toy model, while the data grows.

    python precompute_and_train.py                          # all of it, in a temporary folder
    python precompute_and_train.py add DIR --count 24       # made-up clips and images, in DIR/data
    torchrun --nproc-per-node 2 precompute_and_train.py encode DIR    # kill it, and go on with any number of ranks
    python precompute_and_train.py train DIR --steps 3      # goes on from its checkpoint, with the data of now

It needs diffusers and transformers. The encoders are small and have random weights, so nothing is downloaded.
"""

import argparse
import tempfile
from pathlib import Path

import av
import numpy as np
import torch
from diffusers import AutoencoderKLWan
from PIL import Image
from torch import nn
from transformers import ByT5Tokenizer, T5Config, T5EncoderModel

import latentpipes as lp


class VideoEncoder(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)  # stands for from_pretrained
        self.vae = AutoencoderKLWan(base_dim=4, z_dim=4, dim_mult=[1, 1, 2, 2], num_res_blocks=1)
        self.vae.enable_slicing()  # one clip at a time, so that not even rounding depends on the batch

    def forward(self, batch):
        posterior = self.vae.encode(batch["video"].transpose(1, 2)).latent_dist  # of [B, 3, F, H, W]
        return {"mean": posterior.mean, "logvar": posterior.logvar}  # so that each epoch samples anew


class TextEncoder(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.tokenizer = ByT5Tokenizer()
        self.t5 = T5EncoderModel(T5Config(vocab_size=384, d_model=16, d_kv=8, d_ff=32, num_layers=1, num_heads=2))

    def forward(self, batch):
        tokens = self.tokenizer(batch["caption"], padding="max_length", max_length=64, truncation=True)
        tokens = tokens.convert_to_tensors("pt").to(self.t5.device)
        states, lengths = self.t5(**tokens).last_hidden_state, tokens.attention_mask.sum(1)
        return {"text": [own[:length] for own, length in zip(states, lengths, strict=True)]}  # without the padding


def encode(folder, **options):
    files = lp.list_files(folder / "data", ["*.mp4", "*.png"]).pair("path", suffix=".txt", to="caption")
    clips = (
        files.probe("path", format="video", columns=["frames", "height", "width"], fps=8, size=[(32, 48), (48, 32)])
        .derive("length", fn=lambda row: min((row["frames"] - 1) // 4 * 4 + 1, 9))  # an image is one frame
        .batch(4, by=["length", "height", "width"])
        .decode_frames("path", "length", to="video", fps=8, size=("height", "width"), to_range=(-1, 1))
        .select("video")
    )
    captions = files.load_file("caption").select("caption").batch(16)
    for name, pipe, encoder in (("video", clips, VideoEncoder), ("text", captions, TextEncoder)):
        report = lp.precompute(pipe, encoder, folder / name, version="toy-1", **options)
        print(f"{name}: {report.stored} of {report.samples} were stored; rank {report.rank} added {report.computed}")


class Denoiser(nn.Module):
    """Called on a batch, it gives the flow-matching loss."""

    def __init__(self):
        super().__init__()
        self.inner, self.text, self.outer = nn.Conv3d(4, 16, 1), nn.Linear(16, 16), nn.Conv3d(16, 4, 3, padding=1)
        self.gate = nn.Linear(1, 4)

    def forward(self, batch):
        clean, noise, t, mask = batch["latents"], batch["noise"], batch["t"], batch["text_mask"][..., None]
        noisy, text = clean.lerp(noise, t.view(-1, 1, 1, 1, 1)), (batch["text"] * mask).sum(1) / mask.sum(1)
        hidden = nn.functional.silu(self.inner(noisy) + self.text(text).view(-1, 16, 1, 1, 1))
        velocity = self.outer(hidden) + noisy * self.gate(8 * t[:, None] - 4).view(-1, 4, 1, 1, 1)
        return nn.functional.mse_loss(velocity, noise - clean)


def add_noise(sample, rng):
    return sample | {"t": torch.tensor(rng.uniform()), "noise": rng.normal(sample["latents"].shape)}


def train(folder, steps):
    pipe = lp.recipes.precomputed([folder / "video", folder / "text"]).sample_latent().map(add_noise)
    loader = lp.Loader(pipe.select("*", "__key__").shuffle().batch(2), ledger=folder / "ledger", on_change="continue")
    torch.manual_seed(0)
    model = Denoiser()
    parts = {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), 1e-2), "data": loader}
    if (checkpoint := folder / "checkpoint.pt").exists():
        for name, state in torch.load(checkpoint, weights_only=True).items():
            parts[name].load_state_dict(state)
    batches = loader.forever()
    for _ in range(steps):
        epoch, batch = loader.epoch, next(batches)
        (loss := model(batch)).backward()
        parts["optimizer"].step()
        parts["optimizer"].zero_grad()
        print(f"epoch {epoch}, loss {loss.item():.3f}: {' '.join(batch['__key__'])}")
    torch.save({name: part.state_dict() for name, part in parts.items()}, checkpoint)


def add(folder, count):
    """Drifting stripes: wide and upright, short and long, and every third an image."""
    (data := folder / "data").mkdir(parents=True, exist_ok=True)
    first = len(list(data.glob("*.txt")))
    for number in range(first, first + count):
        (height, width), length = (64, 40) if number % 4 == 3 else (40, 64), [1, 12, 20][number % 3]
        time, y, x, colour = np.ogrid[:length, :height, :width, :3]
        frames = (127 + 120 * np.sin((x + y * colour + 3 * time) / (2 + number % 7))).astype(np.uint8)
        (data / f"{number:03}.txt").write_text(f"{'very ' * (number % 5)}bright stripes, take {number}")
        if length == 1:
            Image.fromarray(frames[0]).save(data / f"{number:03}.png")
            continue
        with av.open(data / f"{number:03}.mp4", "w") as file:
            stream = file.add_stream("mpeg4", rate=16, width=width, height=height)
            for frame in (*(av.VideoFrame.from_ndarray(frame, "rgb24") for frame in frames), None):
                file.mux(stream.encode(frame))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("command", nargs="?", choices=["add", "encode", "train"])
    parser.add_argument("folder", nargs="?", type=Path, default=Path("runs/precompute"))
    parser.add_argument("--count", type=int, default=24)
    parser.add_argument("--steps", type=int, default=20)
    args = parser.parse_args()
    if args.command == "add":
        add(args.folder, args.count)
    elif args.command == "encode":
        encode(args.folder)
    elif args.command == "train":
        train(args.folder, args.steps)
    else:
        with tempfile.TemporaryDirectory() as scratch:
            for count, steps in ((args.count, 4), (6, args.steps)):
                add(Path(scratch), count)
                encode(Path(scratch))
                train(Path(scratch), steps)
