"""From the local disk, with nothing in the page cache: a standing start, on two workers or on threads."""

import contextlib
import statistics
import sys

import psutil

from .limit import reading
from .measure import claim_memory, evict
from .report import ratios, spread, table
from .sides import OURS, RELEASE, start
from .works import chosen

SECONDS = 4  # after which a side stops, if its epoch has not ended
SETUPS = {OURS: "2 workers", RELEASE: "2 workers", "plain": "2 workers", "grain": "16 threads", "spdl": "16 threads"}
WAYS = (4, False), (16, False), (64, False), (2, True)  # that the limit tries: threads a process, and if they advise


@contextlib.contextmanager
def on_disk(work):
    evict(work.folder / "own")
    claim_memory()
    yield type(work)(work.folder.parent)


def run(options, cold=on_disk):
    """`cold(work)` gives the same work on data of which nothing is cached."""
    sides = [side for side in SETUPS if side in (OURS, *(options.sides or SETUPS), RELEASE)]
    sides = [side for side in sides if side != RELEASE or options.release]
    results, ways = {}, {}
    for number in range(options.runs):
        for work in chosen(options):
            print(f"Run {number + 1}: {work.name}", file=sys.stderr, flush=True)
            rates, limits = results.setdefault(work.name, {}), {}
            for side in sides[number % len(sides) :] + sides[: number % len(sides)]:  # the first is at a disadvantage
                with cold(work) as own, contextlib.closing(start(own, side, SETUPS[side], options)) as child:
                    psutil.cpu_percent()
                    rates.setdefault(side, []).append(child.call("from_start", SECONDS)[1])
                    if side == OURS:
                        rates.setdefault("busy", []).append(psutil.cpu_percent() / 100)
            ranges = list(map(work.ranges, range(work.samples)))
            for way in ways.get(work.name, WAYS):
                with cold(work) as own:
                    limits[way] = reading(ranges, work.folder, own.folder, way[0], way[1] * work.batch, SECONDS)
            ways[work.name] = sorted(limits, key=limits.get)[-2:]
            rates.setdefault("limit", []).append(max(limits.values()))
            evict(work.folder / "own")
    return results


def show(results):
    rows = []
    for name, rates in results.items():
        rates = dict(rates)
        ours, limit, busy, release = rates.pop(OURS), rates.pop("limit"), rates.pop("busy"), rates.pop(RELEASE, None)
        best = max(rates, key=lambda side: statistics.median(rates[side]), default=None)
        ahead = best and f"{ratios(ours, list(map(max, zip(*rates.values(), strict=True))))} ({best})"
        rows.append([name, spread(ours), ratios(ours, rates.get("plain")), ahead or "", ratios(ours, limit, ".0%")])
        rows[-1] += [spread(busy, ".0%"), *([ratios(ours, release)] if release else [])]
    header = ["Work", "Samples/s", "Against plain", "Against the best other side", "Of only reading", "Cores busy"]
    table([*header, "Against the release"][: len(rows[0])], rows)
