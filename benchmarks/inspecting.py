"""`latentpipes inspect` on a million files, against a bare listing of them, each in a new interpreter."""

import contextlib
import io
import json
import os
import resource
import statistics
import time

import torch

from latentpipes.cli import (
    inspect,  # noqa: F401  # imports are not timed
    main,
)

from .measure import made, once
from .report import table

FILES = 10**6
ROUNDS = 3


def write_pairs(folder, files):
    """In the layout of mochi_latents. The files of a folder are links to one, so any of them can be loaded."""
    moments = {"mean": torch.zeros(1, 12, 3, 4, 4), "logvar": torch.zeros(1, 12, 3, 4, 4)}
    text = {"y_feat": [torch.zeros(1, 8, 16)], "y_mask": [torch.ones(1, 8, dtype=torch.bool)]}
    for group in range(files // 2000):
        for kind, ending, content in (("videos", "latent", moments), ("captions", "embed", text)):
            (parent := folder / kind / f"part_{group:04}").mkdir(parents=True)
            first, *rest = (f"{parent}/clip_{group * 1000 + number:08}.{ending}.pt" for number in range(1000))
            torch.save(content, first)
            for path in rest:
                os.link(first, path)


def timed(folder, words, files):
    start = time.perf_counter()
    if words is None:
        assert sum(len(names) for _, _, names in os.walk(folder)) == files
    else:
        with contextlib.redirect_stdout(io.StringIO()) as out:
            assert main(["inspect", str(folder), "--json", *words]) == 0
        facts = json.loads(out.getvalue())
        assert (facts["recipe"], facts["samples"]) == (None if words else "mochi_latents", files // 2)
    return time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3


def run(options, files=FILES):
    folder = made(options.data / f"inspect-{files}", lambda path: write_pairs(path, files))
    results = {}
    for name, words in (
        ("os.walk", None),
        ("inspect, naming a recipe", []),
        ("inspect, writing YAML", ["--no-recipe"]),
    ):
        seconds, peaks = zip(*(once(timed, folder, words, files) for _ in range(ROUNDS)), strict=True)
        results[name] = {"seconds": statistics.median(seconds), "peak MB": max(peaks)}
    rows = [[name, f"{x['seconds']:.2f}", f"{x['peak MB']:.0f}"] for name, x in results.items()]
    table([f"{files:,} files", "Seconds", "Peak MB, with torch"], rows)
    return results
