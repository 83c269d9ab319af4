"""How long `next()` takes when the workers keep up. A plain copy stands in for pinning, which needs a GPU."""

import contextlib
import statistics
import time

import torch

import latentpipes as lp
from latentpipes.execute import devices
from latentpipes.tensors.tree import map_tensors

from .measure import Child, cached, flat
from .report import spread, table
from .works import Mds, Shards, SmallShards

STEPS, EPOCH = 200, 16


class Trainer:
    def __init__(self, work):
        torch.set_num_threads(1)  # as torch's own pinning thread has
        devices.pin = lambda batch: map_tensors(torch.clone, batch)
        pipe = getattr(lp.recipes, work.recipe)(work.data_dir, **work.params).take(EPOCH * work.batch)
        self.loader = lp.Loader(pipe.shuffle().batch(work.batch).collate().pin(), num_workers=2)

    def waits(self):
        """Its step sleeps, for twice as long as the loader needs for a batch."""
        size = sum(tensor.nbytes for tensor in flat(next(iter(self.loader))))
        batches, start = self.loader.forever(), time.perf_counter()
        for _ in range(2 * EPOCH):
            next(batches)
        step, waits, edges = max((time.perf_counter() - start) / EPOCH, 0.01), [], []
        for _ in range(STEPS):
            time.sleep(step)
            is_edge, start = self.loader.step == 0, time.perf_counter()
            batch = next(batches)
            waits.append(1e3 * (time.perf_counter() - start))
            edges += waits[-1:] * is_edge
            del batch
        p99 = statistics.quantiles(waits, n=100, method="inclusive")[-1]
        return {"MB": size / 1e6, "median": statistics.median(waits), "p99": p99, "edge": statistics.median(edges)}


def run(options):
    results = {}
    for _ in range(options.runs):
        for work in (kind(options.data) for kind in (SmallShards, Mds, Shards)):
            work.make()
            cached(work.folder / "own")
            with contextlib.closing(Child(Trainer, work)) as child:
                results.setdefault(work.name, []).append(child.call("waits"))
    return results


def show(results):
    rows = [
        [name, f"{runs[0]['MB']:.0f}", *(spread([x[key] for x in runs], ".2f") for key in ("median", "p99", "edge"))]
        for name, runs in results.items()
    ]
    table(["Work", "Batch, MB", "Median, ms", "99th percentile, ms", "Median at an epoch's start, ms"], rows)
