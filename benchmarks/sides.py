"""Each side's loader for a work, in each set-up that its own documentation advises."""

import contextlib
import io
import itertools
import math
import subprocess
import sys
import tarfile
import time
import warnings
from pathlib import Path

import pyarrow as pa
import torch
from torch.utils.data import DataLoader

import latentpipes as lp

from . import peers
from .limit import Limit
from .measure import Child, consume, flat, made, rate

OURS, RELEASE = "latentpipes", "release"
LONGEST = 3.0  # seconds, after which another loader's epoch is cut short
CONVERTED = {"litdata": "litdata", "mosaic": "mosaic", "zephon": "mosaic"}  # the copy of the data that a side reads
THREADED = {
    "grain": ("0 threads", "16 threads", "2 workers"),
    "spdl": ("2 threads", "8 threads"),
    "zephon": ("2 threads",),  # each thread holds several groups of 64 samples: 11 GB for 8 on mochi_latents
}


def setups(side):
    return ("512 KiB blocks", "2048 KiB blocks") if side == "limit" else THREADED.get(side, ("0 workers", "2 workers"))


def folder_of(work, side):
    return work.folder / ("own" if side == "zephon" and work.recipe == "mds_latents" else CONVERTED.get(side, "own"))


def loader(work, side, setup, shuffle=True):
    count = int(setup.split()[0])
    if side == "limit":
        return Limit(work, count)
    if side in (OURS, RELEASE):
        options = {"batch_size": work.batch, "num_workers": count, "shuffle": shuffle}
        return lp.load_recipe(work.recipe, data_dir=work.data_dir, **work.params, **options)
    if side == "grain":
        return Epochs(peers.with_grain(work, count, setup.endswith("workers"), shuffle), work)
    if side == "spdl":
        return Epochs(peers.with_spdl(work, count, shuffle), work)
    if side == "zephon":
        return Epochs(peers.with_zephon(work, folder_of(work, side), count, shuffle), work)
    options = {"batch_size": work.batch, "num_workers": count, "collate_fn": work.collate}
    options["persistent_workers"] = count > 0
    if side == "litdata":
        return peers.litdata.StreamingDataLoader(peers.Lit(work, shuffle), **options)
    if side == "mosaic":
        return peers.streaming.StreamingDataLoader(peers.Mosaic(work, shuffle), **options)
    if side == "plain" and work.recipe == "mds_latents":
        return peers.streaming.StreamingDataLoader(work.plain(shuffle), **options)
    return DataLoader(work.plain() if side == "plain" else work.careful(), shuffle=shuffle, **options)


class Epochs:
    """Of an endless stream, so that its threads or processes start once, as persistent workers do."""

    def __init__(self, batches, work):
        self.batches, self.steps = iter(batches), work.samples // work.batch

    def __iter__(self):
        return itertools.islice(self.batches, self.steps)


class Side:
    def __init__(self, work, side, setup):
        warnings.simplefilter("ignore")
        assert (side == RELEASE) == ("release-" in lp.__file__), lp.__file__
        lp.load_recipe, lp.recipes  # noqa: B018  # every side's imports are done before its clock starts
        pa.array([])  # which imports pandas, if that is installed
        if side in THREADED:
            torch.set_num_threads(1)  # as in torch's own workers
        self.work, self.side, self.setup = work, side, setup
        self.loader = None

    def build(self):
        self.loader = loader(self.work, self.side, self.setup)

    def epoch(self):
        if self.side == "limit":
            return self.loader.epoch()
        end, samples = time.perf_counter() + LONGEST, 0
        for batch in self.loader:
            samples += consume([batch])
            if self.side not in (OURS, RELEASE) and samples < self.work.samples and time.perf_counter() > end:
                return samples
        assert samples == self.work.samples, f"{self.side} gave {samples} samples"
        return samples

    def turn(self, seconds):
        return rate(self.epoch, seconds)

    def from_start(self, seconds=math.inf):
        """Seconds to the first batch, and samples a second to the epoch's end or for `seconds`, building included."""
        start, samples, first = time.perf_counter(), 0, None
        self.build()
        for batch in self.loader:
            samples += consume([batch])
            elapsed = time.perf_counter() - start
            first = first or elapsed
            if elapsed > seconds:
                break
        return first, samples / elapsed

    def values(self):
        self.loader = loader(self.work, self.side, self.setup, shuffle=False)
        torch.save(flat(next(iter(self.loader))), saved := io.BytesIO())
        return saved.getvalue()


def start(work, side, setup, options, fresh=False):
    """A `Side` in a process of its own."""
    if side != RELEASE:
        return Child(Side, work, side, setup, fresh=fresh)
    sys.path.insert(0, str(made(options.data / f"release-{options.release}", lambda to: _export(options.release, to))))
    try:
        return Child(Side, type(work)(work.folder.parent), side, setup, fresh=True)
    finally:
        del sys.path[0]


def _export(revision, folder):
    for part, name in (("pipes", "latentpipes"), ("recipes", "latentpipes/recipes")):
        data = subprocess.check_output(["git", "archive", f"{revision}:{part}"], cwd=Path(__file__).parents[1])
        with tarfile.open(fileobj=io.BytesIO(data)) as archive:
            archive.extractall(folder / name)


def check_values(work, sides, options):
    batches = {}
    for side in sides:
        with contextlib.closing(start(work, side, setups(side)[0], options)) as child:
            batches[side] = torch.load(io.BytesIO(child.call("values")))
    for side, batch in batches.items():
        for ours, theirs in zip(batches[OURS], batch, strict=True):
            if not torch.is_tensor(ours):
                assert ours == theirs, side
                continue
            assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), (side, ours.shape, theirs.shape)
            is_exact = side == RELEASE and work.recipe != "mochi_latents"  # a release may draw other noise
            allowed = work.tolerance if ours.dim() == 5 and not is_exact else 0  # sampled latents, scaled frames
            apart = (ours.double() - theirs.double()).abs().mean()
            assert apart <= allowed, f"{work.name}: {side} differs by {apart}"
