"""A change of the data within an epoch of 10 million samples, the ledger's bytes, and how full packs are."""

import logging
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from safetensors.torch import save_file

import latentpipes as lp

from .report import table

SAMPLES = 10_000_000
ROWS = 10_000  # of a shard
BUDGET = 32_768
CLIPS = [frames * area for frames in (5, 9, 13, 17, 21) for area in (1560, 1024, 880, 390)]  # tokens
IMAGES = [256, 988, 1024, 3952, 4096]


def files(folder, first, count):
    """Keys of 36 bytes, in 41 buckets."""
    numbers = np.arange(first, first + count)
    names = pc.utf8_lpad(pa.array(numbers).cast(pa.string()), 12, "0")
    keys = pc.binary_join_element_wise("videos/part0/clip_", names, ".npz.z", "")
    return lp.from_table({"id": keys, "shape": (numbers % 41).astype(np.int8)}, key="id").shuffle().batch(4, by="shape")


def shards(folder, first, count):
    names = [f"{number:05}.safetensors" for number in range(first // ROWS, (first + count) // ROWS)]
    for name in names:
        if not (folder / name).exists():
            save_file({"x": torch.zeros(ROWS, dtype=torch.uint8)}, folder / name)
    return lp.safetensors_rows(folder, files=names).shuffle(8).batch(4)


def timed(function, *arguments, **options):
    start = time.perf_counter()
    return function(*arguments, **options), time.perf_counter() - start


def change(make, folder, samples):
    """Halfway through the epoch, 1% of the samples go and as many come."""
    ledger, result = folder / "ledger", {}

    def start(first, key):
        pipe = make(folder, first, samples)
        lp.Loader(pipe, rank=0, world_size=64)  # builds the table, which any start has to
        loader, result[key] = timed(lp.Loader, pipe, rank=0, world_size=64, ledger=ledger, on_change="continue")
        return loader

    def size(pattern):
        return sum(file.stat().st_size for file in ledger.glob(pattern))

    loader = start(0, "first_start")
    result["snapshot_bytes"] = size("*")
    loader.seek(len(loader) // 2)
    for key in ("change", "restart"):
        state, loader = loader.state_dict(), None
        loader = start(samples // 100, f"{key}_start")
        result[key] = result.pop(f"{key}_start") + timed(loader.load_state_dict, state)[1]
    return result | {"segment_bytes": size("segment-*"), "state_bytes": len(loader.state_dict()["latentpipes"])}


def fill(images):
    """Of 100,000 samples, a share of which are images."""
    pick = np.random.default_rng(0)
    clips = pick.choice(CLIPS, 100_000, p=pick.dirichlet(np.ones(len(CLIPS))))
    tokens = np.where(pick.random(len(clips)) < images, pick.choice(IMAGES, len(clips)), clips)
    return int(tokens.sum()) / BUDGET / len(lp.Loader(lp.from_table({"tokens": tokens}).pack(BUDGET)))


def run(options, samples=SAMPLES):
    results = {}
    logging.getLogger("latentpipes").setLevel(logging.ERROR)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", lp.PipeWarning)
        for make in (files, shards):
            with tempfile.TemporaryDirectory(dir=options.data) as folder:
                results[make.__name__] = change(make, Path(folder), samples)
    table(
        [
            f"{samples:,} samples in",
            "First start, s",
            "Change, s",
            "Restart, s",
            "Snapshot, B",
            "Segment, B",
            "State, B",
        ],
        [
            [name, *(f"{own[key]:.1f}" for key in ("first_start", "change", "restart"))]
            + [f"{own[f'{key}_bytes']:,}" for key in ("snapshot", "segment", "state")]
            for name, own in results.items()
        ],
    )
    results["fill"] = {images: fill(images) for images in (0, 0.2, 0.5, 0.8)}
    table(["Images", "Fill of packs"], [[f"{share:.0%}", f"{own:.1%}"] for share, own in results["fill"].items()])
    return results
