"""Start-up time and memory on large tables, each in a new interpreter."""

import contextlib
import csv
import gc
import itertools
import json
import os
import shutil
import statistics
import time

import latentpipes as lp

from .measure import Child, made, once, peak_pss, pss
from .report import spread, table


def warm_up():
    """Imports and first-use costs are not start-up of the data."""
    list(lp.Loader(lp.from_dataset(range(4), to="x").derive("y", field="index").take(2).shuffle().batch(by="y")))
    lp.recipes.latent_shards  # noqa: B018


def settled():
    gc.collect()
    return pss()


def write_pairs(folder, count):
    for group in range(count // 1000):
        for kind, ending in (("videos", "latent"), ("captions", "embed")):
            (parent := folder / kind / f"part_{group:04}").mkdir(parents=True)
            for number in range(group * 1000, group * 1000 + 1000):
                os.close(os.open(f"{parent}/clip_{number:08}_scene.{ending}.pt", os.O_CREAT))


def write_manifests(folder, count):
    folder.mkdir()
    with (folder / "m.jsonl").open("w") as lines, (folder / "m.csv").open("w", newline="") as file:
        rows = csv.DictWriter(file, ["video", "caption", "seconds"])
        rows.writeheader()
        for number in range(count):
            caption = f"A slow pan across a harbour at dusk, with boats, gulls and wet stone; take {number}."
            rows.writerow(
                row := {
                    "video": f"part_{number // 1000:04}/{number:08}.mp4",
                    "caption": caption,
                    "seconds": number % 30,
                }
            )
            print(json.dumps(row), file=lines)


def standard(path):
    if path.is_dir():
        return [
            sorted(f"{top}/{name}" for top, _, names in os.walk(path / kind) for name in names)
            for kind in ("videos", "captions")
        ]
    with path.open(newline="") as file:
        return list(csv.DictReader(file) if path.suffix == ".csv" else map(json.loads, file))


def ours(path, workers=0):
    if path.is_dir():
        pipe = lp.recipes.mochi_latents(path / "videos")
        pipe = lp.Pipe(pipe.stages[:2])  # the files are empty, so it stops at their paths
    else:
        pipe = lp.read_manifest(path, key="video")
    return lp.Loader(pipe.shuffle().batch(256), num_workers=workers)


def start_up(path, count):
    warm_up()
    with contextlib.closing(lp.Loader(lp.from_dataset(range(9)), num_workers=2)) as empty:
        list(empty)
        idle = settled()
    loader = ours(path, workers=2)
    assert sum(1 for _ in loader) == len(loader) == -(-count // 256)
    memory = (settled() - idle) / count
    loader.close()
    times = {standard: [], ours: []}
    for function in [standard, ours] * 3:
        shutil.rmtree(os.environ["LATENTPIPES_CACHE_DIR"], ignore_errors=True)
        start = time.perf_counter()
        result = function(path)
        times[function].append(time.perf_counter() - start)
        del result
    return {"standard": statistics.median(times[standard]), "ours": statistics.median(times[ours]), "bytes": memory}


def write_sparse_shards(folder, shards, rows):
    """Real headers over holes, so that a billion rows take no room."""
    folder.mkdir()
    header = {
        "labels": {"dtype": "I64", "shape": [rows], "data_offsets": [0, 8 * rows]},
        "latents": {"dtype": "F32", "shape": [rows, 4, 2, 2], "data_offsets": [8 * rows, 72 * rows]},
    }
    text = json.dumps(header).encode().ljust(248)
    for shard in range(shards):
        with (folder / f"latents_rank00_shard{shard:05}.safetensors").open("wb") as file:
            file.write(len(text).to_bytes(8, "little") + text)
            file.truncate(256 + 72 * rows)


class Rank:
    def __init__(self):
        warm_up()
        gc.collect()

    def start(self, path, rank, ranks):
        """Seconds to the first batch."""
        start = time.perf_counter()
        if path.is_dir():
            self.loader = lp.load_recipe("latent_shards", data_dir=path, batch_size=256, num_workers=2)
        else:
            pipe = lp.read_manifest(path, key="video").shuffle().batch(256)
            self.loader = lp.Loader(pipe, rank=rank, world_size=ranks)
        self.batches = iter(self.loader)
        next(self.batches)
        return time.perf_counter() - start

    def train(self):
        for _ in itertools.islice(self.batches, 200):
            pass


def ranks_together(path, count, cache):
    """New processes that start at once, with an empty cache. Memory is that of all, above their idle state."""
    shutil.rmtree(cache, ignore_errors=True)
    with contextlib.ExitStack() as stack:
        ranks = [stack.enter_context(contextlib.closing(Child(Rank, fresh=True))) for _ in range(count)]
        with peak_pss(os.getpid()) as samples:
            for number, rank in enumerate(ranks):
                rank.send("start", path, number, count)
            seconds = max(rank.wait() for rank in ranks)
            for rank in ranks:
                rank.call("train")
        return {"first": seconds, "peak": (max(samples) - samples[0]) / 1e6, "after": (pss() - samples[0]) / 1e6}


def planning(ranks):
    """The trainer's choice of the step and the worker's look-up of its rows: 4 sources, 10 buckets each."""
    sources = [lp.from_dataset(range(ranks * size)) for size in (400, 300, 200, 100)]
    pipe = lp.mix(sources, proportion=[1, 2, 3, 4]).derive("bucket", template="{index}", pattern="(.)$")
    loader = lp.Loader(pipe.shuffle().batch(4, by="bucket"), rank=ranks // 2, world_size=ranks)
    tasks, times = loader._position.tasks(loader._position.state), []
    for _ in range(len(loader)):
        start = time.perf_counter()
        loader._runner.pick(next(tasks))
        times.append(time.perf_counter() - start)
    return {"median": statistics.median(times), "p99": statistics.quantiles(times, n=100)[-1]}


def run(options):
    results, folder, rows = {}, options.data / "scale", []
    shards = made(folder / "billion", lambda path: write_sparse_shards(path, 10_000, 100_000))
    manifest = made(folder / "manifests-2000000", lambda path: write_manifests(path, 2_000_000)) / "m.jsonl"
    for name, path, ranks in (
        ("A billion rows in 10,000 shards, 2 workers", shards, 1),
        ("A manifest of 2 million lines, 1 rank", manifest, 1),
        ("The same, 8 ranks", manifest, 8),
    ):
        runs = results[name] = [ranks_together(path, ranks, options.data / "cache") for _ in range(options.runs)]
        rows.append([name, *(spread([run[key] for run in runs]) for key in ("first", "peak", "after"))])
    table(["Data", "First batch, s", "Peak memory, MB", "After 200 steps, MB"], rows)
    rows = []
    for count in (10**6,):
        pairs = made(folder / f"pairs-{count}", lambda path, n=count: write_pairs(path, n))
        manifests = made(folder / f"manifests-{count}", lambda path, n=count: write_manifests(path, n))
        for name, path in (
            ("paired files", pairs),
            ("JSON Lines", manifests / "m.jsonl"),
            ("CSV", manifests / "m.csv"),
        ):
            x = results[f"{name} {count}"] = once(start_up, path, count)
            ratio = f"{x['ours'] / x['standard']:.2f}×"
            rows.append([name, f"{count:,}", f"{x['ours']:.2f}", f"{x['standard']:.2f}", ratio, f"{x['bytes']:.0f}"])
    table(["Table", "Samples", "Start-up, s", "Standard library, s", "Ratio", "Bytes a sample"], sorted(rows))
    rows = []
    for ranks in (410, 4096):
        x = results[f"ranks {ranks}"] = once(planning, ranks)
        rows.append([f"{ranks:,}", f"{x['median'] * 1e3:.2f}", f"{x['p99'] * 1e3:.2f}"])
    table(["Ranks", "Planning a step, median ms", "99th percentile"], rows)
    return results
