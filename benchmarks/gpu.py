"""python -m benchmarks.gpu DEVICE FOLDER: how long a 100 ms step waits for a 256 MB batch, beside a stock DataLoader.

The wait runs from asking for a batch until the trainer's stream can read it. On "cpu" this is only a small rehearsal.
"""

import statistics
import sys
import time
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch.utils.data import DataLoader, Dataset, RandomSampler

import latentpipes as lp
from latentpipes.execute.driver import default_workers

STEP_SECONDS, TARGET = 0.1, 0.01  # the target is the wait's share of a step
BATCH, SAMPLES, WARM_UP = 8, 64, 20


class Files(Dataset):
    def __init__(self, folder):
        self.paths = sorted(folder.glob("*.safetensors"))

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return load_file(self.paths[index])


def ours(folder, device, workers, steps):
    pipe = lp.list_files(folder, "*.safetensors").load_safetensors("path").select("latents").shuffle().batch(BATCH)
    for batch in lp.Loader(pipe.pin().to_device(device), num_workers=workers).forever():
        yield batch["latents"]


def stock(folder, device, workers, steps):
    files = Files(folder)
    sampler = RandomSampler(files, num_samples=2 * steps * BATCH)  # one long epoch, so that the workers never pause
    for batch in DataLoader(files, BATCH, sampler=sampler, num_workers=workers, pin_memory=device.type == "cuda"):
        yield batch["latents"].to(device, non_blocking=True)


def finished(device):
    """Return the time at which the trainer's stream is idle. Copies on other streams may still run."""
    if device.type == "cuda":
        torch.cuda.current_stream().synchronize()
    return time.perf_counter()


def training_step(device, side):
    """Return a function that reads a batch, and keeps the device busy for about `STEP_SECONDS`."""
    weights = torch.randn(side, side, device=device)

    def step(latents, products):
        latents.sum()
        for _ in range(products):
            weights @ weights

    step(weights, 20)
    start = finished(device)
    step(weights, 100)
    products = max(1, round(100 * STEP_SECONDS / (finished(device) - start)))
    return lambda latents: step(latents, products)


def measure(batches, step, device, steps):
    """Return the seconds of each wait and of each step, after the warm-up."""
    waits, lengths = [], []
    for _ in range(steps):
        start = finished(device)
        latents = next(batches)
        ready = finished(device)
        step(latents)
        waits.append(ready - start)
        lengths.append(finished(device) - ready)
    batches.close()
    return waits[WARM_UP:], lengths[WARM_UP:]


def main(device, folder):
    is_gpu = device.type == "cuda"
    batch_bytes, side, steps = (256 << 20, 4096, WARM_UP + 200) if is_gpu else (1 << 20, 256, WARM_UP + 10)
    folder.mkdir()
    latents = torch.randn(batch_bytes // BATCH // 2).bfloat16()
    for number in range(SAMPLES):
        save_file({"latents": latents}, folder / f"{number:02}.safetensors")
    step, workers, shares = training_step(device, side), default_workers(8), {}
    name = torch.cuda.get_device_name(device) if is_gpu else "The CPU, as a rehearsal"
    print(f"{name}; torch {torch.__version__}; {workers} workers; batches of {batch_bytes >> 20} MB")
    for label, loader in {"latentpipes": ours, "stock DataLoader": stock}.items():
        waits, lengths = measure(loader(folder, device, workers, steps), step, device, steps)
        shares[label] = sum(waits) / sum(lengths)
        print(
            f"{label}: a step takes {1e3 * statistics.mean(lengths):.1f} ms, and waits {shares[label]:.2%} of that "
            f"(median {1e3 * statistics.median(waits):.2f} ms, longest {1e3 * max(waits):.2f} ms)",
            flush=True,
        )
    if is_gpu and shares["latentpipes"] >= TARGET:
        sys.exit(f"The wait misses the target of {TARGET:.0%}.")


if __name__ == "__main__":
    main(torch.device(sys.argv[1]), Path(sys.argv[2]))
