"""`latentpipes preview`"""

import io
import re
from argparse import Namespace
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import torch

from ..checking.report import writable, write_file
from ..core.context import TableContext
from ..core.table import KEY, TEXT
from ..errors import RecipeError, warn
from ..loader import Loader
from ..loader.replay import keys_of
from ..pipe import Pipe
from ..previewing.pictures import Frames, frames_of, projected
from ..previewing.sheet import Card, draw_sheet
from ..stages.sources.manifest import ReadManifest
from ..storage import paths
from ..tensors.tree import TENSORS, leaves, materialize, tensors
from .source import one_named
from .text import counted, say, say_json

_CAPTIONS = "caption", "prompt", "text"
_IS_CAPTION = re.compile(r"caption|prompt|conversations|(^|\.)te?xt$")


def main(args: Namespace) -> int:
    output = "preview.png" if args.output is None else args.output
    writable(output)
    named = one_named(args)
    pipe, options = named.parts()
    options["num_workers"] = 0
    loader = Loader(pipe, **options)
    if args.output is None:
        _refuse_inside(loader.pipe)
    runner = loader._plan.runner
    picks = runner.pick(*loader._task_at(args.epoch, args.step, None, None))
    runner.batch(picks, replaced=[] if loader.on_error == "replace" else None)  # fails, or replaces, as in training
    size = len(picks)
    picks = picks.only(list(range(min(args.max_samples or size, size))))
    cards, found = [], []
    keys = keys_of(runner, picks)
    unread = _in_manifest(pipe, [key.key for key in keys])
    for place, key in enumerate(keys):
        one = picks.only([place])
        [sample] = runner.rows(one).samples()
        table = runner.streams[key.source].table
        row = {name: values[0] for name, values in table.fetch(one.rows).items() if name not in table.roots}
        cards.append(Card(key.key, _caption(sample, unread.get(key.key, {}) | row)))
        distinct = {id(tensor): (path, tensor) for path, tensor in reversed(list(tensors(sample)))}
        found.append({path: frames for path, tensor in reversed(distinct.values()) if (frames := frames_of(tensor))})
    _add_strips(cards, found)
    if not any(found):
        warn("The samples hold no pictures, clips or latents [C, H, W] or [C, F, H, W], so the sheet has only text.")
    shown = counted(size, "sample") if len(cards) == size else f"{len(cards):,} of {size:,} samples"
    data = io.BytesIO()
    draw_sheet(f"{named.name}: epoch {args.epoch}, step {args.step}, {shown}", cards).save(data, "PNG")
    write_file(output, data.getvalue())
    if args.json:
        samples = [{"key": card.key, "caption": card.caption, "pictures": list(card.strips)} for card in cards]
        say_json({"output": output, "epoch": args.epoch, "step": args.step, "samples": samples})
    else:
        say(f"Wrote {output}, with {shown}.{' For more, give batch_size=8.' * (size == 1)}")
    return 0


def _in_manifest(pipe: Pipe, keys: list[str]) -> dict[str, dict[str, Any]]:
    """The captions of these samples, which a recipe that trains on embeddings leaves unread in its manifest."""
    source = pipe.stages[0]
    if not isinstance(source, ReadManifest) or source.columns is None or set(_CAPTIONS) & set(source.columns):
        return {}
    table = replace(source, optional=_CAPTIONS, paths=()).table(TableContext(source.storage, problems=[]))
    rows = pc.index_in(pa.array(keys, TEXT), value_set=table.text(KEY)).to_numpy()
    columns = table.fetch(rows)
    return {key: {name: values[place] for name, values in columns.items()} for place, key in enumerate(keys)}


def _refuse_inside(pipe: Pipe) -> None:
    for table in pipe._tables.tables:
        for root in (table.origin, *table.roots.values()):
            if not paths.is_url(root) and Path.cwd().is_relative_to(Path(root).resolve()):
                raise RecipeError(f"preview.png would be written into the dataset's folder {root}. Give --output.")


def _caption(sample: Any, row: Mapping[str, Any]) -> str:
    """The sample's own text, else that of its row in the table, else its class."""
    fields = [*(sample.items() if isinstance(sample, dict) else ()), *leaves(sample), *row.items()]
    for name, value in fields:
        if _IS_CAPTION.search(str(name)) and isinstance(value, str | list) and (text := _text(value)):
            return " ".join(text.split())
    for name, value in leaves(sample):
        is_class = isinstance(value, TENSORS) and not value.shape and not value.dtype.is_floating_point
        if is_class or (isinstance(value, int | str) and re.search("label|cls|class", name)):
            return f"class {int(materialize(value)) if is_class else value}"
    return ""


def _text(value: Any) -> str:
    """Of a caption, or of the turns of a conversation."""
    if isinstance(value, list):
        return " / ".join(filter(None, map(_text, value)))
    return _text(value.get("value")) if isinstance(value, dict) else value if isinstance(value, str) else ""


def _add_strips(cards: list[Card], found: list[dict[str, Frames]]) -> None:
    latents: dict[tuple[str, int], list[torch.Tensor]] = defaultdict(list)
    for own in found:
        for path, frames in own.items():
            if frames.values.is_floating_point():
                latents[path, frames.values.shape[3]].append(frames.values)
    pictures = {key: iter(projected(values)) for key, values in latents.items()}
    for card, own in zip(cards, found, strict=True):
        for path, frames in own.items():
            key, is_latent = (path, frames.values.shape[3]), frames.values.is_floating_point()
            card.strips[f"{path} {frames.shape}"] = next(pictures[key]) if is_latent else frames.values
