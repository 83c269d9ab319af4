"""A lazy tensor that refers to bytes in a file."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import lru_cache
from typing import Any

import torch
from typing_extensions import Self

from ..errors import SampleError
from ..storage import File
from .finite import check_field, copy_checked
from .lazy import Lazy, Shape
from .scratch import BLOCK, bytes_of, scratch

LARGE_BLOCK = 1 << 20  # elements; with smaller blocks, the calls cost more than the inner cache saves
MAX_GAP = 512  # reading a gap of this many bytes between two runs costs less than a second system call
MAX_EMPTY_ROWS = 1 << 16  # rows of an empty tensor that are allowed however small its file is


def check_empty_shape(shape: Shape, file_size: int) -> None:
    """Raise for an empty tensor whose other sizes are absurd, such as [10**12, 0] in a damaged header.

    It needs no bytes, so the file's size does not limit it, yet a loop over its rows would never end.
    """
    if 0 in shape:
        rows = math.prod(shape[: shape.index(0)])
        may_overflow = math.prod(size for size in shape if size) >= 1 << 48  # torch computes strides in 64 bits
        if rows > max(file_size, MAX_EMPTY_ROWS) or may_overflow:
            raise ValueError(f"the impossible shape {list(shape)} in {file_size:,} bytes")


@lru_cache(maxsize=1024)
def row_major(shape: Shape) -> Shape:
    return tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))


@lru_cache(maxsize=1024)
def _is_dense(shape: Shape, strides: Shape) -> bool:
    return all(n == 1 or a == b for n, a, b in zip(shape, strides, row_major(shape), strict=True))


@lru_cache(maxsize=64)
def _plan_reads(shape: Shape, file_strides: Shape, itemsize: int) -> tuple[list[int], int, Shape]:
    """Divide a strided tensor into reads of one length, each of which may include small gaps.

    Return each read's offset in bytes, their length in elements, and the tensor's strides once the reads lie end to
    end. For example, 3 columns of a [2, 1000] float32 matrix are two reads of 3 elements, at the offsets 0 and 4,000.
    """
    packed_strides, offsets, length = list(file_strides), [0], 1
    for dim in sorted(range(len(shape)), key=file_strides.__getitem__):  # the innermost first
        count, stride = shape[dim], file_strides[dim]
        if len(offsets) == 1 and (stride - length) * itemsize <= MAX_GAP:
            length += (count - 1) * stride
        elif count > 1:
            packed_strides[dim] = len(offsets) * length
            offsets = [offset + index * stride * itemsize for index in range(count) for offset in offsets]
    return offsets, length, tuple(packed_strides)


class Ref(Lazy):
    """A reference to little-endian elements that start at byte `offset`. `strides` count elements; None is row-major.

    The caller must check that it is inside the file. If `finite_field` holds a field's name, reading the tensor or any
    part of it raises for NaN and Inf.
    """

    __slots__ = ("file", "finite_field", "offset", "stage", "strides")

    def __init__(
        self,
        file: File,
        offset: int,
        dtype: torch.dtype,
        shape: Shape,
        strides: Shape | None = None,
        stage: str | None = None,
        finite_field: str | None = None,
    ) -> None:
        self.file = file
        self.offset = offset
        self.dtype = dtype
        self.shape = shape
        self.strides = strides
        self.stage = stage
        self.finite_field = finite_field

    def with_check(self, name: str | None) -> "Ref":
        return Ref(self.file, self.offset, self.dtype, self.shape, self.strides, self.stage, name)

    def family(self) -> Hashable:
        """Return what values must agree in to share one call of `write`."""
        return type(self), self.dtype, self.finite_field

    def restrided(self, skip: int, shape: Shape, strides: Shape) -> "Ref":
        """Return another view of the same data that starts `skip` elements later, like `torch.as_strided`."""
        offset = self.offset + skip * self.dtype.itemsize
        steps = None if _is_dense(shape, strides) else strides
        return Ref(self.file, offset, self.dtype, shape, steps, self.stage, self.finite_field)

    def steps(self) -> Shape:
        return self.strides or row_major(self.shape)

    def narrow(self, dim: int, start: int, length: int, step: int = 1) -> "Ref":
        shape, strides = list(self.shape), list(self.steps())
        skip = start * strides[dim]
        shape[dim], strides[dim] = length, strides[dim] * step
        return self.restrided(skip, tuple(shape), tuple(strides))

    def row_getter(self) -> Callable[[Any], "Ref"]:
        """Return a function that maps a row number to that row. It runs once per sample, so it must be cheap."""
        file, offset, dtype, stage, finite_field = self.file, self.offset, self.dtype, self.stage, self.finite_field
        count, shape = self.shape[0] if self.shape else 0, self.shape[1:]
        step = self.steps()[0] * dtype.itemsize if count else 0
        strides = None if self.strides is None else self.strides[1:]

        def take(row: Any) -> Ref:
            if type(row) is not int and str(row).isdecimal():  # a NumPy integer, or text from a CSV
                row = int(row)
            if type(row) is not int or not 0 <= row < count:
                cause = f"row {row!r} is out of range for a tensor of shape {list(self.shape)}. Correct the table."
                raise SampleError(cause, file=file.path, kind="index")
            return Ref(file, offset + row * step, dtype, shape, strides, stage, finite_field)

        return take

    def ranges(self) -> Iterator[tuple[File, int, int]]:
        if math.prod(self.shape):
            offsets, extent, _ = self._reads()
            for offset in offsets:
                yield self.file, offset, extent * self.dtype.itemsize

    @classmethod
    def write(cls, values: Sequence[Self], out: torch.Tensor) -> None:
        """Read `values`, which are not empty and have one shape and `family`, from their files into `out[i]`."""
        first = values[0]
        try:
            if any(value.strides for value in values):
                for value, target in zip(values, out, strict=True):
                    value.write_strided(target)
            elif first.dtype == out.dtype and first.finite_field is None:
                _read_dense(values, out)
            else:
                read = _read_small if math.prod(first.shape) <= BLOCK else _read_large
                read(values, out.view(len(values), -1))
        except SampleError as error:
            error.stage = error.stage or first.stage
            if error.kind == "not_finite" and first.finite_field is not None and len(values) == 1:
                try:  # the message should count all of the tensor, and not one block
                    check_field(first.with_check(None).tensor(), first.finite_field)
                except SampleError as whole:
                    error.cause = whole.cause
            raise

    def _reads(self) -> tuple[list[int], int, Shape]:
        starts, extent, strides = _plan_reads(self.shape, self.steps(), self.dtype.itemsize)
        return [self.offset + start for start in starts], extent, strides

    def write_strided(self, out: torch.Tensor) -> None:
        offsets, extent, strides = self._reads()
        length = extent * self.dtype.itemsize
        positions = range(0, len(offsets) * length, length)
        if self.dtype == out.dtype and _is_dense(self.shape, strides):
            self.file.scatter(offsets, length, bytes_of(out), positions)
            if self.finite_field is not None:
                check_field(out, self.finite_field)
            return
        with scratch((len(offsets) * extent,), self.dtype) as packed:
            self.file.scatter(offsets, length, bytes_of(packed), positions)
            copy_checked(packed.as_strided(self.shape, strides), out, self.finite_field)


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
    by_file: dict[File, tuple[list[int], list[int]]] = defaultdict(lambda: ([], []))
    for position, value in zip(range(0, len(target), length), values, strict=True):
        offsets, positions = by_file[value.file]
        offsets.append(value.offset)
        positions.append(position)
    for file, (offsets, positions) in by_file.items():
        file.scatter(offsets, length, target, positions)


def _read_small(values: Sequence[Ref], out: torch.Tensor) -> None:
    """Read as many values at a time as fit the CPU's cache, and cast and check them while they are there."""
    dtype, per_block = values[0].dtype, BLOCK // out.shape[1]
    with scratch((per_block, out.shape[1]), dtype) as buffer:
        for start in range(0, len(values), per_block):
            group, target = values[start : start + per_block], out[start : start + per_block]
            block = target if dtype == out.dtype else buffer[: len(group)]  # without a cast, nothing is copied
            _read_dense(group, block)
            copy_checked(block, target, values[0].finite_field)


def _read_large(values: Sequence[Ref], out: torch.Tensor) -> None:
    """Read each value in blocks that fit the CPU's outer cache, and cast and check them while they are there."""
    dtype, count = values[0].dtype, out.shape[1]
    with scratch((min(LARGE_BLOCK, count),), dtype) as buffer:
        buffer_bytes = bytes_of(buffer)
        for value, row in zip(values, out, strict=True):
            for start in range(0, count, LARGE_BLOCK):
                target = row if count <= LARGE_BLOCK else row[start : start + LARGE_BLOCK]
                length = min(LARGE_BLOCK, count - start)
                if dtype == out.dtype:  # without a cast, nothing is copied
                    block, block_bytes = target, bytes_of(target)
                else:
                    block = buffer if length == len(buffer) else buffer[:length]
                    block_bytes = buffer_bytes[: length * dtype.itemsize]
                value.file.read_into(value.offset + start * dtype.itemsize, block_bytes)
                copy_checked(block, target, value.finite_field)
