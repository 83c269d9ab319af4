"""python -m benchmarks [PART ...]: make the data, measure, and print the tables."""

import argparse
import importlib
import json
import os
import tempfile
from pathlib import Path

from .report import chart, hardware

PARTS = (
    "warm",
    "cold",
    "mount",
    "waiting",
    "scale",
    "remote",
    "check",
    "clips",
    "columns",
    "inspecting",
    "accounting",
    "ledger",
    "planning",
    "precompute",
)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"quick, or any of {', '.join(PARTS)} (default)")
    default = Path(tempfile.gettempdir()) / "latentpipes-benchmarks"
    parser.add_argument("--data", type=Path, default=default, help="where the data is made and kept (about 40 GB)")
    parser.add_argument("--works", nargs="+", help="only these rows of the quick, warm, cold and mount tables")
    parser.add_argument("--sides", nargs="+", help="only these sides beside ours: for tuning")
    parser.add_argument("--release", metavar="COMMIT", help="also measure latentpipes as it was at this commit")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--chart", type=Path, help="draw the warm table into this PNG")
    options = parser.parse_args()
    if unknown := set(options.parts) - {"quick", *PARTS}:
        parser.error(f"there is no part {', '.join(unknown)}")
    os.environ["LATENTPIPES_CACHE_DIR"] = str(options.data / "cache")
    options.data.mkdir(parents=True, exist_ok=True)
    print(hardware(), end="\n\n", flush=True)
    for name in options.parts or PARTS:
        print(f"## {name}", end="\n\n", flush=True)
        part = importlib.import_module(f".{name}", __package__)
        results = part.run(options)
        (options.data / f"{name}.json").write_text(json.dumps(results, indent=1))
        if hasattr(part, "show"):  # the others print as they go
            part.show(results)
        if name == "warm" and options.chart:
            chart(results, options.chart)


if __name__ == "__main__":
    main()
