"""The CPU time of planning: a step on many ranks, and start-up with many buckets or sources."""

import logging
import tempfile
import time
import warnings
from itertools import islice

import numpy as np
import pyarrow as pa

import latentpipes as lp
from latentpipes.plan import compile

from .measure import summary
from .report import table

RANKS, BUCKETS, STEPS = 4096, 1000, 50


def timed(work):
    start = time.process_time()
    work()
    return time.process_time() - start


def step_pipes():
    """Return a pipe for each schedule. Small tables are repeated, since planning reads only the buckets' totals."""
    tokens = np.repeat(np.arange(BUCKETS), 1 + np.arange(BUCKETS) % 17) * 8 + 256
    sources = [lp.from_table(pa.table({"tokens": tokens[tokens % 16 == rest]})) for rest in (0, 8)]
    plain = lp.mix(sources, proportion=[3, 7], epoch_size=50_000_000).shuffle()
    scheduled = lp.mix(sources, proportion={0: [3, 7], 0.5: [8, 2]}, epoch_size=50_000_000).shuffle()
    return {
        "one bucket a step": plain.batch(2, by="tokens", per_rank=False),
        "per_rank": plain.batch(2, by="tokens", per_rank=True),
        "per_rank with a budget": plain.batch(by="tokens", budget=32768, cost="tokens", per_rank=True),
        "pack": plain.pack(32768),
        "one bucket a step, scheduled mix": scheduled.batch(2, by="tokens", per_rank=False),
        "per_rank, scheduled mix": scheduled.batch(2, by="tokens", per_rank=True),
        "pack, scheduled mix": scheduled.pack(32768),
    }


def step_seconds(pipe):
    """Return the mean time of a step on the last rank, which has the most ranks before it, from mid-epoch."""
    schedule = compile(pipe).schedule(RANKS)
    cursor = schedule.skip(schedule.start(0), 0, min(len(schedule) // 2, 1000))
    return timed(lambda: list(islice(schedule.shares(cursor, 0, RANKS - 1), STEPS))) / STEPS


def dictionary_column():
    column = pa.array(np.arange(500_000) % BUCKETS).cast(pa.string()).dictionary_encode()
    return timed(lambda: lp.Loader(lp.from_table(pa.table({"bucket": column})).batch(2, by="bucket")))


def distinct_lengths():
    return timed(lambda: lp.Loader(lp.from_table(pa.table({"tokens": np.arange(30_000) + 1})).pack(32768)))


def unnamed_sources():
    def loader(ledger, added):
        ids = [range(number * 1000, number * 1000 + 100 + added * (number == 0)) for number in range(600)]
        pipe = lp.mix([lp.from_table({"id": rows}, key="id") for rows in ids]).shuffle()
        return lp.Loader(pipe, ledger=ledger, on_change="continue")

    with tempfile.TemporaryDirectory() as ledger:
        before, after = loader(ledger, 0), loader(ledger, 1)
        before.seek(1000)
        return timed(lambda: after.load_state_dict(before.state_dict()))


START_UPS = {
    "1,000 buckets from a dictionary column of 500,000 rows": dictionary_column,
    "pack with 30,000 distinct lengths": distinct_lengths,
    "resuming after a change to one of 600 unnamed sources": unnamed_sources,
}


def run(options):
    logging.getLogger("latentpipes").setLevel(logging.ERROR)
    runs = range(options.runs)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", lp.PipeWarning)
        steps = {name: summary([step_seconds(pipe) for _ in runs]) for name, pipe in step_pipes().items()}
        start_ups = {name: summary([measure() for _ in runs]) for name, measure in START_UPS.items()}
    header = f"A step of {RANKS:,} ranks and {BUCKETS:,} buckets"
    table([header, "ms"], [[name, f"{1000 * seconds['median']:.2f}"] for name, seconds in steps.items()])
    table(["Start-up", "s"], [[name, f"{seconds['median']:.2f}"] for name, seconds in start_ups.items()])
    return {"steps": steps, "start_ups": start_ups}
