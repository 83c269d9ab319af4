"""Collects the key, caption and pictures that a contact sheet shows for each sample."""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import torch

from ...core.bad_files import BadFilePolicy
from ...core.context import TableContext
from ...core.stage import Source
from ...core.table import KEY, TEXT
from ...core.tokens import stored_token_grid
from ...errors import RecipeError
from ...execute.runner import Runner
from ...loader.position import Position
from ...loader.ranks import Ranks
from ...loader.replay import keys_of
from ...messages import format_count
from ...pipe import Pipe
from ...plan import compile
from ...plan.tables import tables_of
from ...tensors.tree import TENSORS, leaves, materialize, tensors
from .pictures import Frames, frames_of, projected, waveform_of
from .sheet import Card

_CAPTIONS = "caption", "prompt", "text"
_IS_SOUND = re.compile("audio|sound|wav|speech|music|flac|mp3|path")  # by shape alone, it could be an embedding
_IS_CAPTION = re.compile(r"caption|prompt|conversations|(^|\.)te?xt$")


def cards_of(pipe: Pipe, options: Mapping[str, Any], epoch: int, step: int, most: int) -> tuple[list[Card], str]:
    """Return cards for up to `most` samples of a step (0 is all) with a Loader's `options`, and their count as text."""
    if most < 0:
        raise RecipeError("max_samples starts at 0, which is all.")
    plan = compile(pipe, options.get("seed", 0), options.get("fixed_epoch"))
    ranks = Ranks(options.get("rank"), options.get("world_size"), options.get("process_group"))
    position = Position(plan, ranks, options.get("accumulate", 1))
    runner = Runner.of(plan, replaces=options.get("on_error") == "replace")
    picks = runner.pick(next(position.tasks(position.at(epoch, step))))
    runner.batch(picks)  # raises, or replaces bad samples, as in training
    size = len(picks)
    picks = picks.only(list(range(min(most or size, size))))
    cards, found = [], []
    keys = keys_of(runner, picks)
    unread = _in_manifest(pipe, [key.key for key in keys])
    for place, key in enumerate(keys):
        one = picks.only([place])
        [sample] = runner.rows(one).samples()
        table = runner.sources[key.source].table
        row = {name: values[0] for name, values in table.fetch(one.rows).items() if name not in table.roots}
        cards.append(Card(key.key, _caption(sample, unread.get(key.key, {}) | row)))
        for path, tensor in tensors(sample):
            if _IS_SOUND.search(path) and (levels := waveform_of(tensor)) is not None:
                cards[-1].waves[f"{path} {list(tensor.shape)}"] = levels
        found.append(_frames_by_path(sample))
    _add_strips(cards, found)
    shown = format_count(size, "sample") if len(cards) == size else f"{len(cards):,} of {size:,} samples"
    return cards, shown


def _frames_by_path(sample: Any) -> dict[str, Frames]:
    """Return the frames of each tensor that can be drawn. A tensor that appears under several paths is drawn once."""
    distinct = {id(tensor): (path, tensor) for path, tensor in reversed(list(tensors(sample)))}
    found = {path: frames_of(_unpacked(sample, path, tensor)) for path, tensor in reversed(distinct.values())}
    return {path: frames for path, frames in found.items() if frames}


def _unpacked(sample: Any, path: str, tensor: Any) -> Any:
    grid = stored_token_grid(sample, path, tensor.shape)
    return tensor if grid is None else materialize(tensor).T.reshape(-1, *grid)


def _in_manifest(pipe: Pipe, keys: list[str]) -> dict[str, dict[str, Any]]:
    """Read these samples' captions from the manifest, since a recipe that trains on embeddings does not load them."""
    source = pipe.stages[0].with_captions(_CAPTIONS) if isinstance(pipe.stages[0], Source) else None
    if source is None:
        return {}
    table = source.table(TableContext(source.storage, tables_of, bad_files=BadFilePolicy(collected=[])))
    rows = pc.index_in(pa.array(keys, TEXT), value_set=table.text(KEY)).to_numpy()
    columns = table.fetch(rows)
    return {key: {name: values[place] for name, values in columns.items()} for place, key in enumerate(keys)}


def _caption(sample: Any, row: Mapping[str, Any]) -> str:
    """Return the sample's text, or else the text of its row in the table, or else its class."""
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
    """Return the text of a caption, or of all turns of a conversation."""
    if isinstance(value, list):
        return " / ".join(filter(None, map(_text, value)))
    if isinstance(value, dict):
        return _text(value.get("value"))
    return value if isinstance(value, str) else ""


def _add_strips(cards: list[Card], found: list[dict[str, Frames]]) -> None:
    latents: dict[tuple[str, int], list[torch.Tensor]] = defaultdict(list)
    for sample_frames in found:
        for path, frames in sample_frames.items():
            if frames.values.is_floating_point():
                latents[path, frames.values.shape[3]].append(frames.values)
    pictures = {key: iter(projected(values)) for key, values in latents.items()}
    for card, sample_frames in zip(cards, found, strict=True):
        for path, frames in sample_frames.items():
            key, is_latent = (path, frames.values.shape[3]), frames.values.is_floating_point()
            card.strips[f"{path} {frames.shape}"] = next(pictures[key]) if is_latent else frames.values
