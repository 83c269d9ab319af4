"""Really running a recipe or a list of stages, but opening only a few of the files."""

import re
import warnings
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from ...config.load import build
from ...config.options import Options
from ...core.context import TableContext
from ...core.stage import Declaration, RowsStage, Source, Stage, TableStage
from ...core.table import Table
from ...errors import PipeError, RecipeError, SampleError
from ...loader import Loader
from ...pipe import Pipe, map_stages
from ...plan import compile
from .access import Access, TooMany
from .listing import spread

BATCH_SIZE = 4
FEW = 16  # samples
LARGE = 10_000  # rows
_MOSTLY_ALONE = "most samples lack a partner."
_SPLIT = re.compile(r"(?<![a-z])(train|val|validation|test)(?![a-z])")


@dataclass
class Trial:
    """`error` is None if there is a first batch."""

    error: PipeError | None = None
    count: int | None = None  # of samples, unless only a few were looked at
    dropped: int = 0
    is_cut: bool = False
    batch: Any = None
    samples: Sequence[Any] = ()  # a few, from all over the data
    keys: Sequence[str] = ()  # of a few samples, from all over the data
    is_uneven: bool = False  # several samples do not fit in one batch

    @property
    def lacks_partners(self) -> bool:
        return isinstance(self.error, SampleError) and self.error.kind == "missing"

    @property
    def splits(self) -> list[str]:
        """Names such as train and val in the keys of its samples."""
        return sorted({name for key in self.keys for name in _SPLIT.findall(key)})

    def count_dropped(self, dropped: int, kept: int) -> None:
        self.dropped += dropped
        if dropped > kept:
            raise SampleError(_MOSTLY_ALONE)


def run_trial(config: Mapping[str, Any], access: Access, samples: bool = False) -> Trial:
    """Names are matched for all of the data. A stage that opens a file for each sample sees only a few.

    With `samples`, the aim is a few of those, so a large table is cut down at once.
    """
    trial = Trial()

    def sparing(stage: Stage) -> Stage:
        if isinstance(stage, Source):
            return _SparingSource(stage, access, trial, samples)
        return _SparingStage(stage, access, trial) if isinstance(stage, TableStage) else stage

    with access, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            pipe = Pipe(map_stages(build(config)[0].stages, sparing))
            trial.batch = _first_batch(pipe)
            trial.count = None if trial.is_cut else len(pipe)
            tables = [built.table for built in compile(pipe).tables]
            trial.keys = [key for x in tables for key in x.keys(np.array(spread(range(len(x)), FEW), np.int64))]
            if samples:
                trial.samples = [x for place in _places(pipe) for x in _if_good(pipe, place)]
            elif "batch_size" not in config:
                larger = Options(batch_size=BATCH_SIZE).on_batches(pipe)
                larger.built_tables = pipe.built_tables
                trial.is_uneven = _is_uneven(larger)
        except PipeError as error:
            trial.error = error
    return trial


def _first_batch(pipe: Pipe) -> Any:
    with closing(Loader(pipe, rank=0, world_size=1)) as loader:
        return loader.peek()


def _is_uneven(pipe: Pipe) -> bool:
    try:
        _first_batch(pipe)
    except PipeError as error:
        return isinstance(error, SampleError) and error.kind == "shape"
    return False


def _places(pipe: Pipe) -> list[int]:
    """In shards, runs of neighbours, since each new place may mean a row group to fetch and decode."""
    run = 4 if any(built.table.shards for built in compile(pipe).tables) else 1
    return [x for start in spread(range(0, len(pipe), run), FEW // run) for x in range(len(pipe))[start : start + run]]


def _if_good(pipe: Pipe, place: int) -> list[Any]:
    with suppress(SampleError):
        return [pipe[place]]
    return []


def _few(table: Table) -> Table:
    mask = np.zeros(len(table), bool)
    mask[spread(range(len(table)), FEW)] = True
    return table.keep(mask)


class _FirstFiles(TableContext):
    def find(self, root: str, patterns: str | Sequence[str], recursive: bool = True) -> list[str]:
        return super().find(root, patterns, recursive)[:2]


@dataclass(frozen=True)
class _SparingSource(Source):
    source: Source
    access: Access
    trial: Trial
    wants_few: bool

    def table(self, context: TableContext) -> Table:
        context.stage = self.source.stage_name()
        try:
            with self.access.limited():
                table = self.source.table(context)
        except TooMany:
            self.trial.is_cut = True
            context = _FirstFiles(**{x.name: getattr(context, x.name) for x in fields(context)})
            table = self.source.table(context)
        self.trial.count_dropped(context.dropped, len(table.settled()))
        return _few(table) if self.wants_few and len(table) > LARGE and not table.shards else table

    def first_stages(self) -> Sequence[RowsStage]:
        return self.source.first_stages()


@dataclass(frozen=True)
class _SparingStage(TableStage):
    stage: TableStage
    access: Access
    trial: Trial

    def declare(self) -> Declaration:
        return self.stage.declare()

    def apply(self, table: Table, context: TableContext) -> Table:
        context.stage = self.stage.stage_name()
        if len(table) > LARGE and not self._works_on(_few(table), context):
            raise SampleError(_MOSTLY_ALONE)
        before = context.dropped
        try:
            with self.access.limited():
                result = self.stage.apply(table, context)
        except TooMany:
            self.trial.is_cut, table = True, _few(table)
            result = self.stage.apply(table, context)
        self.trial.count_dropped(context.dropped - before, len(table) - (context.dropped - before))
        return result

    def _works_on(self, few: Table, context: TableContext) -> bool:
        """So that a wrong guess fails at once, and not with an error for each of a million samples."""
        before = context.dropped
        with suppress(RecipeError):  # a join by line needs all rows
            self.stage.apply(few, context)
        dropped, context.dropped = context.dropped - before, before
        return dropped < len(few)
