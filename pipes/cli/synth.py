"""Runs `latentpipes synth`, which writes sample data for a recipe."""

import shlex
from argparse import Namespace

from ..messages import format_count
from ..synth import synthesize
from .text import print_json, print_lines


def main(args: Namespace) -> int:
    data_dir = synthesize(args.recipe, args.folder, args.samples, args.seed, args.full_size)
    command = shlex.join(["latentpipes", "run", args.recipe, f"data_dir={data_dir}", "batch_size=4"])
    if args.json:
        print_json({"recipe": args.recipe, "data_dir": str(data_dir), "samples": args.samples, "next": command})
    else:
        print_lines(f"Wrote {format_count(args.samples, 'sample')} to {args.folder}. Try:", f"  {command}")
    return 0
