"""A lazy tensor that refers to bytes in a file."""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import lru_cache
from itertools import takewhile
from typing import Any

import torch
from typing_extensions import Self

from ..errors import SampleError
from ..storage import File
from .finite import check_field, copy_checked
from .lazy import Lazy, Shape
from .scratch import BLOCK, bytes_of, scratch

MAX_GAP = 512  # reading a gap of this many bytes between two runs costs less than a second system call
MAX_EMPTY_ROWS = 1 << 16  # rows of an empty tensor that are allowed however small its file is


def check_shape(shape: Shape, size: int) -> None:
    """Raise if the shape of an empty tensor is implausible. It needs no bytes, so no other check limits it."""
    if 0 in shape:
        rows = math.prod(takewhile(bool, shape))
        if rows > max(size, MAX_EMPTY_ROWS) or math.prod(filter(None, shape)) >= 1 << 48:
            raise ValueError(f"the impossible shape {list(shape)} in {size:,} bytes")


@lru_cache(maxsize=1024)
def row_major(shape: Shape) -> Shape:
    return tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))


@lru_cache(maxsize=1024)
def _is_dense(shape: Shape, strides: Shape) -> bool:
    return all(n == 1 or a == b for n, a, b in zip(shape, strides, row_major(shape), strict=True))


@lru_cache(maxsize=64)
def _runs(shape: Shape, steps: Shape, size: int) -> tuple[list[int], int, Shape]:
    """Return the start of each contiguous run of bytes, its length in elements, and the strides of the packed runs."""
    strides, starts, extent = list(steps), [0], 1
    for dim in sorted(range(len(steps)), key=steps.__getitem__):
        count, stride = shape[dim], steps[dim]
        if len(starts) == 1 and (stride - extent) * size <= MAX_GAP:
            extent += (count - 1) * stride
        elif count > 1:
            strides[dim] = len(starts) * extent
            starts = [start + index * stride * size for index in range(count) for start in starts]
    return starts, extent, tuple(strides)


class Ref(Lazy):
    """A reference to little-endian elements that start at byte `offset`. `strides` count elements; None is row-major.

    The caller must check that it is inside the file. If `checked` holds a field's name, reading the tensor or any part
    of it raises for NaN and Inf.
    """

    __slots__ = ("checked", "file", "offset", "stage", "strides")

    def __init__(
        self,
        file: File,
        offset: int,
        dtype: torch.dtype,
        shape: Shape,
        strides: Shape | None = None,
        stage: str | None = None,
        checked: str | None = None,
    ) -> None:
        self.file = file
        self.offset = offset
        self.dtype = dtype
        self.shape = shape
        self.strides = strides
        self.stage = stage
        self.checked = checked

    def with_check(self, name: str | None) -> "Ref":
        return Ref(self.file, self.offset, self.dtype, self.shape, self.strides, self.stage, name)

    def family(self) -> Hashable:
        return type(self), self.dtype, self.checked

    def restrided(self, skip: int, shape: Shape, strides: Shape) -> "Ref":
        """Return another view of the same data that starts `skip` elements later, like `torch.as_strided`."""
        offset = self.offset + skip * self.dtype.itemsize
        steps = None if _is_dense(shape, strides) else strides
        return Ref(self.file, offset, self.dtype, shape, steps, self.stage, self.checked)

    def steps(self) -> Shape:
        return self.strides or row_major(self.shape)

    def narrow(self, dim: int, start: int, length: int, step: int = 1) -> "Ref":
        shape, strides = list(self.shape), list(self.steps())
        skip = start * strides[dim]
        shape[dim], strides[dim] = length, strides[dim] * step
        return self.restrided(skip, tuple(shape), tuple(strides))

    def row_getter(self) -> Callable[[Any], "Ref"]:
        """Return a function that maps a row number to that row. It runs once per sample, so it must be cheap."""
        file, offset, dtype, stage, checked = self.file, self.offset, self.dtype, self.stage, self.checked
        count, shape = self.shape[0] if self.shape else 0, self.shape[1:]
        step = self.steps()[0] * dtype.itemsize if count else 0
        strides = self.strides and self.strides[1:]

        def take(row: Any) -> Ref:
            if type(row) is not int and str(row).isdecimal():  # from a CSV
                row = int(row)
            if type(row) is not int or not 0 <= row < count:
                cause = f"row {row!r} is out of range for a tensor of shape {list(self.shape)}. Correct the table."
                raise SampleError(cause, file=file.path, kind="index")
            return Ref(file, offset + row * step, dtype, shape, strides, stage, checked)

        return take

    def ranges(self) -> Iterator[tuple[File, int, int]]:
        if math.prod(self.shape):
            offsets, extent, _ = self._runs()
            for offset in offsets:
                yield self.file, offset, extent * self.dtype.itemsize

    @classmethod
    def write(cls, values: Sequence[Self], out: torch.Tensor) -> None:
        first = values[0]
        try:
            if any(value.strides for value in values):
                for value, target in zip(values, out, strict=True):
                    value.write_strided(target)
            elif first.dtype == out.dtype and first.checked is None:
                _read_dense(values, out)
            else:
                _read_in_blocks(values, out.view(len(values), -1))
        except SampleError as error:
            error.stage = error.stage or first.stage
            if error.kind == "not_finite" and first.checked is not None and len(values) == 1:
                try:  # the message should count all of the tensor, and not one block
                    check_field(first.with_check(None).tensor(), first.checked)
                except SampleError as whole:
                    error.cause = whole.cause
            raise

    def _runs(self) -> tuple[list[int], int, Shape]:
        starts, extent, strides = _runs(self.shape, self.steps(), self.dtype.itemsize)
        return [self.offset + start for start in starts], extent, strides

    def write_strided(self, out: torch.Tensor) -> None:
        offsets, extent, strides = self._runs()
        length = extent * self.dtype.itemsize
        positions = range(0, len(offsets) * length, length)
        if self.dtype == out.dtype and _is_dense(self.shape, strides):
            self.file.scatter(offsets, length, bytes_of(out), positions)
            if self.checked is not None:
                check_field(out, self.checked)
            return
        with scratch((len(offsets) * extent,), self.dtype) as packed:
            self.file.scatter(offsets, length, bytes_of(packed), positions)
            copy_checked(packed.as_strided(self.shape, strides), out, self.checked)


class Unreadable(Ref):
    """A tensor that raises with `cause` once its values are needed. Until then it acts as one repeated byte."""

    __slots__ = ("cause",)
    is_readable = False

    def __init__(self, file: File, shape: Shape, cause: str, stage: str | None = None) -> None:
        super().__init__(file, 0, torch.uint8, shape, (0,) * len(shape), stage)
        self.cause = cause

    def restrided(self, skip: int, shape: Shape, strides: Shape) -> Ref:
        return Unreadable(self.file, shape, self.cause, self.stage)

    def row_getter(self) -> Callable[[Any], Ref]:
        return lambda row: self.restrided(0, self.shape[1:], ())

    @classmethod
    def write(cls, values: Sequence[Self], out: torch.Tensor) -> None:
        raise SampleError(values[0].cause, file=values[0].file.path, kind="dtype", stage=values[0].stage)


def _read_dense(values: Sequence[Ref], out: torch.Tensor) -> None:
    target = bytes_of(out)
    length = len(target) // len(values)
    by_file: dict[File, tuple[list[int], list[int]]] = {}
    for position, value in zip(range(0, len(target), length), values, strict=True):
        offsets, positions = by_file.get(value.file) or by_file.setdefault(value.file, ([], []))
        offsets.append(value.offset)
        positions.append(position)
    for file, (offsets, positions) in by_file.items():
        file.scatter(offsets, length, target, positions)


def _read_in_blocks(values: Sequence[Ref], out: torch.Tensor) -> None:
    """Cast and check each block while it is in the cache: several small values at once, or a large one in pieces."""
    dtype, checked, count = values[0].dtype, values[0].checked, out.shape[1]
    per_block, piece = max(BLOCK // count, 1), min(BLOCK, count)
    in_place = dtype == out.dtype  # copying a tensor to itself costs nothing
    with scratch((per_block, piece), dtype) as buffer:
        if piece == count:
            for start in range(0, len(values), per_block):
                group, part = values[start : start + per_block], out[start : start + per_block]
                block = part if in_place else buffer[: len(group)]
                _read_dense(group, block)
                copy_checked(block, part, checked)
            return
        whole, memory = buffer[0], bytes_of(buffer)
        for value, row in zip(values, out, strict=True):
            for start, part in zip(range(0, count, piece), row.split(piece), strict=True):
                length = min(piece, count - start)
                target = bytes_of(part) if in_place else memory[: length * dtype.itemsize]
                value.file.read_into(value.offset + start * dtype.itemsize, target)
                copy_checked(part if in_place else whole if length == piece else whole[:length], part, checked)
