"""From long clips with sound and two captions each to a trained toy model, while the data grows.

    python precompute_and_train.py                          # all of it, in a temporary folder
    python precompute_and_train.py add DIR --count 8        # made-up clips, in DIR/data
    torchrun --nproc-per-node 2 precompute_and_train.py encode DIR    # kill it, and go on with any number of ranks
    python precompute_and_train.py train DIR --steps 3      # resumes from its checkpoint, on the current data

It needs diffusers and transformers. The encoders are small and have random weights, so nothing is downloaded.
"""

import argparse
import json
import tempfile
from pathlib import Path

import av
import numpy as np
import torch
from diffusers import AutoencoderKLWan, AutoencoderOobleck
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


class AudioEncoder(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.vae = AutoencoderOobleck(8, [4, 8, 8], [1, 1, 2], 4, 4, audio_channels=1, sampling_rate=8000)
        self.vae.enable_slicing()

    def forward(self, batch):
        return {"sound": self.vae.encode(batch["audio"]).latent_dist.mode()}  # [B, 4, T]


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
        return {"text": [text[:length] for text, length in zip(states, lengths, strict=True)]}  # without the padding


def encode(folder, **options):
    windows = (
        lp.read_manifest(folder / "data/clips.jsonl", key="file", paths="file")
        .probe("file", columns=["height", "width"], size=[(32, 48), (48, 32)])
        .windows("file", frames=[5, 9], fps=8)
    )
    video = (
        windows.batch(4, by=["length", "height", "width"])
        .decode_frames("file", "length", to="video", start="start", fps=8, size=("height", "width"), to_range=(-1, 1))
        .select("video")
    )
    audio = (
        windows.batch(4, by="length")
        .decode_audio("file", 8000, to="audio", start="start", duration="duration", missing="silence")
        .select("audio", "has_audio")
    )
    text = windows.variants("captions", to="caption").select("caption").batch(16)
    for name, pipe, encoder, more in (
        ("video", video, VideoEncoder, {}),
        ("audio", audio, AudioEncoder, {"keep": "has_audio"}),
        ("text", text, TextEncoder, {"constants": {"empty": {"caption": ""}}}),
    ):
        report = lp.precompute(pipe, encoder, folder / name, version=f"toy-{name}", **more, **options)
        print(f"{name}: {report.stored} of {report.samples} were stored; rank {report.rank} added {report.computed}")


class Denoiser(nn.Module):
    """Called on a batch, it gives the flow-matching loss of the video, given its text and sound."""

    def __init__(self):
        super().__init__()
        self.inner, self.outer = nn.Conv3d(4, 16, 1), nn.Conv3d(16, 4, 3, padding=1)
        self.text, self.sound, self.gate = nn.Linear(16, 16), nn.Linear(4, 16), nn.Linear(1, 4)

    def forward(self, batch):
        clean, noise, t, mask = batch["latents"], batch["noise"], batch["t"], batch["text_mask"][..., None]
        noisy, text = clean.lerp(noise, t.view(-1, 1, 1, 1, 1)), (batch["text"] * mask).sum(1) / mask.sum(1)
        context = self.text(text) + self.sound(batch["sound"].mean(2)) * batch["has_audio"][:, None]
        hidden = nn.functional.silu(self.inner(noisy) + context.view(-1, 16, 1, 1, 1))
        velocity = self.outer(hidden) + noisy * self.gate(8 * t[:, None] - 4).view(-1, 4, 1, 1, 1)
        return nn.functional.mse_loss(velocity, noise - clean)


def add_noise(sample, rng):
    return sample | {"t": torch.tensor(rng.uniform()), "noise": rng.normal(sample["latents"].shape)}


def train(folder, steps):
    names = ["video", "audio", "text"]
    pipe = (
        lp.recipes.precomputed([folder / name for name in names], version=[f"toy-{name}" for name in names])
        .dropout("text", 0.1, constant="empty")  # otherwise one of the two captions, picked at each visit
        .sample_latent()
        .map(add_noise)
    )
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
    """Write clips of drifting stripes: wide and upright, of several lengths, and all but every third with a tone."""
    (data := folder / "data").mkdir(parents=True, exist_ok=True)
    first = len(list(data.glob("*.mp4")))
    for number in range(first, first + count):
        (height, width), seconds = (64, 40) if number % 4 == 3 else (40, 64), 2 + number % 3
        time, y, x, colour = np.ogrid[: 16 * seconds, :height, :width, :3]
        frames = (127 + 120 * np.sin((x + y * colour + 3 * time) / (2 + number % 7))).astype(np.uint8)
        tone = np.sin(np.arange(16000 * seconds, dtype=np.float32) * (1 + number) / 50)[None] / 2
        with av.open(data / f"{number:03}.mp4", "w") as file:
            video = file.add_stream("mpeg4", rate=16, width=width, height=height)
            if number % 3:
                audio = file.add_stream("aac", rate=16000, layout="mono")
                sound = av.AudioFrame.from_ndarray(tone, "fltp", "mono")
                sound.sample_rate, sound.pts = 16000, 0
                file.mux([*audio.encode(sound), *audio.encode(None)])
            for frame in (*(av.VideoFrame.from_ndarray(frame, "rgb24") for frame in frames), None):
                file.mux(video.encode(frame))
        captions = [f"stripes, take {number}", f"{'very ' * (number % 5)}bright stripes drift by in take {number}"]
        with open(data / "clips.jsonl", "a") as manifest:
            print(json.dumps({"file": f"{number:03}.mp4", "captions": captions}), file=manifest)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("command", nargs="?", choices=["add", "encode", "train"])
    parser.add_argument("folder", nargs="?", type=Path, default=Path("runs/precompute"))
    parser.add_argument("--count", type=int, default=8)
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
            for count, steps in ((args.count, 4), (2, args.steps)):
                add(Path(scratch), count)
                encode(Path(scratch))
                train(Path(scratch), steps)
