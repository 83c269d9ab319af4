"""Columns that create an object for each sample only on demand. With small rows, those objects are most of the cost."""

import math
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch

from ..errors import SampleError
from ..storage import File
from .finite import surely_finite
from .lazy import Lazy, Shape, fill
from .ref import Ref
from .scratch import bytes_of
from .timing import timed
from .tree import Group, tensors

# Tiny rows that lie close together, such as labels, are picked from one longer read if that costs less.
_TINY = 64  # bytes
_CALL_BYTES = 4096  # as many are copied in the time of one system call
_PICKING_CALLS = 8  # the picking takes as long as this many calls


class Column(Sequence[Any]):
    @abstractmethod
    def _expand(self) -> list[Any]: ...

    @cached_property
    def _items(self) -> list[Any]:
        return self._expand()

    def ranges(self) -> Iterator[tuple[File, int, int]]:
        return ranges_in(self._items)

    def __getitem__(self, index: Any) -> Any:
        return self._items[index]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._items)


@dataclass(eq=False)
class FailedColumn(Column):
    """Stands for a column that could not be read. It raises when it is used, so a pipe that drops it is unaffected."""

    error: SampleError
    length: int

    def __len__(self) -> int:
        return self.length

    def _expand(self) -> list[Any]:
        raise self.error


def ranges_in(values: Sequence[Any]) -> Iterator[tuple[File, int, int]]:
    """Yield the (file, offset, length) ranges of a column that are still unread."""
    if isinstance(values, Column):
        yield from values.ranges()
    else:
        yield from (span for value in values for _, x in tensors(value) if isinstance(x, Lazy) for span in x.ranges())


@dataclass(eq=False)
class Nested(Column):
    """A column that zips other columns. Each sample is a dict with `keys`, a tuple or a `Group`."""

    parts: Sequence[Sequence[Any]]
    length: int
    form: type[tuple[Any, ...]] | type[Group] | type[dict[Any, Any]]
    keys: Sequence[Any]

    def __len__(self) -> int:
        return self.length

    def ranges(self) -> Iterator[tuple[File, int, int]]:
        return (span for part in self.parts for span in ranges_in(part))

    def _expand(self) -> list[Any]:
        zipped = zip(*self.parts, strict=True) if self.parts else [()] * self.length
        if self.form is dict:
            return [dict(zip(self.keys, values, strict=True)) for values in zipped]
        return list(map(self.form, zipped))


RowSelection = tuple[list[int], list[int]]  # positions in the batch, and the rows that go there


@dataclass(eq=False)
class ShardRowsColumn(Column):
    """A column of rows taken from contiguous tensors that differ only in their first dimension."""

    shards: Sequence[tuple[Ref, RowSelection]]
    length: int
    shape: Shape
    dtype: torch.dtype
    stage: str | None
    finite_field: str | None = None  # see `Ref.finite_field`

    @classmethod
    def of(cls, tensors: Mapping[Any, Any], picked: Mapping[Any, RowSelection]) -> "ShardRowsColumn | None":
        """Return the column, or None if the shards differ or lack a row. Both mappings are keyed by shard."""
        shards = [(tensors[shard], selection) for shard, selection in picked.items()]
        first = shards[0][0]
        for ref, (_, rows) in shards:
            if type(ref) is not Ref or ref.strides or not ref.shape or not 0 <= min(rows) <= max(rows) < ref.shape[0]:
                return None
            if ref.dtype != first.dtype or ref.shape[1:] != first.shape[1:]:
                return None
        return cls(shards, sum(len(rows) for _, rows in picked.values()), first.shape[1:], first.dtype, first.stage)

    def __len__(self) -> int:
        return self.length

    def _expand(self) -> list[Any]:
        items: list[Any] = [None] * self.length
        for ref, (positions, rows) in self.shards:
            for position, row in zip(positions, map(ref.row_getter(), rows), strict=True):
                items[position], row.stage, row.finite_field = row, self.stage, self.finite_field
        return items

    def ranges(self) -> Iterator[tuple[File, int, int]]:
        size = math.prod(self.shape) * self.dtype.itemsize
        return ((ref.file, ref.offset + row * size, size) for ref, (_, rows) in self.shards for row in rows if size)

    def write(self, out: torch.Tensor) -> None:
        """Write each row to `out[i]`, as `fill` does."""
        if out.dtype != self.dtype or not out.numel():
            fill(self._items, out)
            return
        target, stage = bytes_of(out), self.stage
        size = len(target) // self.length
        try:
            with timed(stage):
                for ref, (positions, rows) in self.shards:
                    first, length = min(rows), (max(rows) - min(rows) + 1) * size
                    if size <= _TINY and length <= _CALL_BYTES * (len(rows) - _PICKING_CALLS) and not ref.file.remote:
                        span = np.frombuffer(ref.file.read(ref.offset + first * size, length), f"V{size}")
                        np.frombuffer(target, span.dtype)[positions] = span[np.subtract(rows, first)]
                    else:
                        offsets = [ref.offset + row * size for row in rows]
                        ref.file.scatter(offsets, size, target, [position * size for position in positions])
                if self.finite_field is not None and not surely_finite(out):
                    fill(self._items, out)  # raises, and names the bad row
        except SampleError as error:
            error.stage = error.stage or stage
            raise
