"""What `account_for` adds to a first start-up on a million files, each in a new interpreter. The goal is under 1.1."""

import os
import shutil
import statistics
import time

import latentpipes as lp

from .inspecting import write_pairs
from .measure import made, once
from .report import table
from .scale import warm_up

FILES = 10**6
ROUNDS = 5
PIPES = {
    "mochi_latents": lambda folder: lp.recipes.mochi_latents(folder / "videos"),
    "one listing": lambda folder: lp.list_files(folder, "*.pt").account_for(folder),
    "a listing with sidecars": lambda folder: (
        lp.list_files(folder / "videos", "*.latent.pt")
        .pair("path", root=folder / "captions", suffix=".embed.pt", to="text")
        .account_for(folder)
    ),
}


def timed(name, folder, accounts):
    warm_up()
    shutil.rmtree(os.environ["LATENTPIPES_CACHE_DIR"], ignore_errors=True)
    start = time.perf_counter()
    stages = [stage for stage in PIPES[name](folder).stages if accounts or stage.stage_name() != "account_for"]
    assert len(lp.Loader(lp.Pipe(stages).shuffle().batch(256)))
    return time.perf_counter() - start


def run(options, files=FILES, rounds=ROUNDS):
    folder = made(options.data / f"inspect-{files}", lambda path: write_pairs(path, files))
    results = {}
    for name in PIPES:
        pairs = [[once(timed, name, folder, accounts) for accounts in (False, True)] for _ in range(rounds)]
        without, accounted = map(statistics.median, zip(*pairs, strict=True))
        results[name] = {"without": without, "with": accounted, "ratio": accounted / without}
    rows = [[name, *(f"{value:.2f}" for value in result.values())] for name, result in results.items()]
    table([f"{files:,} files", "Seconds without", "Seconds with", "Ratio"], rows)
    return results
