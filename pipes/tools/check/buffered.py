"""Buffers a sample's tensors in reused memory, so that a check reads each of them only once."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import cached_property

import torch

from ...storage import File
from ...tensors.computed import Affine, Constant, Converted
from ...tensors.lazy import Lazy, Tensorlike, fill
from ...tensors.ref import Ref
from ...tensors.scratch import bytes_of, scratch


class BufferedFile(File):
    """Holds a byte range of a file in memory, so that later stages still work on references as in a loader."""

    def __init__(self, path: str, start: int, values: torch.Tensor) -> None:
        super().__init__(path, start + values.nbytes, "")
        self.start, self.values, self._bytes = start, values, bytes_of(values)

    def read_into(self, offset: int, target: memoryview) -> None:
        target[:] = self._bytes[offset - self.start : offset - self.start + len(target)]

    @cached_property
    def bound(self) -> float:
        return _largest(self.values)


def buffered(refs: Sequence[Ref], memory: ExitStack) -> Iterator[tuple[Ref, Ref]]:
    """Yield each reference with its buffered copy. Overlapping views, such as chunks of one tensor, share one read."""
    ranges: list[tuple[int, int, list[Ref]]] = []
    for ref in sorted(refs, key=lambda ref: (id(ref.file), ref.offset)):
        (_, start, length), *more = ref.ranges()
        if more:
            yield ref, computed(ref, ref.file.path, memory)
        elif ranges and start < ranges[-1][1] and _aligned(ref, ranges[-1][2][0]):
            first, end, views = ranges.pop()
            ranges.append((first, max(end, start + length), [*views, ref]))
        else:
            ranges.append((start, start + length, [ref]))
    for start, end, views in ranges:
        file, dtype = views[0].file, views[0].dtype
        buffer = BufferedFile(file.path, start, memory.enter_context(scratch([(end - start) // dtype.itemsize], dtype)))
        file.read_into(start, bytes_of(buffer.values))
        yield from ((ref, Ref(buffer, ref.offset, dtype, ref.shape, ref.strides, ref.stage)) for ref in views)


def _aligned(ref: Ref, other: Ref) -> bool:
    return ref.file is other.file and ref.dtype == other.dtype and not (ref.offset - other.offset) % ref.dtype.itemsize


def computed(value: Lazy, path: str, memory: ExitStack) -> Ref:
    values = memory.enter_context(scratch(value.shape, value.dtype))
    fill([value], values[None])
    return Ref(BufferedFile(path, 0, values.view(-1)), 0, value.dtype, value.shape, None, value.stage)


def values_of(value: Tensorlike) -> torch.Tensor:
    """Return `value` as a tensor, without copying if it is buffered."""
    if isinstance(value, Ref) and isinstance(value.file, BufferedFile):
        skip = (value.offset - value.file.start) // value.dtype.itemsize
        return value.file.values[skip:].as_strided(value.shape, value.steps())
    return value.tensor() if isinstance(value, Lazy) else value.detach().cpu()


def surely_finite(value: Tensorlike, known: dict[int, float]) -> bool:
    """Return whether a bound proves `value` finite. Bounds pass through casts and scaling without computing them.

    `known` has the bounds of some values, by their id.
    """
    return not value.dtype.is_floating_point or not math.prod(value.shape) or math.isfinite(_bound(value, known))


def _bound(value: Tensorlike, known: dict[int, float]) -> float:
    if not value.dtype.is_floating_point:
        return 2.0 ** (8 * value.dtype.itemsize)
    if id(value) in known:
        bound = known[id(value)]
    elif isinstance(value, Ref) and isinstance(value.file, BufferedFile):
        bound = value.file.bound
    elif isinstance(value, Constant):
        bound = abs(value.value)
    elif isinstance(value, Converted):
        bound = _bound(value.source, known)
    elif isinstance(value, Affine):
        shift, divisor, factor = value.terms
        bound = _bound(value.source, known) + (0 if shift is None else _largest(shift))
        bound *= max(abs(factor), 1) * (1 if divisor is None else max(_largest(1 / divisor), 1))
    else:
        bound = known[id(value)] = _largest(values_of(value))
    return bound if bound < torch.finfo(value.dtype).max or not isinstance(value, Converted | Affine) else math.inf


def _largest(values: torch.Tensor) -> float:
    low, high = torch.aminmax(values.float() if values.itemsize == 1 else values)  # NaN makes both NaN
    return max(-float(low), float(high))
