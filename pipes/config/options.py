"""The options that every recipe takes, declared once."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal

import torch

from ..core.context import Missing
from ..core.stage import RowsStage, Stage
from ..errors import RecipeError
from ..loader import Loader
from ..pipe import Pipe
from ..stages.batch.collate import CollateAs
from ..stages.batch.devices import Pin, ToDevice
from ..stages.batch.order import Batch, Mix, Shuffle
from ..stages.sample.fields import Select
from ..stages.sample.values import Cast
from ..storage import paths
from ..tensors.dtypes import Dtypes


def _option(default: Any, text: str) -> Any:
    return field(default=default, metadata={"help": text})


@dataclass(frozen=True)
class Options:
    split: Literal["train", "val", "validation"] | None = _option(None, "keep this side of a split by key")
    val_fraction: float | None = _option(None, "the share of the val side; 0.05 if unset")
    limit: int | None = _option(None, "keep only the first so many samples")
    missing: Missing | None = _option(None, "for a sample without its partner file: error (the default) or drop")
    exclude: paths.PathLike | None = _option(None, "leave out the samples in this report of `latentpipes check`")
    batch_size: int | None = _option(None, "samples a batch on each rank; 1 if unset")
    shuffle: bool | None = _option(None, "a new order each epoch; true if unset")
    shuffle_window: int | None = _option(None, "mix only this many shards at a time, for a small cache")
    drop_last: bool | None = _option(None, "leave out each bucket's short last step; false if unset")
    extra_stages: Sequence[Any] | None = _option(
        None, "more stages for each sample, before the closing cast and nesting"
    )
    device: torch.device | str | int | None = _option(None, "where batches go; auto is this rank's accelerator")
    dtype: Dtypes = _option(None, "for all floats, or a mapping by field, or null for as stored")
    pin_memory: bool | None = _option(None, "copy batches to pinned memory; true if unset and a device is given")
    storage_options: Mapping[str, Any] | None = _option(None, "passed to fsspec for URLs")
    cache_dir: paths.PathLike | None = _option(None, "a local folder in which to keep remote bytes")
    cache_limit: int | str | None = _option(None, 'the most that the cache may hold, such as "50GB"')

    def on_samples(self, pipe: Pipe, extra: Sequence[Stage]) -> Pipe:
        """The options that also make sense for one source of a mix."""
        if self.val_fraction is not None and self.split is None:
            raise RecipeError("val_fraction needs split: say whether this is the train or the val side.")
        stages = list(pipe.stages if self.missing is None else _with_missing(pipe.stages, self.missing))
        end = next((place for place, stage in enumerate(stages) if place and _after_samples(pipe, stage)), len(stages))
        closing = end
        for place in reversed(range(end)):
            if _closes(stages[place]):
                closing = place
            elif isinstance(stages[place], RowsStage):
                break
        if _for_all_floats(self.dtype):  # a later cast of the pipe's own would undo it
            stages[closing:] = [
                Cast(self.dtype) if isinstance(stage, Cast) and _for_all_floats(stage.dtype) else stage
                for stage in stages[closing:]
            ]
        moves = [place for place, stage in enumerate(stages) if isinstance(stage, ToDevice)]
        if self.dtype is not None and moves:
            stages[moves[0]] = replace(stages[moves[0]], dtype=self.dtype)  # type: ignore[type-var]
        cast = [] if self.dtype is None or moves else [Cast(self.dtype)]
        pipe = Pipe([*stages[:closing], *extra, *cast, *stages[closing:]])
        if self.split is not None:
            pipe = pipe.split(self.split) if self.val_fraction is None else pipe.split(self.split, self.val_fraction)
        if self.limit is not None:
            pipe = pipe.take(self.limit)
        # Last, so that no sample that the check did not see moves up into the limit.
        return pipe if self.exclude is None else pipe.exclude(self.exclude)

    def on_batches(self, pipe: Pipe) -> Pipe:
        """Options win over what the pipe's own stages say."""
        chain = pipe._chain
        given = {"size": self.batch_size, "drop_last": self.drop_last}
        batch = replace(chain.batch, **{name: value for name, value in given.items() if value is not None})  # type: ignore[arg-type]
        stages = [*_without_order(pipe.stages), batch]
        if self.shuffle is not False:
            stages.append((chain.shuffle or Shuffle()) if self.shuffle_window is None else Shuffle(self.shuffle_window))
        moves = [place for place, stage in enumerate(stages) if isinstance(stage, ToDevice)]
        if self.device is not None:
            if moves:
                stages[moves[0]] = replace(stages[moves[0]], device=self.device)  # type: ignore[type-var]
            else:
                moves = [len(stages)]
                stages.append(ToDevice(self.device))
        if self.pin_memory is False:
            stages = [stage for stage in stages if not isinstance(stage, Pin)]
        elif (self.pin_memory or str(self.device) not in ("None", "cpu")) and Pin() not in stages:
            stages.insert(moves[0] if moves else len(stages), Pin())
        return Pipe(stages)


PIPE_OPTIONS = tuple(item.name for item in fields(Options))
LOADER_OPTIONS = tuple(inspect.signature(Loader.__init__).parameters)[2:]
STORAGE_OPTIONS = ("storage_options", "cache_dir", "cache_limit")
SOURCE_OPTIONS = ("split", "val_fraction", "limit", "missing", "extra_stages", "dtype", *STORAGE_OPTIONS)


def _after_samples(pipe: Pipe, stage: Stage) -> bool:
    return any(stage is own for own in (pipe._chain.collate, *pipe._chain.after))


def _for_all_floats(dtypes: Dtypes) -> bool:
    return dtypes is not None and not isinstance(dtypes, Mapping)


def _closes(stage: Stage) -> bool:
    return isinstance(stage, Cast | CollateAs) or (isinstance(stage, Select) and stage.nests())


def _in_sources(stage: Stage, change: Any) -> Stage:
    return replace(stage, sources=[Pipe(change(x.stages)) for x in stage.sources]) if isinstance(stage, Mix) else stage


def _with_missing(stages: Sequence[Stage], missing: Missing) -> list[Stage]:
    return [
        replace(stage, missing=missing)  # type: ignore[type-var]
        if "missing" in getattr(stage, "__dataclass_fields__", ())
        else _in_sources(stage, lambda inner: _with_missing(inner, missing))
        for stage in stages
    ]


def _without_order(stages: Sequence[Stage]) -> list[Stage]:
    return [_in_sources(stage, _without_order) for stage in stages if not isinstance(stage, Batch | Shuffle)]
