"""The `Pipe` class, with a method for each built-in stage, and the functions that start a pipe."""

import dataclasses
import inspect
import operator
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, Concatenate, NoReturn, ParamSpec, TypeVar

import pyarrow as pa
import torch
from torch.utils.data import MapDataPipe

from .core.arguments import call
from .core.stage import AnyPipe, BatchStage, CollateStage, Combiner, DeviceStage, OrderStage, Stage, TableStage
from .errors import RecipeError
from .execute.runner import Runner, Task
from .messages import suggest
from .order.schedule import PositionRange
from .plan import Plan, compile, display
from .plan.chain import Chain
from .stages.batch import collate, devices, order
from .stages.load import audio, columns, files, frames, mds, pixels
from .stages.sample import fields, latents, replacement, selection, stratified, tags, values, variants
from .stages.sample.map import Map
from .stages.sources.columns import ArrowRows, ParquetRows
from .stages.sources.dataset import FromDataset
from .stages.sources.files import ListFiles
from .stages.sources.manifest import ReadManifest
from .stages.sources.mds import MdsRows
from .stages.sources.mix import Mix
from .stages.sources.numpy import NumpyRows
from .stages.sources.precomputed import PrecomputedRows
from .stages.sources.shards import FileRows, SafetensorsRows
from .stages.sources.table import FromTable
from .stages.sources.tar import TarRows
from .stages.table import (
    account,
    derive,
    exclude,
    expect,
    explode,
    filter,
    join,
    pair,
    probe,
    split,
    take,
    weight,
    windows,
)
from .tracebacks import short_tracebacks, shorten_traceback

if TYPE_CHECKING:  # torch's stubs declare other signatures for shuffle, batch and map
    from torch.utils.data import Dataset

    _Base = Dataset[Any]
else:
    _Base = MapDataPipe

P = ParamSpec("P")
F = TypeVar("F", bound=Callable[..., Any])

STAGES: dict[str, Any] = {}  # every built-in stage's class, by its name in Python and YAML


def _register(function: F, stage: Any, is_method: bool = False) -> F:
    """Register `stage`, and give `function` its name, docstring and signature, for help() and editors."""
    STAGES[stage.stage_name()] = stage
    parameters = list(inspect.signature(stage).parameters.values())
    if is_method:
        parameters.insert(0, inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY))
    function.__name__ = function.__qualname__ = stage.stage_name()
    function.__doc__ = stage.__doc__
    function.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return function


def _method(stage: Callable[P, Stage]) -> Callable[Concatenate["Pipe", P], "Pipe"]:
    @short_tracebacks
    def method(self: "Pipe", /, *args: P.args, **kwargs: P.kwargs) -> "Pipe":
        return self.then(call(stage, method.__name__, args, kwargs))

    return _register(method, stage, is_method=True)


def _source(stage: Callable[P, Stage]) -> Callable[P, "Pipe"]:
    @short_tracebacks
    def source(*args: P.args, **kwargs: P.kwargs) -> "Pipe":
        return Pipe([call(stage, source.__name__, args, kwargs)])

    return _register(source, stage)


class Pipe(_Base, AnyPipe):
    """A `Pipe` is an immutable chain of stages. Each method returns a new pipe with one more stage.

    `len(pipe)` counts the samples of an epoch, and `pipe[i]` is sample i, unshuffled, with plain tensors.
    """

    def __init__(self, stages: Sequence[Stage]) -> None:
        self._stages = tuple(stages)
        Chain(self._stages)  # raises if the chain is invalid
        self.built_tables = []
        self._uses_global_seed = False  # whether each sample takes its seed from torch's global generator

    @property
    def stages(self) -> tuple[Stage, ...]:
        return self._stages

    @property
    @short_tracebacks
    def table(self) -> pa.Table:
        """Return the samples after the table stages: `__key__`, `__source__` in a mix, and each column."""
        return display.table_of(self._plan)

    @property
    @short_tracebacks
    def buckets(self) -> dict[Any, int]:
        """Return the number of samples that an epoch draws from each bucket of `batch(by=...)`, by its value."""
        sizes: Counter[Any] = Counter()
        for bucket in self._plan.order.buckets:
            sizes[bucket.label[0] if len(bucket.label) == 1 else bucket.label] += bucket.total
        return dict(sizes)

    def then(self, stage: Stage) -> "Pipe":
        """Return a pipe with `stage` appended, such as a custom `SampleStage`."""
        pipe = Pipe((*self._stages, stage))
        pipe.built_tables = [] if isinstance(stage, TableStage) else self.built_tables
        pipe._uses_global_seed = self._uses_global_seed
        return pipe

    def samples(self) -> "Pipe":
        """Return the pipe without its order and batch stages, for a stock `DataLoader` or `StatefulDataLoader`.

        Like any `Dataset`, it takes its random numbers from torch's global generator, so epochs differ.
        """
        pipe = Pipe(_without_batching(self._stages))
        pipe.built_tables, pipe._uses_global_seed = self.built_tables, True
        return pipe

    pair = _method(pair.Pair)
    join = _method(join.Join)
    derive = _method(derive.Derive)
    explode = _method(explode.Explode)
    windows = _method(windows.Windows)
    probe = _method(probe.Probe)
    filter = _method(filter.Filter)
    take = _method(take.Take)
    split = _method(split.Split)
    exclude = _method(exclude.Exclude)
    expect = _method(expect.Expect)
    account_for = _method(account.AccountFor)
    weight = _method(weight.Weight)

    shuffle = _method(order.Shuffle)
    batch = _method(order.Batch)
    pack = _method(order.Pack)

    load_torch = _method(files.LoadTorch)
    load_safetensors = _method(files.LoadSafetensors)
    load_numpy = _method(files.LoadNumpy)
    load_file = _method(files.LoadFile)
    load_mds = _method(mds.LoadMds)
    load_columns = _method(columns.LoadColumns)
    load_image = _method(pixels.LoadImage)
    decode_frames = _method(frames.DecodeFrames)
    decode_audio = _method(audio.DecodeAudio)
    resize = _method(pixels.Resize)
    flip = _method(pixels.Flip)
    narrow = _method(selection.Narrow)
    sample_latent = _method(latents.SampleLatent)
    normalize = _method(latents.Normalize)
    dropout = _method(replacement.Dropout)
    fill_missing = _method(replacement.FillMissing)
    tags = _method(tags.Tags)
    choose = _method(selection.Choose)
    variants = _method(variants.Variants)
    stratified = _method(stratified.Stratified)
    cast = _method(values.Cast)
    check_finite = _method(values.CheckFinite)
    shape_of = _method(fields.ShapeOf)
    select = _method(fields.Select)
    drop = _method(fields.Drop)
    rename = _method(fields.Rename)
    map = _method(Map)
    collate_as = _method(collate.CollateAs)

    collate = _method(collate.Collate)
    pin = _method(devices.Pin)
    to_device = _method(devices.ToDevice)

    def __len__(self) -> int:
        try:
            return self._plan.samples
        except Exception as error:
            shorten_traceback(error)
            raise

    def __getitem__(self, index: int) -> Any:
        count = len(self)
        if not -count <= operator.index(index) < count:
            raise IndexError(f"there is no sample {index} in a pipe of {count:,}")
        indices = self._runner.pick(Task(0, PositionRange(0, operator.index(index) % count, 1)))
        # torch's DataLoader, Subset and ConcatDataset get the same behaviour as from `samples()`.
        caller = sys._getframe(1).f_globals.get("__name__", "")  # noqa: SLF001
        if self._uses_global_seed or caller.startswith("torch.utils.data."):
            indices.seed = int(torch.randint(1 << 62, (), device="cpu"))
        try:
            return self._runner.samples(indices)[0]
        except Exception as error:
            shorten_traceback(error)
            raise

    def __iter__(self) -> Iterator[Any]:
        """Iterate over the samples. Python's fallback would end the loop silently at an IndexError in a stage."""
        chain = Chain(self._stages)
        if chain.order.size or chain.order.sizes or chain.order.packing or chain.order.shuffle or chain.collation:
            raise RecipeError(
                "a loop over this pipe would ignore its shuffle, batch and collate stages. "
                "Loop over lp.Loader(pipe) for batches, or over pipe.samples() for single samples in order."
            )
        return (self[index] for index in range(len(self)))

    def __repr__(self) -> str:
        return "\n".join(["Pipe(", *_describe_stages(self._stages, "  "), ")"])

    __str__ = __repr__

    if not TYPE_CHECKING:  # a type checker would accept any misspelled stage

        def __getattr__(self, name):
            advice = "Combine pipes with lp.mix." if name in ("concat", "zip") else suggest(name, STAGES)
            raise AttributeError(f"a Pipe has no stage {name!r}. {advice}")

    def __dir__(self) -> list[str]:
        return list(object.__dir__(self))

    def __add__(self, other: Any) -> NoReturn:
        raise RecipeError("pipes cannot be added. Combine them with lp.mix.")

    def __getstate__(self) -> dict[str, Any]:
        if MapDataPipe.getstate_hook is None:
            return dict(vars(self))
        # A stock loader is pickling us to search for DataPipes inside, which would fail on a lambda.
        if _without_batching(self._stages) != list(self._stages):
            raise RecipeError(
                "a stock DataLoader would ignore this pipe's shuffle, batch and collate stages. "
                "Use lp.Loader(pipe), or give it pipe.samples()."
            )
        return {}

    def _repr_html_(self) -> str:
        return display.as_html(self, str(self))

    @cached_property
    def _plan(self) -> Plan:
        return compile(self)

    @cached_property
    def _runner(self) -> Runner:
        return Runner.of(compile(self.samples()))


def map_stages(stages: Sequence[Stage], change: Callable[[Stage], Stage | None]) -> list[Stage]:
    """Apply `change` to each stage, also inside the sources of a mix. A result of None removes the stage."""
    first, *rest = stages
    if isinstance(first, Combiner):
        inner = [map_stages(pipe.stages, change) for pipe in first.sources]
        if inner != [list(pipe.stages) for pipe in first.sources]:
            first = dataclasses.replace(first, sources=[Pipe(source) for source in inner])  # type: ignore[type-var]
    return [stage for stage in map(change, (first, *rest)) if stage is not None]


def first_batch_stage(stages: Sequence[Stage]) -> int:
    """Return the index of the first stage that collates or needs a batch, or `len(stages)` if there is none."""
    kinds = CollateStage | DeviceStage | BatchStage
    return next((index for index, stage in enumerate(stages) if isinstance(stage, kinds)), len(stages))


def _without_batching(stages: Sequence[Stage]) -> list[Stage]:
    end = first_batch_stage(stages)
    kept = [*stages[:end], *(stage for stage in stages[end:] if isinstance(stage, TableStage))]
    return map_stages(kept, lambda stage: None if isinstance(stage, OrderStage) else stage)


def _describe_stages(stages: Sequence[Stage], indent: str) -> list[str]:
    lines = [indent + stage.describe() for stage in stages]
    for number, source in reversed(list(enumerate(stages[0].sources if isinstance(stages[0], Combiner) else ()))):
        lines[1:1] = [f"{indent}  source {number}:", *_describe_stages(source.stages, indent + "    ")]
    return lines


list_files = _source(ListFiles)
read_manifest = _source(ReadManifest)
from_table = _source(FromTable)
safetensors_rows = _source(SafetensorsRows)
file_rows = _source(FileRows)
numpy_rows = _source(NumpyRows)
parquet_rows = _source(ParquetRows)
arrow_rows = _source(ArrowRows)
mds_rows = _source(MdsRows)
tar_rows = _source(TarRows)
precomputed_rows = _source(PrecomputedRows)
from_dataset = _source(FromDataset)
mix = _source(Mix)
