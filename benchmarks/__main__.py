"""python -m benchmarks [speed] [remote] [scale] [check]: make the data, measure, and print the tables."""

import argparse
import importlib
import json
import os
import tempfile
from pathlib import Path

from .report import chart, hardware

PARTS = ("speed", "remote", "scale", "check")


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)} (default: all)")
    default = Path(tempfile.gettempdir()) / "latentpipes-benchmarks"
    parser.add_argument("--data", type=Path, default=default, help="where the data is made and kept (about 30 GB)")
    parser.add_argument("--works", nargs="+", help="only these rows of the speed table")
    parser.add_argument("--sides", nargs="+", help="only these sides, and no fresh-process runs: for tuning")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--chart", type=Path, help="draw the speed table into this PNG")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"there is no part {', '.join(unknown)}")
    os.environ["LATENTPIPES_CACHE_DIR"] = str(options.data / "cache")
    options.data.mkdir(parents=True, exist_ok=True)
    print(hardware(), end="\n\n", flush=True)
    for part in options.parts or PARTS:
        results = importlib.import_module(f".{part}", __package__).run(options)
        (options.data / f"{part}.json").write_text(json.dumps(results, indent=1))
        if part == "speed" and options.chart:
            chart(results, options.chart)


if __name__ == "__main__":
    main()
