"""Represents the rows of shards by their counts alone, until a stage needs a real column."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from ..order.hashing import Ints

TEXT = pa.large_string()


def shard_columns(names: Sequence[str], counts: Sequence[int]) -> tuple[pa.Array, pa.Array]:
    """Return each row's file name and row number, for files with `counts` rows. A row takes at most eight bytes."""
    codes = np.repeat(np.arange(len(names), dtype=np.int16 if len(names) < 1 << 15 else np.int32), counts)
    rows = np.empty(len(codes), np.int32 if max(counts, default=0) < 1 << 31 else np.int64)
    start = 0
    for count in counts:
        rows[start : start + count] = np.arange(count, dtype=rows.dtype)
        start += count
    return pa.DictionaryArray.from_arrays(codes, pa.array(names, TEXT)), pa.array(rows)


class ShardRows:
    """Acts as an Arrow table whose columns `names` hold each row's shard, and `numbers` its row number there."""

    def __init__(
        self, shards: Sequence[str], counts: Sequence[int], names: Sequence[str], numbers: Sequence[str]
    ) -> None:
        self.shards, self.names, self.numbers = shards, names, numbers
        self.edges: Ints = np.cumsum([0, *counts], dtype=np.int64)
        self.num_rows = int(self.edges[-1])
        self.column_names = [name for pair in zip(names, numbers, strict=True) for name in pair]

    def locate(self, rows: Ints) -> tuple[Ints, Ints]:
        """Return the shard number and the row number in that shard, for each of the table's `rows`."""
        shards = self.edges.searchsorted(rows, "right") - 1
        return shards, rows - self.edges[shards]

    def slice(self, start: int, count: int | None) -> "ShardRows":
        assert not start
        counts = np.diff(np.minimum(self.edges, self.num_rows if count is None else count)).tolist()
        return ShardRows(self.shards, counts, self.names, self.numbers)

    @cached_property
    def _table(self) -> pa.Table:
        shards, rows = shard_columns(self.shards, np.diff(self.edges).tolist())
        return pa.table({name: shards if name in self.names else rows for name in self.column_names})

    def __getitem__(self, name: str) -> pa.ChunkedArray:
        return self._table[name]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._table, name)
