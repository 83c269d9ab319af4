"""Parquet and Arrow rows, shuffled, on two workers: against FastVideo's way of reading, against `datasets` on its own
files, and memory against the tensors' total size.

The first epoch is timed from a standing start with an empty cache, so it includes decoding Parquet, on either side.
"""

import contextlib
import shutil
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
from torch.utils.data import DataLoader

import latentpipes as lp
from latentpipes.synth import synthesize
from tests.plain import PLAIN

from .measure import Child, cached, consume, made, peak_pss, rate
from .report import ratios, spread, table

CLIPS, IMAGES, SHAPE, FILES = 32, 16_384, (4, 32, 32), 8
SECONDS = 1


def write_datasets(folder):
    import datasets

    datasets.disable_progress_bars()
    features = datasets.Features(latent=datasets.Array3D(SHAPE, "float32"), label=datasets.Value("int64"))
    latents = np.random.default_rng(0).standard_normal((IMAGES, *SHAPE), np.float32)
    dataset = datasets.Dataset.from_dict({"latent": latents, "label": np.arange(IMAGES) % 1000}, features)
    dataset.save_to_disk(folder / "arrow", num_shards=FILES)
    for number in range(FILES):
        dataset.shard(FILES, number).to_parquet(folder / f"parquet/data-{number:05}.parquet")


def stock(dataset, batch):
    return DataLoader(dataset, batch, shuffle=True, num_workers=2, persistent_workers=True)


def our_clips(folder, cache):
    return lp.load_recipe("fastvideo_parquet", data_dir=folder, batch_size=2, num_workers=2, cache_dir=cache)


def their_clips(folder, cache):
    return stock(PLAIN["fastvideo_parquet"](folder), 2)


def our_images(folder, cache, files=FILES):
    source = getattr(lp, f"{folder.name}_rows")(folder, f"data-0000[0-{files - 1}]*", cache_dir=cache)
    return lp.Loader(source.load_columns().select("latent", "label").shuffle().batch(256), num_workers=2)


def their_images(format, folder, cache):
    import datasets

    datasets.disable_progress_bars()
    if folder.name == "arrow":
        dataset = datasets.load_from_disk(str(folder))
    else:
        dataset = datasets.Dataset.from_parquet(sorted(map(str, folder.iterdir())), cache_dir=cache)
    return stock(dataset.with_format(format), 256)


class Side:
    def __init__(self, load, folder):
        self.load, self.folder = load, folder

    def first(self, cache):
        start = time.perf_counter()
        self.loader = self.load(self.folder, cache)
        return consume(self.loader) / (time.perf_counter() - start)

    def later(self):
        return rate(lambda: consume(self.loader), SECONDS)


@contextlib.contextmanager
def side(load, folder):
    """In a new process, with an empty cache."""
    cache = tempfile.mkdtemp(dir=folder.parent)
    try:
        with contextlib.closing(Child(Side, load, folder)) as child:
            yield child, cache
    finally:
        shutil.rmtree(cache, ignore_errors=True)


def speeds(sides, folder, runs):
    cached(folder)
    found = {name: {"first": [], "later": []} for name in sides}
    for _ in range(runs):
        for name, load in sides.items():
            with side(load, folder) as (child, cache):
                found[name]["first"].append(child.call("first", cache))
                found[name]["later"].append(child.call("later"))
    return found


def memory(folder, files):
    """The peak of all processes over an epoch, less what the process had before it, in MB."""
    with side(partial(our_images, files=files), folder) as (child, cache), peak_pss(child.pid) as samples:
        child.call("first", cache)
    return (max(samples) - samples[0]) / 1e6


def run(options):
    import datasets  # noqa: F401  # so that no side's first epoch pays for it

    clips = made(
        Path(options.data) / "fastvideo", partial(synthesize, "fastvideo_parquet", samples=CLIPS, full_size=True)
    )
    images, runs = made(Path(options.data) / "datasets", write_datasets), options.runs
    theirs = {f"datasets, as {format}": partial(their_images, format) for format in ("torch", "numpy")}
    results = {
        "fastvideo_parquet": speeds({"ours": our_clips, "FastVideo's way": their_clips}, clips, runs),
        "save_to_disk": speeds({"ours": our_images, **theirs}, images / "arrow", runs),
        "to_parquet": speeds({"ours": our_images, **theirs}, images / "parquet", runs),
    }
    rows = [
        [work, name, epoch, spread(sides["ours"][epoch]), spread(other), ratios(sides["ours"][epoch], other)]
        for work, sides in results.items()
        for name in list(sides)[1:]
        for epoch, other in sides[name].items()
    ]
    table(["Files", "Against", "Epoch", "Ours, samples a second", "Theirs", "Ratio"], rows)
    sizes = {files: IMAGES * files // FILES * 4 * int(np.prod(SHAPE)) / 1e6 for files in (FILES // 4, FILES)}
    results["memory"] = {
        format: {f"{size:.0f}": memory(images / format, files) for files, size in sizes.items()}
        for format in ("arrow", "parquet")
    }
    header = ["Peak memory, MB", *(f"{size:.0f} MB of tensors" for size in sizes.values())]
    table(header, [[format, *(f"{peak:.0f}" for peak in own.values())] for format, own in results["memory"].items()])
    return results
