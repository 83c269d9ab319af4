"""Declares the options that every recipe takes, and applies them to its pipe."""

import inspect
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal

import torch

from ..core.context import Missing
from ..core.named_splits import SIDES
from ..core.stage import DeviceStage, OrderStage, RowsStage, Stage
from ..errors import RecipeError
from ..loader import Loader
from ..location import Location
from ..pipe import STAGES, Pipe, first_batch_stage, map_stages
from ..plan.chain import Chain, moves_to_device
from ..storage import paths
from ..tensors.dtypes import Dtypes


def _option(default: Any, text: str) -> Any:
    return field(default=default, metadata={"help": text})


@dataclass(frozen=True)
class Options:
    """The common options. None leaves the pipe's setting as it is."""

    split: Literal["train", "val", "validation", "test"] | None = _option(None, "keep this side of a split")
    val_fraction: float | None = _option(None, "the share of the val side; if unset, the dataset's splits")
    limit: int | None = _option(None, "keep only the first so many samples")
    missing: Missing | None = _option(None, "for a sample without its sidecar file: error (the default) or drop")
    exclude: paths.PathLike | None = _option(None, "leave out the samples in this report of `latentpipes check`")
    batch_size: int | None = _option(None, "samples a batch on each rank; 1 if unset")
    shuffle: bool | None = _option(None, "a new order each epoch; true if unset")
    shuffle_window: int | None = _option(None, "mix only this many shards at a time, for a small cache")
    drop_last: bool | None = _option(None, "leave out each bucket's short last step; false if unset")
    extra_stages: Sequence[Any] | None = _option(None, "more sample stages, before the final cast and nesting")
    device: torch.device | str | int | None = _option(None, "where batches go; auto is this rank's accelerator")
    dtype: Dtypes = _option(None, "for latents and embeddings, or a mapping by field, or null for as stored")
    pin_memory: bool | None = _option(None, "copy batches to pinned memory; true if unset and a device is given")
    storage_options: Mapping[str, Any] | None = _option(None, "passed to fsspec for URLs")
    cache_dir: paths.PathLike | None = _option(None, "a local folder in which to keep remote bytes")
    cache_limit: int | str | None = _option(None, 'the most that the cache may hold, such as "50GB"')
    split_by: str | None = _option(None, "split by this column of the table, not by group")
    split_of: Literal["train", "all"] | None = _option(None, "what val_fraction divides, if there are splits")
    check_finite: bool | None = _option(None, "treat NaN, Inf and overflow in a cast as a bad sample; true if unset")
    per_rank: bool | None = _option(None, "let ranks take different buckets in one step; automatic if unset")
    budget: float | None = _option(None, "instead of batch_size: a bucket's batch size is budget // cost")
    cost: str | None = _option(None, "the table column with each sample's cost, such as its tokens or its shape")

    def in_split_folder(self, root: Location) -> tuple["Options", str | None]:
        """Return the options and the subfolder to use, if `root` has folders such as train/ and val/."""
        if self.split is None or self.split_of == "all":
            return self, None
        folders, side = split_folders(root), SIDES[self.split]
        if not folders.keys() - {"train"}:
            return self, None
        if self.val_fraction is None and side in folders:  # all of the folder is on that side
            split: Literal["train", "val"] = "train" if side == "train" else "val"
            return replace(self, split=split, val_fraction=float(split == "val"), split_of="all"), folders[side]
        if self.val_fraction is not None and self.split_of == "train" and "train" in folders:
            return replace(self, split_of="all"), folders["train"]
        raise RecipeError(
            f"{root} has the splits {', '.join(folders.values())}. Name one of them as split, without val_fraction. To "
            "divide the train folder, give val_fraction and split_of='train' on both sides."
        )

    def on_samples(self, pipe: Pipe, extra: Sequence[Stage]) -> Pipe:
        """Apply the options that one source of a mix takes too."""
        if (self.val_fraction is not None or self.split_by or self.split_of) and self.split is None:
            raise RecipeError("val_fraction needs split, and so do split_by and split_of. Set it to train or val.")
        stages = map_stages(pipe.stages, lambda x: x if isinstance(x, RowsStage) else _with(x, missing=self.missing))
        closing = end = first_batch_stage(stages)
        for place in reversed(range(end)):
            if stages[place].declare().closes:
                closing = place
            elif isinstance(stages[place], RowsStage):
                break
        for place, stage in enumerate(stages[closing:], closing):  # a later cast in the pipe would undo `dtype`
            if moves_to_device(stage) or (_for_all_floats(self.dtype) and _for_all_floats(stage.declare().casts_to)):
                stages[place] = _with(stage, dtype=self.dtype)
        cast = [] if self.dtype is None or any(map(moves_to_device, stages)) else [STAGES["cast"](self.dtype)]
        pipe = Pipe([*stages[:closing], *extra, *cast, *stages[closing:]])
        if self.check_finite is False:
            pipe = pipe.check_finite(False)
        if self.split is not None:
            pipe = pipe.split(self.split, self.val_fraction, self.split_by, of=self.split_of)
        if self.limit is not None:
            pipe = pipe.take(self.limit)
        # Last, so that no sample that the check did not see moves up into the limit.
        return pipe if self.exclude is None else pipe.exclude(self.exclude)

    def on_batches(self, pipe: Pipe) -> Pipe:
        """Apply the options for batching, order and device, which override the pipe's stages."""
        if self.shuffle is False and self.shuffle_window is not None:
            raise RecipeError("shuffle_window needs shuffling, but shuffle is false. Leave one of them out.")
        order = Chain(pipe.stages).order
        pipe = Pipe(map_stages(pipe.stages, self._without_order))
        drop_last = order.drop_last if self.drop_last is None else self.drop_last
        if self.budget is not None:  # either way of sizing batches replaces the other
            order = replace(order, size=None, sizes=None, budget=self.budget)
        elif self.batch_size is not None:
            order = replace(order, budget=None)
        pipe = pipe.batch(
            order.size if self.batch_size is None else self.batch_size,
            by=order.by,
            sizes=order.sizes,
            budget=order.budget,
            cost=self.cost or (order.cost if order.budget else None),
            apart=order.apart,
            drop_last=drop_last,
            per_rank=order.per_rank if self.per_rank is None else self.per_rank,
        )
        if self.shuffle is not False:
            pipe = pipe.shuffle(order.window if self.shuffle_window is None else self.shuffle_window)
        if self.device is not None and not any(map(moves_to_device, pipe.stages)):
            pipe = pipe.to_device(self.device)
        stages = [_with(stage, device=self.device) if moves_to_device(stage) else stage for stage in pipe.stages]
        if self.pin_memory is False:
            stages = [stage for stage in stages if not _pins(stage)]
        elif (self.pin_memory or str(self.device) not in ("None", "cpu")) and not any(map(_pins, stages)):
            move = next((place for place, stage in enumerate(stages) if moves_to_device(stage)), len(stages))
            stages.insert(move, STAGES["pin"]())
        return Pipe(stages)

    def _without_order(self, stage: Stage) -> Stage | None:
        """Return None for an order stage, except for `pack`, which no option replaces."""
        if not isinstance(stage, OrderStage):
            return stage
        return _with(stage, drop_last=self.drop_last) if stage.order_settings().get("packing") else None


PIPE_OPTIONS = tuple(item.name for item in fields(Options))
LOADER_OPTIONS = tuple(inspect.signature(Loader.__init__).parameters)[2:]
_SPLIT_OPTIONS = "split", "val_fraction", "split_by", "split_of"
_STORAGE_OPTIONS = "storage_options", "cache_dir", "cache_limit"
SOURCE_OPTIONS = (*_SPLIT_OPTIONS, "limit", "missing", "extra_stages", "dtype", *_STORAGE_OPTIONS)


def split_folders(root: Location) -> dict[str, str]:
    """Return the subfolder of each split."""
    names = sorted(root.storage.list_folder(os.fspath(root))[1])
    return {SIDES[name.lower()]: name for name in names if name.lower() in SIDES and not (root / name).is_ignored()}


def _for_all_floats(dtypes: Dtypes) -> bool:
    return dtypes is not None and not isinstance(dtypes, Mapping)


def _pins(stage: Stage) -> bool:
    return isinstance(stage, DeviceStage) and not stage.moves


def _with(stage: Stage, **arguments: Any) -> Stage:
    """Return `stage` with those `arguments` replaced that it takes and that are not None."""
    taken = getattr(stage, "__dataclass_fields__", ())
    changes = {name: value for name, value in arguments.items() if value is not None and name in taken}
    return replace(stage, **changes) if changes else stage  # type: ignore[type-var]
