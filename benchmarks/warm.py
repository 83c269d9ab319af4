"""From the page cache: equal values first, then steady epochs in turns, in new processes for each run."""

import contextlib
import signal
import statistics
import sys

from . import peers
from .measure import cached, evict, peak_pss
from .report import ratios, spread, table
from .sides import CONVERTED, OURS, RELEASE, THREADED, check_values, folder_of, setups, start
from .works import chosen

SECONDS = 1.0  # of one turn, at least
TURNS = 3


def steady(work, entries, options):
    """Samples a second of each (side, set-up). One that is far behind after a turn takes no more."""
    children, rates = {}, {entry: [] for entry in entries}
    try:
        for turn in range(TURNS):
            for side, setup in entries:
                if not turn:
                    cached(folder_of(work, side))
                    children[side, setup] = start(work, side, setup, options)
                    children[side, setup].call("build")
                    children[side, setup].call("turn", 2 * SECONDS)
                if child := children.get((side, setup)):
                    child.signal(signal.SIGCONT)
                    rates[side, setup].append(child.call("turn", SECONDS))
                    child.signal(signal.SIGSTOP)  # or it works ahead off the clock: Zephon, by four epochs
                for entry in [entry for entry in children if rates[entry] and is_behind(entry, rates)]:
                    children.pop(entry).close()
    finally:
        for child in children.values():
            child.close()
    return {entry: statistics.mean(values) for entry, values in rates.items()}


def is_behind(entry, rates):
    def best(side):
        return max((value for other, values in rates.items() if other[0] == side for value in values), default=0)

    return max(rates[entry]) < max(0.75 * best(entry[0]), 0.5 * best(OURS) * (entry[0] != OURS))


def from_scratch(work, side, setup, options):
    with contextlib.closing(start(work, side, setup, options, fresh=True)) as child, peak_pss(child.pid) as samples:
        first, _ = child.call("from_start")
    return {"first": first, "memory": max(samples) - samples[0]}


def run(options):
    results = {}
    for number in range(options.runs):
        for work in chosen(options):
            print(f"Run {number + 1}: {work.name}", file=sys.stderr, flush=True)
            if not number:
                sides = [OURS, *[RELEASE] * bool(options.release), "plain", work.careful_name, "litdata", *THREADED]
                sides += ["mosaic"] * (work.recipe != "mds_latents")
                sides = [side for side in sides if side in (OURS, RELEASE, *(options.sides or sides))]
                if CONVERTED.keys() & set(sides):
                    peers.convert(work)
                check_values(work, sides, options)
                rates = steady(work, [(side, setup) for side in [*sides, "limit"] for setup in setups(side)], options)
                best = dict(sorted(rates, key=rates.get))  # the last of each side stays
                results[work.name] = {side: {"setup": best[side], "rates": []} for side in [*sides, "limit"]}
                for side in () if options.sides else (OURS, "plain"):
                    results[work.name][side] |= from_scratch(type(work)(options.data), side, best[side], options)
            else:
                rates = steady(work, [(side, own["setup"]) for side, own in results[work.name].items()], options)
            for side, own in results[work.name].items():
                own["rates"].append(rates[side, own["setup"]])
            evict(work.folder)  # so that one work's data need fit in memory, not all
            print({side: round(own["rates"][-1], 1) for side, own in results[work.name].items()}, file=sys.stderr)
    return results


def show(results):
    rows = []
    for name, sides in results.items():
        rates = {side: own["rates"] for side, own in sides.items()}
        ours, limit, release = rates.pop(OURS), rates.pop("limit"), rates.pop(RELEASE, None)
        best = max(rates, key=lambda side: statistics.median(rates[side]), default=None)
        ahead = best and f"{ratios(ours, list(map(max, zip(*rates.values(), strict=True))), '.2f')} ({best})"
        rows.append([name, ratios(ours, rates.get("plain")), ahead or "", ratios(ours, limit, ".0%")])
        rows[-1] += [ratios(ours, release, ".2f")] if release else []
    header = ["Work", "Against plain", "Against the best other side", "Of the limit", "Against the release"]
    table(header[: len(rows[0])], rows)
    by_side = {}
    for name, sides in results.items():
        for side, own in sides.items():
            by_side.setdefault(side.replace("decord", "careful"), {})[name] = f"{spread(own['rates'])} ({own['setup']})"
    table(["Samples/s", *results], [[side, *(own.get(name, "") for name in results)] for side, own in by_side.items()])
    starts = [
        [name, *(f"{sides[side][key] / unit:.{digits}f}" for key, unit, digits in _FRESH for side in (OURS, "plain"))]
        for name, sides in results.items()
        if "first" in sides[OURS]
    ]
    table(["Work", "First batch, s", "Plain's", "Peak memory, MB", "Plain's"], starts)


_FRESH = ("first", 1, 2), ("memory", 1e6, 0)
