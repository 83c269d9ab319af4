"""Sources with one sample a file, or a dataset's item."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa
from torch.utils.data import Dataset

from ...core.arguments import as_list
from ...core.context import TableContext
from ...core.importing import import_object
from ...core.listing import find_some
from ...core.rows import Rows
from ...core.stage import Fields, RowsStage, Source
from ...core.table import NAME, ROW, TEXT, Table, shard_columns
from ...errors import RecipeError
from ...storage import paths


@dataclass(frozen=True)
class ListFiles(Source):
    """One sample for each file under `root` that matches `pattern`, sorted, with its path in `to`.

    A pattern without a slash is for file names, at any depth unless `recursive` is false. One with a slash is
    for the path below `root`, where `**` is any folders. Hidden files and folders are skipped; links are
    followed.
    """

    root: paths.PathLike
    pattern: Fields = "*"
    to: str = "path"
    recursive: bool = True

    def table(self, context: TableContext) -> Table:
        root, patterns = paths.normalize(self.root), as_list(self.pattern)
        try:
            names = pa.array(find_some(context.storage, root, patterns, self.recursive), TEXT)
        except UnicodeEncodeError as error:
            raise RecipeError(f"{root}: the name {error.object!a} is not UTF-8. Rename the file.") from None
        endings = [re.split(r"[*?\]/]", pattern)[-1] for pattern in patterns]
        return Table(pa.table({NAME: names, self.to: names}), root, {self.to: root}, {self.to: endings})


@dataclass(frozen=True)
class FromDataset(Source):
    """One sample for each item of a map-style dataset or DataPipe: the item itself, or `{to: item}`.

    In YAML, `dataset` is the `module:name` of a dataset or of a function that returns one. Resuming is exact
    as long as the dataset gives the same item for the same index.
    """

    dataset: Any = field(repr=False)
    to: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.dataset, str):
            found = import_object(self.dataset)
            vars(self)["dataset"] = found() if callable(found) else found
        self.require(
            hasattr(self.dataset, "__len__") and not _is_iterable_dataset(self.dataset),
            "the dataset needs __len__ and __getitem__; an iterable one cannot resume without rereading",
        )

    def table(self, context: TableContext) -> Table:
        names, rows = shard_columns(["dataset"], [len(self.dataset)])
        return Table(pa.table({NAME: names, ROW: rows, "index": rows}), type(self.dataset).__name__)

    def first_stages(self) -> Sequence[RowsStage]:
        return [GetItem(self.dataset, self.to)]


def _is_iterable_dataset(dataset: Any) -> bool:
    return getattr(type(dataset), "__getitem__", None) in (None, Dataset.__getitem__)


@dataclass(frozen=True)
class GetItem(RowsStage):
    dataset: Any = field(repr=False)
    to: str | None

    def run(self, rows: Rows) -> None:
        items = [self.dataset[index] for index in rows.columns.pop("index")]
        if self.to is not None:
            rows[self.to] = items
        elif all(isinstance(item, Mapping) for item in items):
            rows.update([dict(item) for item in items])
        else:
            rows.replace(items)
