"""Implements `latentpipes preview`."""

import io
from argparse import Namespace
from pathlib import Path

from ..errors import RecipeError
from ..output import writable, write_file
from ..pipe import Pipe
from ..plan import compile
from ..storage import paths
from ..tools.preview.cards import cards_of
from ..tools.preview.sheet import draw_sheet
from .source import single_spec
from .text import print_json, print_lines


def main(args: Namespace) -> int:
    output = "preview.png" if args.output is None else args.output
    writable(output)
    spec = single_spec(args)
    pipe, options = spec.parts()
    if args.output is None:
        _check_outside_dataset(pipe)
    cards, shown = cards_of(pipe, options, args.epoch, args.step, args.max_samples)
    data = io.BytesIO()
    draw_sheet(f"{spec.name}: epoch {args.epoch}, step {args.step}, {shown}", cards).save(data, "PNG")
    write_file(output, data.getvalue())
    if args.json:
        samples = [
            {"key": card.key, "caption": card.caption, "pictures": [*card.strips, *card.waves]} for card in cards
        ]
        print_json({"output": output, "epoch": args.epoch, "step": args.step, "samples": samples})
    else:
        hint = " For more, give batch_size=8." if shown == "1 sample" else ""
        print_lines(f"Wrote {output}, with {shown}.{hint}")
    return 0


def _check_outside_dataset(pipe: Pipe) -> None:
    for built in compile(pipe).tables:
        for root in (built.table.origin, *built.table.roots.values()):
            if root and not paths.is_url(root) and Path.cwd().is_relative_to(Path(root).resolve()):
                raise RecipeError(f"preview.png would be written into the dataset's folder {root}. Give --output.")
