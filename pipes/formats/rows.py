"""Reads a batch's rows from shards of any format: groups them by shard, and puts their values back in batch order."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch

from ..core.rows import ABSENT
from ..errors import SampleError
from ..tensors.columns import RowSelection, ShardRowsColumn
from ..tensors.ref import Ref
from ..tensors.tree import deep_copy

K = TypeVar("K")


class RowValues(list[Any]):
    """Holds a column's values for just the selected rows of a shard, for formats that store row after row."""


def select_rows(shards: Sequence[K], numbers: Sequence[Any]) -> dict[K, RowSelection]:
    """Group a batch by shard, given each sample's shard and row number."""
    selections: dict[K, RowSelection] = {shard: ([], []) for shard in dict.fromkeys(shards)}
    for place, shard in enumerate(shards):
        places, rows = selections[shard]
        places.append(place)
        rows.append(numbers[place])
    return selections


def gather_rows(
    selections: Mapping[K, RowSelection],
    batch_size: int,
    read: Callable[[K, list[int]], Iterable[Any]],
    tensors: Mapping[K, Any] | None = None,
) -> Sequence[Any]:
    """Return one field of a batch, from `read(shard, rows)` of each shard. Unselected samples get `ABSENT`.

    `tensors` has the field's whole column in each shard. If those are contiguous tensors with rows of one shape,
    `read` is not called, and the rows are later copied straight into the batch.
    """
    if tensors and (column := ShardRowsColumn.of(tensors, selections)) is not None and len(column) == batch_size:
        return column
    values = [ABSENT] * batch_size
    for shard, (places, rows) in selections.items():
        for place, value in zip(places, read(shard, rows), strict=True):
            values[place] = value
    return values


def take_rows(name: str, columns: Mapping[Any, Any], shard: Any, rows: list[int]) -> Iterable[Any]:
    """Return `rows` of the field `name` in one shard. `columns` has the field's tensor or list in each shard."""
    column = columns[shard]
    if isinstance(column, RowValues):
        return column
    if isinstance(column, Ref):
        return map(column.row_getter(), rows)
    if column is ABSENT:
        return [ABSENT] * len(rows)
    has_rows = isinstance(column, list) or (isinstance(column, torch.Tensor) and column.dim())
    for row in rows:
        if not has_rows or row >= len(column):
            raise SampleError(f"{name} has no row {row}. Name only what has rows in `keys`.", file=shard, kind="index")
    return [deep_copy(column[row]) for row in rows]


class LazyColumns(Mapping[str, list[Any]]):
    """Maps a shard's column names to the values of all rows, and reads a column only when it is looked up."""

    def __init__(self, names: Sequence[str], read: Callable[[str], list[Any]]) -> None:
        self._names, self._read = names, read

    def __getitem__(self, name: str) -> list[Any]:
        return self._read(name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)
