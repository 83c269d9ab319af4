"""Columns that make no object for each sample until a stage asks for one. With small rows, that is most of the cost."""

import math
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import Any

import torch

from ..errors import SampleError
from ..storage import File
from .finite import surely_finite
from .lazy import Lazy, Shape, fill
from .ref import Ref
from .scratch import BLOCK, bytes_of
from .timing import timed
from .tree import Group, tensors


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


def ranges_in(values: Sequence[Any]) -> Iterator[tuple[File, int, int]]:
    """What is still to be read of a column."""
    if isinstance(values, Column):
        yield from values.ranges()
    else:
        yield from (span for value in values for _, x in tensors(value) if isinstance(x, Lazy) for span in x.ranges())


@dataclass(eq=False)
class Nested(Column):
    """Columns side by side. Each sample is a dict with the `keys`, or else a tuple or a `Group`."""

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


RowSelection = tuple[list[int], list[int]]  # places in the batch, and the rows that go there


@dataclass(eq=False)
class ShardRowsColumn(Column):
    """Rows of contiguous tensors that agree in everything but their length."""

    shards: Sequence[tuple[Ref, RowSelection]]
    length: int
    shape: Shape
    dtype: torch.dtype
    stage: str | None
    checked: str | None = None  # as for a `Ref`

    @classmethod
    def of(cls, tensors: Mapping[Any, Any], picked: Mapping[Any, RowSelection]) -> "ShardRowsColumn | None":
        """None unless the shards, which both have as keys, are alike and have all the rows."""
        shards = [(tensors[shard], picks) for shard, picks in picked.items()]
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
        for ref, (places, rows) in self.shards:
            for place, row in zip(places, map(ref.row_taker(), rows), strict=True):
                items[place], row.stage, row.checked = row, self.stage, self.checked
        return items

    def ranges(self) -> Iterator[tuple[File, int, int]]:
        size = math.prod(self.shape) * self.dtype.itemsize
        return ((ref.file, ref.offset + row * size, size) for ref, (_, rows) in self.shards for row in rows if size)

    def _blocks(self, together: int) -> Mapping[int, Sequence[tuple[Ref, RowSelection]]]:
        """Divide the batch into blocks of `together` samples, and return the rows of each by its first place."""
        if together >= self.length:
            return {0: self.shards}
        blocks: dict[int, list[tuple[Ref, RowSelection]]] = defaultdict(list)
        for ref, (places, rows) in self.shards:
            end = 0
            for number, members in groupby(places, lambda place: place // together):
                start, end = end, end + len(list(members))
                blocks[number * together].append((ref, (places[start:end], rows[start:end])))
        return blocks

    def write(self, out: torch.Tensor) -> None:
        """As `fill` does."""
        if out.dtype != self.dtype or not out.numel():
            fill(self._items, out)
            return
        target, stage = bytes_of(out), self.stage
        size = len(target) // self.length
        together = self.length if self.checked is None else max(BLOCK * self.length // out.numel(), 1)
        try:
            with timed(stage):
                for start, shards in self._blocks(together).items():
                    for ref, (places, rows) in shards:
                        offsets = [ref.offset + row * size for row in rows]
                        ref.file.scatter(offsets, size, target, [place * size for place in places])
                    if self.checked is not None and not surely_finite(block := out[start : start + together]):
                        fill(self._items[start : start + together], block)  # which finds the fault and names it
        except SampleError as error:
            error.stage = error.stage or stage
            raise
