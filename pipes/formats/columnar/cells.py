"""Reads one cell of an uncompressed Arrow array, and leaves its tensors and bytes unread.

Finding a cell takes a few small reads, each of which depends on the last. So the readers are generators that yield
the range which they need, and `together` reads for a whole batch in rounds: a remote file then waits once per round.
"""

import math
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
import torch

from ...core.cells import python_values
from ...core.rows import ABSENT
from ...errors import SampleError
from ...storage import File, Storage
from ...tensors.ref import Ref, row_major
from ..mds import RawBytes
from .ipc import BufferSpan
from .types import NUMBERS, TEXTS, declared_layout, is_binary, is_list, is_record_of, storage_of, tensor_dtype

T = TypeVar("T")
Reading = Generator[tuple[File, int, int], bytes, T]

ROW_COST = 32 << 10  # checking this many bytes of offsets costs about as much as finding one row
MAX_CHECKED = 4 << 20  # bytes of offsets that are checked at once


class Picture(NamedTuple):
    """Holds a file's bytes or its path, which is how `datasets` stores an image."""

    data: RawBytes | None
    path: str | None


def together(storage: Storage, readings: Sequence[Reading[Any]]) -> list[Any]:
    """Run the readers in rounds, and return their results. An `ABSENT` entry stays as it is."""
    results: list[Any] = [ABSENT] * len(readings)
    answers: dict[int, Any] = {place: None for place, reading in enumerate(readings) if reading is not ABSENT}
    while answers:
        asked = {}
        for place, answer in answers.items():
            try:
                asked[place] = readings[place].send(answer)
            except StopIteration as end:
                results[place] = end.value
        with storage.prefetch(asked.values()):
            answers = {place: file.read(offset, length) for place, (file, offset, length) in asked.items()}
    return results


@dataclass(eq=False)
class Array:
    """Locates one array of a record batch. Its first buffer marks the nulls, and its last holds the values."""

    file: File
    column: str
    field: pa.Field
    length: int
    nulls: int
    buffers: Sequence[BufferSpan]
    children: Sequence["Array"]
    whole: Ref | None = None  # all rows as one tensor, once they are known to have one shape
    _cost_so_far: float = 0

    def spans(self) -> Iterator[BufferSpan]:
        yield from self.buffers
        for child in self.children:
            yield from child.spans()

    @cached_property
    def _kind(self) -> pa.DataType:
        return storage_of(self.field.type)

    @cached_property
    def _dtype(self) -> torch.dtype | None:
        return tensor_dtype(self._kind)

    @cached_property
    def _layout(self) -> tuple[list[int] | None, list[int] | None]:
        return declared_layout(self.field)

    @cached_property
    def _step(self) -> int | np.dtype[Any]:
        """Return the fixed length of the items, or the dtype of their offsets if the length varies."""
        if pa.types.is_fixed_size_list(self._kind) or pa.types.is_fixed_size_binary(self._kind):
            return int(self._kind.list_size if self.children else self._kind.byte_width)
        return np.dtype("<i8" if str(self._kind).startswith("large") else "<i4")

    def cell(self, row: int, is_needed: bool = True) -> Reading[Any]:
        """Read one row. If it `is_needed`, raise for a null tensor, bytes value or picture."""
        kind = self._kind
        if pa.types.is_null(kind) or (self.nulls and not (yield from self._bits(0, row, 1))[0]):
            if is_needed and kind not in NUMBERS and kind not in TEXTS:
                cause = f"its {self.column!r} is null. Fill it in, or leave the sample out."
                raise SampleError(cause, file=self.file.path, kind="missing")
            return None
        if self._dtype is not None:
            tensor = yield from self._tensor(row, 1)
            yield from self._detect_whole()
            return self._arranged(tensor, self._layout[0] if len(tensor.shape) == 1 else None)
        if kind in NUMBERS:
            return (yield from values_of((yield from self._numbers(row, (1,)))))[0]
        if pa.types.is_struct(kind):
            record = {}
            for child in self.children:
                record[child.field.name] = yield from child.cell(row, False)
            if is_record_of(kind, "data", "shape") and all(child._dtype for child in self.children):  # noqa: SLF001
                return self._arranged(record["data"], (yield from values_of(record["shape"])))
            is_file = is_record_of(kind, "bytes", "path") and isinstance(record["bytes"], RawBytes | None)
            return Picture(record["bytes"], record["path"]) if is_file else record
        if pa.types.is_temporal(kind) or pa.types.is_decimal(kind):
            data = yield self._span(1, row * kind.byte_width, kind.byte_width)
            return python_values(self.column, pa.Array.from_buffers(kind, 1, [None, pa.py_buffer(data)]))[0]
        if not (is_list(kind) or pa.types.is_map(kind) or is_binary(kind) or kind in TEXTS):
            cause = f"its {self.column!r} holds {kind}, which cannot be loaded. Name it in the source's `columns`."
            raise SampleError(cause, file=self.file.path, kind="dtype")
        start, count = yield from self._items(row, 1)
        if self.children:
            items = []
            for item in range(start, start + count):
                items.append((yield from self.children[0].cell(item, False)))
            return [list(entry.values()) for entry in items] if pa.types.is_map(kind) else items
        _, offset, _ = span = self._span(-1, start, count)
        if kind not in TEXTS:
            return RawBytes(self.file, offset, torch.uint8, (count,))
        try:
            return (yield span).decode() if count else ""
        except UnicodeError:
            cause = f"its {self.column!r} has text that is not UTF-8. Correct it, or leave that column out."
            raise SampleError(cause, file=self.file.path, kind="dtype") from None

    def _tensor(self, start: int, count: int) -> Reading[Ref | torch.Tensor]:
        """Return the tensor in row `start`, after checking that `count` rows from there have the same shape."""
        array, shape = self, list[int]()
        while True:
            if array is not self and array.nulls and not (yield from array._bits(0, start, count)).all():
                cause = f"its {self.column!r} has nulls inside, which a tensor cannot hold. Fill them in."
                raise SampleError(cause, file=self.file.path, kind="dtype")
            if not array.children:
                return (yield from array._numbers(start, tuple(shape)))
            start, each = yield from array._items(start, count)
            shape.append(each)
            array, count = array.children[0], count * each

    def _detect_whole(self) -> Reading[None]:
        """Set `whole` if all rows have one shape. This is checked once row lookups have cost as much as the check."""
        self._cost_so_far += ROW_COST
        if self._offsets_size <= self._cost_so_far and self._offsets_size <= MAX_CHECKED and not self.nulls:
            self._cost_so_far = -math.inf
            try:
                first = yield from self._tensor(0, self.length)
                first = self._arranged(first, self._layout[0] if len(first.shape) == 1 else None)
            except SampleError:
                return
            if isinstance(first, Ref) and not first.strides:
                *_, values = self.spans()
                shape = self.length, *first.shape
                if first.offset + math.prod(shape) * first.dtype.itemsize <= sum(values):
                    self.whole = Ref(self.file, first.offset, first.dtype, shape)

    @cached_property
    def _offsets_size(self) -> int:
        return sum(length for _, length in list(self.spans())[:-1])

    def _items(self, start: int, count: int) -> Reading[tuple[int, int]]:
        """Return where the items of `count` lists start, and their common length."""
        step = self._step
        if start + count > self.length:
            raise self._damaged("a list reaches beyond its values")
        if isinstance(step, int):
            return start * step, step
        if not count:
            return 0, 0
        data = yield self._span(1, start * step.itemsize, (count + 1) * step.itemsize)
        first, second = np.frombuffer(data, step, 2).tolist()
        if not 0 <= first <= second:
            raise self._damaged("its offsets decrease")
        if count > 1 and (np.diff(np.frombuffer(data, step)) != second - first).any():
            cause = f"its {self.column!r} holds lists of unequal lengths, which cannot form a tensor. Pad them."
            raise SampleError(cause, file=self.file.path, kind="shape")
        return first, second - first

    def _numbers(self, start: int, shape: tuple[int, ...]) -> Reading[Ref | torch.Tensor]:
        dtype, count = NUMBERS[self._kind], math.prod(shape)
        if start + count > self.length:
            raise self._damaged("a list reaches beyond its values")
        if dtype is torch.bool:
            return torch.from_numpy((yield from self._bits(1, start, count))).view(shape)
        return Ref(self.file, self._span(1, start * dtype.itemsize, count * dtype.itemsize)[1], dtype, shape)

    def _bits(self, buffer: int, start: int, count: int) -> Reading[np.ndarray[Any, Any]]:
        data = (yield self._span(buffer, start // 8, (start + count + 7) // 8 - start // 8)) if count else b""
        return np.unpackbits(np.frombuffer(data, np.uint8), bitorder="little")[start % 8 :][:count].astype(bool)

    def _span(self, buffer: int, start: int, length: int) -> tuple[File, int, int]:
        offset, size = self.buffers[buffer]
        if start + length > size:
            raise self._damaged("a cell reaches beyond its buffer")
        return self.file, offset + start, length

    def _arranged(self, flat: Any, shape: list[int] | None) -> Any:
        """Reshape and permute a flat tensor as its extension type declares."""
        if shape is None:
            return flat
        order = self._layout[1] or list(range(len(shape)))
        fits = flat is not None and min(shape, default=0) >= 0 and math.prod(shape) == math.prod(flat.shape)
        if not fits or sorted(order) != list(range(len(shape))):
            raise self._damaged(f"its values do not fit the shape {shape}")
        if isinstance(flat, torch.Tensor):
            return flat.view(shape).permute(order)
        steps = row_major(tuple(shape))
        return flat.restrided(0, tuple(shape[dim] for dim in order), tuple(steps[dim] for dim in order))

    def _damaged(self, why: str) -> SampleError:
        return self.file.bad(f"the column {self.column!r} is damaged: {why}. Copy or write the file again.")


def values_of(value: Any) -> Reading[Any]:
    """Read a small tensor as a flat list, and return any other value unchanged."""
    if isinstance(value, Ref):
        size = math.prod(value.shape) * value.dtype.itemsize
        data = (yield value.file, value.offset, size) if size else b""
        return np.frombuffer(data, str(value.dtype).removeprefix("torch.")).tolist()
    return value.flatten().tolist() if isinstance(value, torch.Tensor) else value
