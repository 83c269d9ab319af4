"""Defines the source for the items of a torch dataset."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa
from torch.utils.data import Dataset

from ...core.context import TableContext
from ...core.functions import call_each, import_object
from ...core.rows import Rows
from ...core.shards import shard_columns
from ...core.stage import Declaration, RowsStage, Source
from ...core.table import NAME, ROW, Table


@dataclass(frozen=True)
class FromDataset(Source):
    """Make one sample of each item of a map-style dataset or DataPipe that you already have.

        lp.from_dataset(range(100), to="number")

    Args:
        dataset: in YAML, the `module:name` of a dataset or of a function that returns one
        to: makes each sample `{to: item}`, not the item itself
        seeded: as for `map`

    The global generators are seeded for each item, so random transforms resume exactly. A generator or other state
    that the dataset keeps for itself does not.
    """

    dataset: Any = field(repr=False)
    to: str | None = None
    seeded: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.dataset, str):
            found = import_object(self.dataset)
            object.__setattr__(self, "dataset", found() if callable(found) else found)
        self.require(
            hasattr(self.dataset, "__len__") and not _is_iterable_dataset(self.dataset),
            "the dataset needs __len__ and __getitem__; an iterable one cannot resume without rereading",
        )

    def table(self, context: TableContext) -> Table:
        names, rows = shard_columns(["dataset"], [len(self.dataset)])
        return Table(pa.table({NAME: names, ROW: rows, "index": rows}), type(self.dataset).__name__)

    def first_stages(self) -> Sequence[RowsStage]:
        return [GetItem(self.dataset, self.to, self.seeded)]


def _is_iterable_dataset(dataset: Any) -> bool:
    return getattr(type(dataset), "__getitem__", None) in (None, Dataset.__getitem__)


@dataclass(frozen=True)
class GetItem(RowsStage):
    """Fetches the dataset's item for each sample."""

    dataset: Any = field(repr=False)
    to: str | None
    seeded: bool

    def is_random(self) -> bool:
        return self.seeded

    def declare(self) -> Declaration:
        return Declaration(["index"], writes_more=True, needs_values=True, loads=True)

    def run(self, rows: Rows) -> None:
        items = call_each(lambda index: self.dataset[index], rows.columns.pop("index"), rows, self.seeded)
        if self.to is not None:
            rows[self.to] = items
        elif all(isinstance(item, Mapping) for item in items):
            rows.update([dict(item) for item in items])
        else:
            rows.replace(items)
