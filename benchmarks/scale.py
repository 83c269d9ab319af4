"""Start-up time and memory on large tables, each at full size and at a tenth, each in a new interpreter."""

import contextlib
import csv
import gc
import itertools
import json
import os
import statistics
import time

import psutil

import latentpipes as lp

from .measure import consume, made, once, pss
from .report import table


def warm_up():
    """Imports and first-use costs are not start-up of the data."""
    list(lp.Loader(lp.from_dataset(range(4), to="x").derive("y", field="index").take(2).shuffle().batch(by="y")))
    lp.recipes.latent_shards  # noqa: B018


def settled():
    gc.collect()
    return pss()


def rows_in_shards(folder, rows):
    idle = settled()  # torch is imported, and nothing of latentpipes has run
    warm_up()
    figures, state = {"fresh": [], "resumed": []}, None
    for name in ["fresh", "resumed"] * 5:
        start = time.perf_counter()
        loader = lp.load_recipe("latent_shards", data_dir=folder, batch_size=256, num_workers=2)
        loader.load_state_dict(state if name == "resumed" else {})
        next(iter(loader))
        figures[name].append(time.perf_counter() - start)
        if state is None:
            loader.seek(len(loader) * 9 // 10)
            state = loader.state_dict()
            loader.seek(0)
            batches = iter(loader)
            done = consume(itertools.islice(batches, 200))
            workers = [child for child in psutil.Process().children() if "resource_tracker" not in str(child.cmdline())]
            before = sum(worker.memory_full_info().uss for worker in workers)
            assert done + consume(batches) == rows
            figures["growth"] = sum(worker.memory_full_info().uss for worker in workers) - before
            figures["memory"] = settled() - idle
        loader.close()
    return figures | {name: statistics.median(figures[name]) for name in ("fresh", "resumed")}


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
    for function in [standard, ours] * 5:
        start = time.perf_counter()
        result = function(path)
        times[function].append(time.perf_counter() - start)
        del result
    return {"standard": statistics.median(times[standard]), "ours": statistics.median(times[ours]), "bytes": memory}


def planning(ranks):
    """The trainer's choice of the step and the worker's look-up of its rows: 4 sources, 10 buckets each."""
    sources = [lp.from_dataset(range(ranks * size)) for size in (400, 300, 200, 100)]
    pipe = lp.mix(sources, proportion=[1, 2, 3, 4]).derive("bucket", template="{index}", pattern="(.)$")
    loader = lp.Loader(pipe.shuffle().batch(4, by="bucket"), rank=ranks // 2, world_size=ranks)
    tasks, times = loader._position.tasks(loader._position.cursor), []
    for _ in range(len(loader)):
        start = time.perf_counter()
        loader._runner.pick(next(tasks))
        times.append(time.perf_counter() - start)
    return {"median": statistics.median(times), "p99": statistics.quantiles(times, n=100)[-1]}


def run(options):
    from .works import write_shards

    results, folder = {}, options.data / "scale"
    rows = []
    for count in (10**6, 10**7):
        shards = made(folder / f"rows-{count}", lambda path, n=count: write_shards(path, 100, n // 100, (4, 2, 2)))
        x = results[f"rows {count}"] = once(rows_in_shards, shards, count)
        rows.append(
            [
                f"{count:,}",
                f"{x['fresh']:.2f}",
                f"{x['resumed']:.2f}",
                f"{x['memory'] / 1e6:.0f}",
                f"{x['growth'] / 1e6:.1f}",
            ]
        )
    table(["Rows in 100 shards", "First batch, s", "Resumed at 90%, s", "MB above idle", "Workers' growth, MB"], rows)
    rows = []
    for count in (10**5, 10**6):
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
