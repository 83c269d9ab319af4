"""Markdown tables, and the chart."""

import os
import platform
import re
import statistics
from importlib.metadata import version
from pathlib import Path

import psutil


def hardware():
    cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    packages = ", ".join(
        f"{name} {version(name)}"
        for name in ("torch", "litdata", "mosaicml-streaming", "grain", "spdl", "zephon", "av", "decord")
    )
    memory = psutil.virtual_memory().total / 2**30
    machine = f"{cpu[1] if cpu else platform.machine()}, {os.cpu_count()} cores, {memory:.0f} GiB"
    return f"{machine}; Python {platform.python_version()}, {packages}"


def table(header, rows):
    for row in [header, ["---"] * len(header), *rows]:
        print(f"| {' | '.join(map(str, row))} |")
    print(flush=True)


def spread(values, form=None):
    """The range of the runs."""
    form = form or (",.0f" if min(values) > 100 else ".1f")
    return "–".join(dict.fromkeys(format(value, form) for value in (min(values), max(values))))


def ratios(ours, theirs, form=".1f"):
    """The range of the ratios within each run."""
    if not theirs:
        return ""
    return spread([a / b for a, b in zip(ours, theirs, strict=True)], form) + "×" * (not form.endswith("%"))


def chart(results, path):
    """Of the warm table."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 5.6), layout="constrained")
    figure.suptitle("Samples a second, as multiples of the plain loader (dashed: the limit)")
    for axes, (name, result) in zip(figure.subplots(2, 3).flat, results.items(), strict=False):
        rates = {side: statistics.median(own["rates"]) for side, own in result.items() if side != "release"}
        times = {side: rate / rates["plain"] for side, rate in rates.items()}
        limit, sides = times.pop("limit"), sorted(times, key=times.get)
        colours = ["#d1495b" if side == "latentpipes" else "#8d96a3" for side in sides]
        bars = axes.barh(sides, [times[side] for side in sides], color=colours)
        axes.bar_label(bars, fmt="%.1f×", padding=2, bbox={"color": "white", "pad": 0})
        axes.axvline(limit, color="black", linestyle="--", linewidth=1, zorder=0)
        axes.set(title=name, xlim=(0, 1.18 * max(limit, *times.values())), xticks=[])
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, dpi=100)
