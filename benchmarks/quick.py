"""For tuning: the warm works on two workers, in turns with `--release` and `--sides`, as one run of a few minutes."""

from . import peers
from .report import table
from .sides import CONVERTED, OURS, RELEASE, THREADED, setups
from .warm import steady
from .works import chosen


def sides_of(work, options):
    """MDS's plain side is Mosaic, and video's careful side is decord."""
    names = {"careful": work.careful_name, "decord": work.careful_name}
    names |= {"mosaic": "plain"} if work.recipe == "mds_latents" else {}
    asked = [OURS, *[RELEASE] * bool(options.release), *(options.sides or ())]
    return list(dict.fromkeys(names.get(side, side) for side in asked))


def run(options):
    if unknown := set(options.sides or ()) - {"plain", "careful", "decord", "limit", *CONVERTED, *THREADED}:
        raise SystemExit(f"there is no side {', '.join(unknown)}")
    results, rows = {}, []
    for work in chosen(options):
        sides = sides_of(work, options)
        if CONVERTED.keys() & set(sides):
            peers.convert(work)
        entries = [(side, setup) for side in sides for setup in setups(side) if setup != "0 workers"]
        rates = steady(work, entries, options)
        best = results[work.name] = {side: max(rates[x] for x in entries if x[0] == side) for side in sides}
        rows += [[work.name, side, f"{rate:,.1f}", f"{best[OURS] / rate:.2f}×"] for side, rate in best.items()]
    table(["Work", "Side", "Samples/s", "Ours against it"], rows)
    return results
