"""`precompute`: how busy it keeps an encoder, its memory, a run with nothing to do, and what reading costs."""

import os
import shutil
import threading
import time

import psutil
import torch
from safetensors.torch import save_file

import latentpipes as lp

from .measure import consume, once, rate, summary
from .report import table

FILES = 1_000_000  # for the run with nothing to do
BATCHES, SECONDS, RESULT = 100, 0.1, (16, 8, 32, 32)  # the encoder's: 8 results of 256 KiB in each tenth of a second
SHARD_SIZES = 16 << 20, 64 << 20
READS = {"4×32×32": ((4, 32, 32), 16_384, 256), "16×13×30×52": ((16, 13, 30, 52), 256, 4)}  # shape, samples, batch
READ_SECONDS, VARIANT_SAMPLES = 1.5, 256


def encode_steadily(folder, source, shard_size, batches):
    """The share of the time from the first batch to the last commit that is the encoder's, and the memory gained."""
    process, spans, peaks, done = psutil.Process(), [], [], threading.Event()
    result = torch.randn(8, *RESULT).bfloat16()

    def encode(batch):
        start = time.perf_counter()
        peaks.append(process.memory_info().rss)
        time.sleep(SECONDS)  # as the host waits for a GPU
        spans.append((start, time.perf_counter()))
        return {"latents": result[: len(batch["latents"])]}

    def watch():
        while not done.wait(0.02):
            peaks.extend([process.memory_info().rss] if peaks else [])

    shutil.rmtree(folder, ignore_errors=True)
    pipe = lp.safetensors_rows(source).take(8 * batches).load_safetensors("shard", ["latents"]).select("latents")
    threading.Thread(target=watch, daemon=True).start()
    lp.precompute(pipe.batch(8), encode, folder, version="1", num_workers=1, shard_size=shard_size)
    busy = sum(end - start for start, end in spans) / (time.perf_counter() - spans[0][0])
    done.set()
    shutil.rmtree(folder)
    return busy, max(peaks) - peaks[0]


def make_files(folder, count):
    """Links, which are made quickly and cost as much to list and to stat."""
    for start in range(0, count, 1000):
        if not (inner := folder / f"{start:07}").exists():
            (partial := folder / ".partial").mkdir(parents=True, exist_ok=True)
            (first := partial / f"clip_{start:07}.mp4").touch()
            for number in range(start + 1, min(start + 1000, count)):
                os.link(first, f"{partial}/clip_{number:07}.mp4")
            partial.rename(inner)


def list_and_stat(folder):
    start = time.perf_counter()
    found = [
        (entry.path, status.st_size, status.st_mtime_ns)
        for inner in os.scandir(folder)
        for entry in os.scandir(inner)
        for status in [entry.stat()]
    ]
    assert found
    return time.perf_counter() - start


def run_over_files(folder, output):
    precompute = lp.precompute  # imports it
    start = time.perf_counter()
    pipe = lp.list_files(folder, "*.mp4").batch(4096)
    report = precompute(pipe, lambda batch: {"x": torch.zeros(len(batch["path"]))}, output, version="1", num_workers=0)
    return time.perf_counter() - start, report.computed


def make_twins(folder, shape, samples):
    """The same tensors in both layouts, in eight shards each."""
    if not (folder / "ours/bad.jsonl").exists():
        (folder / "shards").mkdir(parents=True, exist_ok=True)
        for number in range(8):
            tensors = {"latents": torch.randn(samples // 8, *shape).half(), "labels": torch.arange(samples // 8)}
            save_file(tensors, folder / f"shards/latents_shard{number:02}_of_08.safetensors")
        pipe = lp.safetensors_rows(folder / "shards").load_safetensors("shard").select("latents", "labels")
        size = sum(tensor.nbytes for tensor in tensors.values())
        lp.precompute(pipe.batch(32), lambda x: x, folder / "ours", version="1", num_workers=0, shard_size=size)


def variant_bytes(folder, samples):
    """The bytes that one epoch reads from a cache with four variants of each sample, and the bytes of its shards."""

    def encode(batch):
        return {"latents": batch["id"].view(-1, 1, 1, 1, 1).expand(-1, *RESULT).bfloat16()}

    shutil.rmtree(folder, ignore_errors=True)
    pipe = lp.from_table({"id": range(samples)}, key="id").variants(4).map(lambda x, rng: x + rng.uniform(), "id")
    lp.precompute(pipe.batch(8), encode, folder, version="1", num_workers=0, shard_size=SHARD_SIZES[0])
    loader = lp.load_recipe("precomputed", data_dir=folder, batch_size=8, num_workers=0)
    loader.peek()  # so that imports are not counted
    before = psutil.Process().io_counters().read_chars  # as the kernel counts them
    assert sum(len(batch["latents"]) for batch in loader) == samples
    read = psutil.Process().io_counters().read_chars - before
    return {"read": read, "stored": sum(path.stat().st_size for path in folder.glob("shards/*"))}


def read(folder, batch, runs, seconds):
    options = {"batch_size": batch, "num_workers": 2}
    loaders = {
        "precomputed": lp.load_recipe("precomputed", data_dir=folder / "ours", **options),
        "latent_shards": lp.load_recipe("latent_shards", data_dir=folder / "shards", as_pair=True, **options),
    }
    rates = {side: [] for side in loaders}
    for _ in range(runs + 1):
        for side, loader in loaders.items():
            rates[side].append(rate(lambda loader=loader: consume(loader), seconds))
    return {side: summary(values[1:]) for side, values in rates.items()}


def run(options):
    root, results = options.data / "precompute", {"reading": {}, "encoding": {}}
    for name, (shape, samples, batch) in READS.items():
        once(make_twins, root / name, shape, samples)
        results["reading"][name] = once(read, root / name, batch, options.runs, READ_SECONDS)
    for size in SHARD_SIZES:
        source = root / next(iter(READS)) / "shards"
        busy, gained = once(encode_steadily, root / "steady", source, size, BATCHES)
        results["encoding"][size] = {"busy": busy, "memory": gained}
    results["variants"] = once(variant_bytes, root / "variants", VARIANT_SAMPLES)
    files, output = root / f"files_{FILES}", root / f"output_{FILES}"
    make_files(files, FILES)
    if not (output / "bad.jsonl").exists():
        once(run_over_files, files, output)
    list_and_stat(files)  # warms the caches
    seconds, computed = once(run_over_files, files, output)
    assert not computed
    results["nothing to do"] = {"ours": seconds, "list and stat": once(list_and_stat, files)}
    return results


def show(results):
    rows = [[f"{int(size) >> 20}", f"{x['busy']:.1%}", x["memory"] >> 20] for size, x in results["encoding"].items()]
    table(["Shard size, MiB", "Encoder busy", "Memory gained, MiB"], rows)
    read, stored = results["variants"].values()
    header = ["Four variants stored, MiB", "Read in an epoch, MiB", "Share"]
    table(header, [[f"{stored / 2**20:.1f}", f"{read / 2**20:.1f}", f"{read / stored:.1%}"]])
    ours, plain = results["nothing to do"].values()
    header = [f"Nothing to do for {FILES:,} files, s", "List and stat, s", "Ratio"]
    table(header, [[f"{ours:.1f}", f"{plain:.1f}", f"{ours / plain:.1f}"]])
    rates = {name: [side["median"] for side in sides.values()] for name, sides in results["reading"].items()}
    rows = [[name, f"{ours:,.0f}", f"{theirs:,.0f}", f"{ours / theirs:.2f}"] for name, (ours, theirs) in rates.items()]
    table(["Latent", "precomputed, samples/s", "latent_shards, samples/s", "Ratio"], rows)
