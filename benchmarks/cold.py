"""From the local disk, with nothing in the page cache: a standing start, on two workers or on threads."""

import contextlib
import statistics
import sys

from .limit import reading
from .measure import evict
from .report import ratios, spread, table
from .sides import OURS, RELEASE, start
from .works import chosen

SECONDS = 4  # after which a side stops, if its epoch has not ended
SETUPS = {OURS: "2 workers", RELEASE: "2 workers", "plain": "2 workers", "grain": "16 threads", "spdl": "16 threads"}
THREADS = (4, 16, 64)  # that the limit tries in each of its two processes


@contextlib.contextmanager
def on_disk(work):
    evict(work.folder / "own")
    yield type(work)(work.folder.parent)


def run(options, cold=on_disk):
    """`cold(work)` gives the same work on data of which nothing is cached."""
    sides = [side for side in SETUPS if side in (OURS, *(options.sides or SETUPS), RELEASE)]
    sides = [side for side in sides if side != RELEASE or options.release]
    results, threads = {}, {}
    for number in range(options.runs):
        for work in chosen(options):
            print(f"Run {number + 1}: {work.name}", file=sys.stderr, flush=True)
            rates, limits = results.setdefault(work.name, {}), {}
            for side in sides[number % len(sides) :] + sides[: number % len(sides)]:  # the first is at a disadvantage
                with cold(work) as own, contextlib.closing(start(own, side, SETUPS[side], options)) as child:
                    rates.setdefault(side, []).append(child.call("from_start", SECONDS)[1])
            ranges = list(map(work.ranges, range(work.samples)))
            for count in threads.get(work.name, THREADS):
                with cold(work) as own:
                    limits[count] = reading(ranges, work.folder, own.folder, count, SECONDS)
            threads[work.name] = [max(limits, key=limits.get)]
            rates.setdefault("limit", []).append(max(limits.values()))
            evict(work.folder / "own")
    return results


def show(results):
    rows = []
    for name, rates in results.items():
        rates = dict(rates)
        ours, limit, release = rates.pop(OURS), rates.pop("limit"), rates.pop(RELEASE, None)
        best = max(rates, key=lambda side: statistics.median(rates[side]), default=None)
        ahead = best and f"{ratios(ours, list(map(max, zip(*rates.values(), strict=True))))} ({best})"
        rows.append([name, spread(ours), ratios(ours, rates.get("plain")), ahead or "", ratios(ours, limit, ".0%")])
        rows[-1] += [ratios(ours, release)] if release else []
    header = ["Work", "Samples/s", "Against plain", "Against the best other side", "Of only reading"]
    table([*header, "Against the release"][: len(rows[0])], rows)
