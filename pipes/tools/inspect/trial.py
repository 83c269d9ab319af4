"""Runs a recipe or a list of stages up to its first batch, while opening only a few files."""

import warnings
from collections.abc import Collection, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np

from ...config.load import build
from ...config.options import Options
from ...core.context import TableContext
from ...core.named_splits import named_splits, splits_of_files
from ...core.path_patterns import PathPatterns
from ...core.shards import ShardRows
from ...core.stage import Declaration, RowsStage, Source, Stage, TableStage
from ...core.table import Table
from ...errors import PipeError, RecipeError, SampleError
from ...loader import Loader
from ...pipe import STAGES, Pipe, map_stages
from ...plan import compile
from .access import Access, OpenLimitError
from .listing import spread

BATCH_SIZE = 4
FEW = 16  # samples
LARGE = 10_000  # rows
_MOSTLY_UNPAIRED = "most samples lack a sidecar file."


@dataclass
class Trial:
    """The result of a trial run. `error` is None if it gave a batch."""

    error: PipeError | None = None
    count: int | None = None  # the number of samples, unless only a few were read
    dropped: int = 0
    is_cut: bool = False
    cut_manifests: Sequence[str] = ()  # those of which only the first records were read
    batch: Any = None
    samples: list[Any] = field(default_factory=list)  # a few, from all over the data
    splits: dict[str, int] = field(default_factory=dict)  # a row of each split in the source, such as train and val
    folders: Sequence[str] = ()  # where the samples' files are
    is_uneven: bool = False  # several samples do not fit in one batch

    @property
    def lacks_sidecars(self) -> bool:
        return isinstance(self.error, SampleError) and self.error.kind == "missing"

    def count_dropped(self, dropped: int, kept: int) -> None:
        self.dropped += dropped
        if dropped > kept:
            raise SampleError(_MOSTLY_UNPAIRED)


def run_trial(config: Mapping[str, Any], access: Access, samples: bool = False) -> Trial:
    """Run `config`. All names are matched, but a stage that opens a file for each sample gets only a few rows.

    With `samples`, a few samples are collected, and a large table is reduced right after the source.
    """
    trial = Trial()

    def limited(stage: Stage) -> Stage:
        if isinstance(stage, Source):
            return _LimitedSource(stage, access, trial, samples)
        return _LimitedStage(stage, access, trial) if isinstance(stage, TableStage) else stage

    with access.trial(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            pipe = Pipe(map_stages(_accounted(build(config)[0].stages, config), limited))
            trial.batch = _first_batch(pipe)
            trial.count = None if trial.is_cut or access.cut_manifests else len(pipe)
            tables = [built.table for built in compile(pipe).tables]
            trial.folders = [folder for table in tables for folder in table.roots.values()]
            trial.cut_manifests = sorted(access.cut_manifests)
            if samples:
                for index in _sample_indices(pipe):
                    with suppress(SampleError):
                        trial.samples.append(pipe[index])
            elif "batch_size" not in config:
                larger = Options(batch_size=BATCH_SIZE).on_batches(pipe)
                larger.built_tables = pipe.built_tables
                trial.is_uneven = _is_uneven(larger)
        except PipeError as error:
            trial.error = error
    return trial


def _accounted(stages: Sequence[Stage], config: Mapping[str, Any]) -> Sequence[Stage]:
    """Make a user's recipe account for its files, if it does not, before its first stage that leaves out samples."""
    on_table = [(place, stage) for place, stage in enumerate(stages) if isinstance(stage, TableStage)]
    if not (isinstance(config.get("data_dir"), str) and isinstance(stages[0], Source)):
        return stages
    if any(stage.ignored_files() for _, stage in on_table):
        return stages
    place = next((place for place, stage in on_table if not stage.adds_columns_only), len(stages))
    return [*stages[:place], STAGES["account_for"](config["data_dir"], raw=False), *stages[place:]]


def _first_batch(pipe: Pipe) -> Any:
    with closing(Loader(pipe, rank=0, world_size=1)) as loader:
        return loader.peek()


def _is_uneven(pipe: Pipe) -> bool:
    try:
        _first_batch(pipe)
    except PipeError as error:
        return isinstance(error, SampleError) and error.kind == "shape"
    return False


def _sample_indices(pipe: Pipe) -> list[int]:
    """Return the indices to sample. In shards they come in runs, since each jump may cost a row group."""
    run = 4 if any(built.table.shards for built in compile(pipe).tables) else 1
    return [x for start in spread(range(0, len(pipe), run), FEW // run) for x in range(len(pipe))[start : start + run]]


def _few(table: Table, count: int = FEW, also: Collection[int] = ()) -> Table:
    mask = np.zeros(len(table), bool)
    mask[[*spread(range(len(table)), count), *(row for row in also if row < len(table))]] = True
    return table.keep(mask)


def _split_rows(table: Table) -> dict[str, int]:
    """Return a row of each split that the table names."""
    if isinstance(table.data, ShardRows):
        rows, names = table.data.edges[:-1].tolist(), splits_of_files(table.data.shards, are_shards=True)
    else:
        rows, names = spread(range(len(table)), LARGE), named_splits(_few(table, LARGE)).to_pylist()
    return {name: row for name, row in zip(names, rows, strict=True) if name}


class _FirstFiles(TableContext):
    """Finds only the first two files, and the first of each split."""

    def find(self, root: str, patterns: str | Sequence[str], recursive: bool = True, unique: bool = True) -> list[str]:
        found = super().find(root, patterns, recursive, unique)
        return sorted({*found[:2], *dict(zip(splits_of_files(found, True)[::-1], found[::-1], strict=True)).values()})


@dataclass(frozen=True)
class _LimitedSource(Source):
    """Wraps a source, and falls back to its first files if it opens too many."""

    source: Source
    access: Access
    trial: Trial
    wants_few: bool

    def table(self, context: TableContext) -> Table:
        context.stage = self.source.stage_name()
        try:
            with self.access.limited():
                table = self.source.table(context)
        except OpenLimitError:
            self.trial.is_cut = True
            context = _FirstFiles(**{x.name: getattr(context, x.name) for x in fields(context)})
            table = self.source.table(context)
        self.trial.count_dropped(context.dropped, len(table.settled()))
        if self.wants_few and len(table) > LARGE and not table.shards:
            table = _few(table, also=_split_rows(table).values())
        self.trial.splits |= _split_rows(table) if len(table) else {}
        return table

    def first_stages(self) -> Sequence[RowsStage]:
        return self.source.first_stages()


@dataclass(frozen=True)
class _LimitedStage(TableStage):
    """Wraps a table stage, and falls back to a few rows if it opens too many files."""

    stage: TableStage
    access: Access
    trial: Trial

    def declare(self) -> Declaration:
        return self.stage.declare()

    @property
    def adds_columns_only(self) -> bool:  # type: ignore[override]
        return self.stage.adds_columns_only

    def ignored_files(self) -> PathPatterns | None:
        return self.stage.ignored_files()

    def apply(self, table: Table, context: TableContext) -> Table:
        context.stage = self.stage.stage_name()
        if len(table) > LARGE and not self.ignored_files() and not self._works_on(_few(table), context):
            raise SampleError(_MOSTLY_UNPAIRED)
        before = context.dropped
        try:
            with self.access.limited():
                result = self.stage.apply(table, context)
        except OpenLimitError:
            self.trial.is_cut, table = True, _few(table, also=self.trial.splits.values())
            result = self.stage.apply(table, context)
        self.trial.count_dropped(context.dropped - before, len(table) - (context.dropped - before))
        return result

    def _works_on(self, few: Table, context: TableContext) -> bool:
        """Try the stage on a few rows, so that a wrong guess fails at once and not after a million samples."""
        before = context.dropped
        with suppress(RecipeError):  # a join by line needs all rows
            self.stage.apply(few, context)
        dropped, context.dropped = context.dropped - before, before
        return dropped < len(few)
