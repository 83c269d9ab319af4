"""Runs the training loop that `latentpipes demo` kills. Its arguments are data_dir, a work folder and num_workers."""

import sys
from pathlib import Path

import torch

from ..config.load import load_recipe
from ..loader import Loader

EPOCHS, BATCH_SIZE = 2, 4


def make_loader(data_dir: Path | str, workers: int) -> Loader:
    return load_recipe(
        "mochi_latents", data_dir=data_dir, batch_size=BATCH_SIZE, caption_dropout=0.2, num_workers=workers
    )


def train(data_dir: str, work: Path, workers: int) -> None:
    loader, checkpoint = make_loader(data_dir, workers), work / "checkpoint.pt"
    if checkpoint.exists():
        loader.load_state_dict(torch.load(checkpoint, weights_only=True))
    for _ in range(loader.epoch, EPOCHS):
        for batch in loader:
            # Files are numbered by arrival, not by the loader's step, so that a lost or repeated batch is visible.
            torch.save(batch, work / f"batch_{len(list(work.glob('batch_*'))):03}.pt")
            torch.save(loader.state_dict(), work / "partial.pt")
            (work / "partial.pt").replace(checkpoint)
            print("step", flush=True)
            sys.stdin.readline()  # simulates the model's step, which ends when the demo writes a line


if __name__ == "__main__":
    train(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]))
