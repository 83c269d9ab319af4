"""The chain."""

import dataclasses
import inspect
import operator
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, Concatenate, Literal, NoReturn, ParamSpec, TypeVar

from torch.utils.data import MapDataPipe, get_worker_info

from .core.arguments import call
from .core.stage import Stage, TableStage
from .errors import RecipeError, warn
from .execute.runner import Runner
from .messages import suggest
from .order.order import Order
from .plan.buckets import make_buckets
from .plan.chain import Chain
from .plan.tables import Stream, Tables, build_tables, quotas_of, streams_of
from .stages.batch import collate, devices
from .stages.batch import order as ordering
from .stages.load import files as load
from .stages.load import mds as load_mds
from .stages.load import pixels
from .stages.sample import chance, fields, latents, values
from .stages.sources import files as sources
from .stages.sources import manifest as manifests
from .stages.sources import shards
from .stages.table import derive, exclude, pair, probe, subsets

if TYPE_CHECKING:  # torch's stubs declare other signatures for shuffle, batch and map
    from torch.utils.data import Dataset

    _Base = Dataset[Any]
else:
    _Base = MapDataPipe

P = ParamSpec("P")
F = TypeVar("F", bound=Callable[..., Any])

STAGES: dict[str, Any] = {}  # every built-in stage's class, by its name in Python and YAML


def _declared(function: F, stage: Any, first: Sequence[str] = ()) -> F:
    """Give `function` the name, text and signature of `stage`, for help() and editors."""
    STAGES[stage.stage_name()] = stage
    own = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_ONLY) for name in first]
    signature = inspect.Signature([*own, *inspect.signature(stage).parameters.values()])
    function.__name__ = function.__qualname__ = stage.stage_name()
    function.__doc__ = stage.__doc__
    function.__signature__ = signature  # type: ignore[attr-defined]
    return function


def _method(stage: Callable[P, Stage]) -> Callable[Concatenate["Pipe", P], "Pipe"]:
    def method(self: "Pipe", /, *args: P.args, **kwargs: P.kwargs) -> "Pipe":
        return self.then(call(stage, method.__name__, args, kwargs))

    return _declared(method, stage, ["self"])


def _source(stage: Callable[P, Stage]) -> Callable[P, "Pipe"]:
    def source(*args: P.args, **kwargs: P.kwargs) -> "Pipe":
        return Pipe([call(stage, source.__name__, args, kwargs)])

    return _declared(source, stage)


class Pipe(_Base):
    """An immutable chain of stages. Each method returns a new pipe with one more.

    `len(pipe)` counts the samples of an epoch, and `pipe[i]` is sample i, unshuffled, with plain tensors.
    """

    def __init__(self, stages: Sequence[Stage]) -> None:
        self._stages = tuple(stages)
        self._chain = Chain.of(self._stages)
        self._built: list[Tables] = []  # shared by pipes with the same table stages
        self._warns_in: Literal["trainer", "worker", "nowhere"] | None = None  # None until a stock loader may have it

    @property
    def stages(self) -> tuple[Stage, ...]:
        return self._stages

    def then(self, stage: Stage) -> "Pipe":
        """Chain any stage, such as your own `SampleStage`."""
        return self._like((*self._stages, stage), same_table=not isinstance(stage, TableStage))

    def samples(self) -> "Pipe":
        """Without the order and batch stages, for a stock `DataLoader` or `StatefulDataLoader`."""
        pipe = self._like(_without_batching(self._stages), same_table=True)
        pipe._warns_in = "trainer"
        return pipe

    pair = _method(pair.Pair)
    join = _method(manifests.Join)
    derive = _method(derive.Derive)
    probe = _method(probe.Probe)
    filter = _method(subsets.Filter)
    take = _method(subsets.Take)
    split = _method(subsets.Split)
    exclude = _method(exclude.Exclude)
    expect = _method(shards.Expect)

    shuffle = _method(ordering.Shuffle)
    batch = _method(ordering.Batch)

    load_torch = _method(load.LoadTorch)
    load_safetensors = _method(load.LoadSafetensors)
    load_numpy = _method(load.LoadNumpy)
    load_file = _method(load.LoadFile)
    load_mds = _method(load_mds.LoadMds)
    load_image = _method(pixels.LoadImage)
    decode_frames = _method(pixels.DecodeFrames)
    resize = _method(pixels.Resize)
    narrow = _method(chance.Narrow)
    sample_latent = _method(latents.SampleLatent)
    normalize = _method(latents.Normalize)
    dropout = _method(chance.Dropout)
    choose = _method(chance.Choose)
    cast = _method(values.Cast)
    check_finite = _method(values.CheckFinite)
    shape_of = _method(fields.ShapeOf)
    select = _method(fields.Select)
    drop = _method(fields.Drop)
    rename = _method(fields.Rename)
    map = _method(values.Map)
    collate_as = _method(collate.CollateAs)

    collate = _method(collate.Collate)
    pin = _method(devices.Pin)
    to_device = _method(devices.ToDevice)

    def __len__(self) -> int:
        self._warn_once()  # a stock loader asks for the length in the trainer, and for samples in each worker
        return sum(self._quotas)

    def __getitem__(self, index: int) -> Any:
        count = len(self)
        if not -count <= operator.index(index) < count:
            raise IndexError(f"there is no sample {index} in a pipe of {count:,}")
        return self._runner.samples(self._runner.pick(0, 0, [operator.index(index) % count]))[0]

    def __iter__(self) -> Iterator[Any]:
        """Without this, an IndexError in a user's stage would end a loop in silence."""
        return (self[index] for index in range(len(self)))

    def __repr__(self) -> str:
        return "\n".join(["Pipe(", *_lines(self._stages, "  "), ")"])

    __str__ = __repr__

    if not TYPE_CHECKING:  # which would then accept any misspelt stage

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
        # A stock loader is pickling us to look for DataPipes inside, which would fail on a lambda.
        if _without_batching(self._stages) != self._stages:
            raise RecipeError(
                "a stock DataLoader would ignore this pipe's shuffle, batch and collate stages. "
                "Use lp.Loader(pipe), or give it pipe.samples()."
            )
        self._warns_in = self._warns_in or ("worker" if get_worker_info() else "trainer")
        return {}

    def _warn_once(self) -> None:
        if self._warns_in in (None, "nowhere"):
            return
        worker = get_worker_info()
        is_mine = worker is None or (self._warns_in == "worker" and worker.id == 0)
        self._warns_in = "nowhere"
        random = {stage.stage_name() for stream in self._streams for stage, _ in stream.stages if stage.is_random()}
        if random and is_mine:
            warn(
                f"Under a stock DataLoader, {', '.join(sorted(random))} repeats the same noise each epoch. "
                "Use lp.Loader for fresh noise and exact resuming."
            )

    def _like(self, stages: Sequence[Stage], same_table: bool) -> "Pipe":
        pipe = Pipe(stages)
        pipe._built = self._built if same_table else []
        return pipe

    @property
    def _tables(self) -> Tables:
        if not self._built:
            try:
                self._built.append(build_tables(self._chain))
            except AttributeError as error:  # from a user's function; `__getattr__` would hide it
                raise RecipeError(f"building the table raised {error!r}") from error
        return self._built[0]

    @cached_property
    def _streams(self) -> list[Stream]:
        return streams_of(self._chain, self._tables)

    @cached_property
    def _quotas(self) -> list[int]:
        return quotas_of(self._chain, self._tables.tables)

    @cached_property
    def _runner(self) -> Runner:
        return Runner(self._streams, Order(make_buckets(self._streams, self._quotas)))


def _without_batching(stages: Sequence[Stage]) -> tuple[Stage, ...]:
    chain = Chain.of(stages)
    kept = [*chain.table, *chain.sample]
    source = chain.source
    if isinstance(source, ordering.Mix):
        inner = [_without_batching(pipe.stages) for pipe in source.sources]
        if inner != [pipe.stages for pipe in source.sources]:
            source = dataclasses.replace(source, sources=[Pipe(own) for own in inner])
    return source, *(stage for stage in stages[1:] if any(stage is own for own in kept))


def _lines(stages: Sequence[Stage], indent: str) -> list[str]:
    lines = [indent + stage.describe() for stage in stages]
    for number, source in reversed(list(enumerate(getattr(stages[0], "sources", ())))):
        lines[1:1] = [f"{indent}  source {number}:", *_lines(source.stages, indent + "    ")]
    return lines


list_files = _source(sources.ListFiles)
read_manifest = _source(manifests.ReadManifest)
safetensors_rows = _source(shards.SafetensorsRows)
mds_rows = _source(shards.MdsRows)
tar_rows = _source(shards.TarRows)
from_dataset = _source(sources.FromDataset)
mix = _source(ordering.Mix)
