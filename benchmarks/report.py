"""Markdown tables, and the chart."""

import os
import platform
import re
from importlib.metadata import version
from pathlib import Path

import psutil

COLOURS = {
    "latentpipes": "#d1495b",
    "careful": "#00798c",
    "decord": "#00798c",
    "litdata": "#edae49",
    "mosaic": "#66a182",
    "plain": "#8d96a3",
}


def hardware():
    cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    packages = ", ".join(
        f"{name} {version(name)}" for name in ("torch", "litdata", "mosaicml-streaming", "av", "decord")
    )
    memory = psutil.virtual_memory().total / 2**30
    machine = f"{cpu[1] if cpu else platform.machine()}, {os.cpu_count()} cores, {memory:.0f} GiB"
    return f"{machine}; Python {platform.python_version()}, {packages}"


def table(header, rows):
    for row in [header, ["---"] * len(header), *rows]:
        print(f"| {' | '.join(map(str, row))} |")
    print(flush=True)


def chart(results, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 4.6), layout="constrained")
    figure.suptitle("Samples a second, as multiples of the plain loader (dashed: the limit)")
    for axes, (name, result) in zip(figure.subplots(2, 3).flat, results.items(), strict=False):
        plain = result["sides"]["plain"]["median"]
        ratios = {side: figures["median"] / plain for side, figures in result["sides"].items()}
        limit, sides = ratios.pop("limit"), sorted(ratios.keys() - {"limit"}, key=ratios.get)
        bars = axes.barh(sides, [ratios[side] for side in sides], color=[COLOURS[side] for side in sides])
        axes.bar_label(bars, fmt="%.1f×", padding=2, bbox={"color": "white", "pad": 0})
        axes.axvline(limit, color="black", linestyle="--", linewidth=1, zorder=0)
        axes.set(title=name, xlim=(0, 1.18 * max(limit, *ratios.values())), xticks=[])
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, dpi=100)
