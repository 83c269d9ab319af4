"""latent_shards from a web server on loopback that waits 30 ms before each reply, on two workers."""

import contextlib
import itertools
import json
import os
import shutil
import time

import fsspec
import torch
from torch.utils.data import DataLoader, Dataset

import latentpipes as lp
from tests.helpers import assert_same
from tests.servers import http_server

from .measure import Child, consume, rate, summary
from .report import table
from .works import Shards, SmallShards

DELAY = 0.03


class Server:
    def __init__(self, folder):
        self.context = http_server(folder, delay=DELAY)
        self.server = self.context.__enter__()

    def url(self):
        return self.server.url

    def traffic(self):
        """Since the last call."""
        counts = len(self.server.requests), self.server.sent
        self.server.reset()
        return counts


class PlainRemote(Dataset):
    """It keeps each header, and asks fsspec for just a row of each tensor: the least that a plain loader can do."""

    def __init__(self, work, url):
        self.source, self.url, self.headers = work.source, url, {}

    def __len__(self):
        return len(self.source)

    def __getitem__(self, index):
        path, row = self.source.locate(index)
        system, url = fsspec.filesystem("http"), f"{self.url}/{path.name}"
        if url not in self.headers:
            length = int.from_bytes(system.cat_file(url, 0, 8), "little")
            self.headers[url] = 8 + length, json.loads(system.cat_file(url, 8, 8 + length))
        start, header = self.headers[url]
        values = []
        for entry in (header[key] for key in ("latents", "labels", *self.source.features)):
            first, last = entry["data_offsets"]
            size = (last - first) // entry["shape"][0]
            data = bytearray(system.cat_file(url, start + first + row * size, start + first + (row + 1) * size))
            dtype = {"F32": torch.float32, "I64": torch.int64}[entry["dtype"]]
            values.append(torch.frombuffer(data, dtype=dtype).view(entry["shape"][1:]))
        return values[0], values[1], values[2:]


class Trainer:
    def __init__(self, work, url, cache):
        self.work, self.url, self.cache = work, url, cache
        self.loaders = {}

    def ours(self, where, **options):
        return lp.load_recipe(
            "latent_shards", data_dir=where, **self.work.params, batch_size=self.work.batch, num_workers=2, **options
        )

    def plain(self):
        """Over one batch from each worker, after their first. An epoch would take minutes."""
        size = 32  # its rate does not depend on the batch size
        batches = iter(DataLoader(PlainRemote(self.work, self.url), size, shuffle=True, num_workers=2))
        consume(itertools.islice(batches, 2))
        start = time.perf_counter()
        return consume(itertools.islice(batches, 2)) / (time.perf_counter() - start)

    def uncached(self):
        start, loader = time.perf_counter(), self.ours(self.url)
        samples = consume(loader)
        seconds = time.perf_counter() - start
        loader.close()
        return samples / seconds

    def fill(self):
        shutil.rmtree(self.cache, ignore_errors=True)
        self.loaders = {"cached": self.ours(self.url, cache_dir=self.cache), "local": self.ours(self.work.data_dir)}
        for remote, local in zip(*self.loaders.values(), strict=True):
            assert_same(remote, local)
        os.sync()  # else the next epoch shares the cores with writing the cache to disk

    def turn(self, side):
        return rate(lambda: consume(self.loaders[side]), 0)


def run(options):
    results, rows = {}, []
    for work in (Shards(options.data), SmallShards(options.data)):
        work.make()
        needed = work.samples * sum(tensor.nbytes for tensor in work.record(0).values())
        with contextlib.ExitStack() as stack:
            server = stack.enter_context(contextlib.closing(Child(Server, work.data_dir)))
            cache = options.data / "remote-cache"
            trainer = stack.enter_context(contextlib.closing(Child(Trainer, work, server.call("url"), cache)))
            plain = trainer.call("plain")
            time.sleep(3)  # for the batches that it had asked for
            server.call("traffic")
            ours = trainer.call("uncached")
            _, fetched = server.call("traffic")
            trainer.call("fill")
            _, filled = server.call("traffic")
            turns = [[trainer.call("turn", side) for side in ("cached", "local")] for _ in range(options.runs)]
            requests, _ = server.call("traffic")
            shutil.rmtree(cache)
        slowdowns = [local / cached for cached, local in turns]
        results[work.name] = {"plain": plain, "ours": ours, "fetched": fetched / needed, "filled": filled / needed}
        results[work.name] |= {"second": slowdowns[0], "cached": summary(slowdowns), "requests": requests}
        row = [work.name, f"{plain:,.0f}", f"{ours:,.0f}", f"{ours / plain:.0f}×", f"{fetched / needed:.3f}×"]
        rows.append(
            [*row, f"{filled / needed:.3f}×", f"{slowdowns[0]:.2f}×", f"{summary(slowdowns)['median']:.2f}×", requests]
        )
    header = ["Work", "Plain, samples/s", "latentpipes", "Ratio", "Bytes fetched", "With a cache"]
    table([*header, "Second epoch's time against local", "Median of the cached epochs", "Their requests"], rows)
    return results
