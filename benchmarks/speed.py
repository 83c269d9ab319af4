"""Each job on each side: equal values first, then steady epochs in turns, then one fresh process each."""

import contextlib
import io
import json
import sys
import time
import warnings

import litdata
import streaming
import torch
from torch.utils.data import DataLoader

import latentpipes as lp

from . import peers
from .limit import Limit
from .measure import Child, consume, evict, flat, peak_pss, rate, summary
from .report import table
from .works import WORKS

OURS = "latentpipes"
SECONDS = 1.0  # of one turn, at least


def loader(work, side, workers, shuffle=True):
    if side == OURS:
        options = {"batch_size": work.batch, "num_workers": workers, "shuffle": shuffle}
        return lp.load_recipe(work.recipe, data_dir=work.data_dir, **work.params, **options)
    options = {"batch_size": work.batch, "num_workers": workers, "collate_fn": work.collate}
    options["persistent_workers"] = workers > 0
    if side == "litdata":
        return litdata.StreamingDataLoader(peers.Lit(work, shuffle), **options)
    if side == "mosaic":
        return streaming.StreamingDataLoader(peers.Mosaic(work, shuffle), **options)
    if side == "plain" and work.recipe == "mds_latents":
        return streaming.StreamingDataLoader(work.plain(shuffle), **options)
    return DataLoader(work.plain() if side == "plain" else work.careful(), shuffle=shuffle, **options)


class Side:
    def __init__(self, work, side, workers):
        warnings.simplefilter("ignore")
        self.work, self.side, self.workers = work, side, workers
        self.loader = None

    def build(self):
        self.loader = Limit(self.work) if self.side == "limit" else loader(self.work, self.side, self.workers)

    def epoch(self):
        samples = self.loader.epoch() if self.side == "limit" else consume(self.loader)
        assert samples == self.work.samples, f"{self.side} gave {samples} samples"
        return samples

    def turn(self, seconds):
        return rate(self.epoch, seconds)

    def first_batch(self):
        """Seconds from building the loader to its first batch, and to the end of that epoch."""
        start = time.perf_counter()
        self.build()
        batches = iter(self.loader)
        consume([next(batches)])
        first = time.perf_counter() - start
        consume(iter(lambda: next(batches, None), None))
        return first, time.perf_counter() - start

    def values(self):
        torch.save(flat(next(iter(loader(self.work, self.side, 0, shuffle=False)))), saved := io.BytesIO())
        return saved.getvalue()


def check_values(work, sides):
    batches = {}
    for side in sides:
        with contextlib.closing(Child(Side, work, side, 0)) as child:
            batches[side] = torch.load(io.BytesIO(child.call("values")))
    for side, batch in batches.items():
        for ours, theirs in zip(batches[OURS], batch, strict=True):
            if not torch.is_tensor(ours):
                assert ours == theirs, side
                continue
            assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), (side, ours.shape, theirs.shape)
            allowed = work.tolerance if ours.dim() == 5 else 0  # sampled latents and scaled frames
            apart = (ours.double() - theirs.double()).abs().mean()
            assert apart <= allowed, f"{work.name}: {side} differs by {apart}"


def steady(work, sides, rounds):
    children = {}
    try:
        for key in [(side, workers) for side in sides for workers in (0, 2)] + [("limit", 2)]:
            children[key] = Child(Side, work, *key)
            children[key].call("build")
            children[key].call("epoch")
        rates = {key: [] for key in children}
        for _ in range(rounds):
            for key, child in children.items():
                rates[key].append(child.call("turn", SECONDS))
            for side, workers in list(children):  # a number of workers that is clearly the worse one drops out
                if max(rates[side, workers]) < 0.75 * min(rates.get((side, 2 - workers), [0])):
                    children.pop((side, workers)).close()
    finally:
        for child in children.values():
            child.close()
    results = {}
    for (side, workers), values in rates.items():
        if summary(values)["median"] > results.get(side, {"median": 0})["median"]:
            results[side] = summary(values) | {"workers": workers}
    return results


def from_scratch(work, side, workers):
    """torch and the peers are imported before the clock starts, and their memory is subtracted."""
    with contextlib.closing(Child(Side, work, side, workers, fresh=True)) as child, peak_pss(child.pid) as samples:
        first, _ = child.call("first_batch")
        child.call("epoch")
    with contextlib.closing(Child(Side, work, side, workers)) as child:
        evict(work.folder / (side if side in ("litdata", "mosaic") else "own"))
        _, cold = child.call("first_batch")
    return {"first": first, "memory": max(samples) - samples[0], "cold": work.samples / cold}


def run(options):
    results = {}
    for kind in WORKS:
        if options.works and not any(text in kind.name for text in options.works):
            continue
        work = kind(options.data)
        work.make()
        sides = [OURS, "plain", work.careful_name, "litdata", *["mosaic"] * (work.recipe != "mds_latents")]
        sides = [side for side in sides if side == OURS or side in (options.sides or sides)]
        if {"litdata", "mosaic"} & set(sides):
            peers.convert(work)
        print(f"Measuring {work.name}", file=sys.stderr, flush=True)
        check_values(work, sides)
        measured = steady(work, sides, options.rounds)
        for side in () if options.sides else sides:
            for path in (work.folder / (side if side in ("litdata", "mosaic") else "own")).rglob("*.*"):
                path.is_file() and path.read_bytes()  # warm again after the last side's cold run
            measured[side] |= from_scratch(kind(options.data), side, measured[side]["workers"])
        print(json.dumps(measured), file=sys.stderr, flush=True)
        results[work.name] = {"batch": work.batch, "target": work.target, "sides": measured}
    show(results)
    return results


def show(results):
    rows, details = [], []
    for name, result in results.items():
        rates = {side: figures["median"] for side, figures in result["sides"].items()}
        ours, limit, plain = rates.pop(OURS), rates.pop("limit"), rates.get("plain", float("nan"))
        best = max(rates, key=rates.get, default="plain")
        ahead = f"{ours / rates.get(best, plain):.2f}× ({best})"
        rows.append(
            [name, result["batch"], f"{ours / plain:.1f}×", ahead, f"{ours / limit:.0%}", f"{limit / plain:.1f}×"]
        )
        for side, x in result["sides"].items():
            digits = 0 if x["median"] > 100 else 1
            spread = f"{x['median']:,.{digits}f} ({x['low']:,.{digits}f}–{x['high']:,.{digits}f})"
            fresh = [f"{x['first']:.2f}", f"{x['memory'] / 1e6:,.0f}", f"{x['cold']:,.0f}"] if "cold" in x else [""] * 3
            details.append([name if side == OURS else "", side, x["workers"], spread, *fresh])
    table(
        ["Work", "Batch", "Against plain", "Against the best other side", "Of the limit", "Limit against plain"], rows
    )
    table(
        ["Work", "Side", "Workers", "Samples/s (range)", "First batch, s", "Peak PSS, MB", "Cold, samples/s"], details
    )
