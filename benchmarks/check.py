"""`check` on mochi_latents against one epoch of the plain loader, both from a standing start on two workers."""

import contextlib
import time

from torch.utils.data import DataLoader

import latentpipes as lp

from .measure import Child, consume, summary
from .report import table
from .works import Mochi


class Timer:
    def __init__(self, work):
        self.work = work

    def time(self, side):
        work, start = self.work, time.perf_counter()
        if side == "check":
            assert not lp.check(work.recipe, data_dir=work.data_dir, num_workers=2).problems
        else:
            consume(DataLoader(work.source, work.batch, shuffle=True, num_workers=2, collate_fn=work.collate))
        return time.perf_counter() - start


def run(options):
    work = Mochi(options.data)
    work.make()
    times = {"check": [], "plain": []}
    with contextlib.closing(Child(Timer, work)) as child:
        child.call("time", "plain")
        for _ in range(options.runs):
            for side, values in times.items():
                values.append(child.call("time", side))
    results = {side: summary(values) for side, values in times.items()}
    check, plain = (figures["median"] for figures in results.values())
    table(["check, s", "Plain epoch, s", "Ratio"], [[f"{check:.2f}", f"{plain:.2f}", f"{check / plain:.2f}"]])
    return results
