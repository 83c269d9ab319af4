"""Lazy tensors that are computed in float32, block by block, as they are written into the batch."""

import math
from collections.abc import Hashable, Iterator, Sequence
from contextlib import nullcontext
from typing import TypeVar

import torch
from typing_extensions import Self

from ..errors import SampleError
from ..storage import File
from .finite import check_field, copy_checked, surely_finite, to_checked
from .lazy import Lazy, Shape, Tensorlike, fill, narrow
from .ref import Ref
from .scratch import BLOCK, scratch

T = TypeVar("T")


class Constant(Lazy):
    __slots__ = ("value",)
    stage = "dropout"

    def __init__(self, value: float, shape: Shape, dtype: torch.dtype) -> None:
        self.value, self.shape, self.dtype = value, shape, dtype

    def family(self) -> Hashable:
        return Constant, self.dtype, self.value

    @classmethod
    def write(cls, values: Sequence[Self], out: torch.Tensor) -> None:
        out.copy_(to_checked(values[0].scalar(), out.dtype))

    def scalar(self) -> torch.Tensor:
        return torch.tensor(self.value, dtype=torch.float64, device="cpu").to(self.dtype)

    def fits(self) -> bool:
        """Tell whether the dtype can hold the value. A float may be rounded, but an integer or a bool may not."""
        return self.dtype.is_floating_point or self.scalar().item() == self.value


class Converted(Lazy):
    __slots__ = ("source",)
    stage = "cast"

    def __init__(self, source: Tensorlike, dtype: torch.dtype) -> None:
        self.source, self.shape, self.dtype = source, tuple(source.shape), dtype

    def ranges(self) -> Iterator[tuple[File, int, int]]:
        return _ranges(self.source)

    @classmethod
    def write(cls, values: Sequence[Self], out: torch.Tensor) -> None:
        sources = [value.source for value in values]
        if out.dtype == values[0].dtype:
            fill(sources, out)
            return
        for group, target in _groups(sources, out):
            with scratch(target.shape, values[0].dtype) as block:
                fill(group, block)
                copy_checked(block, target)


class Replacement(Converted):
    """A given tensor that replaces a sample's value. Each sample gets a copy."""

    __slots__ = ()
    stage = "dropout"


class Checked(Converted):
    """A lazy tensor that is tested for NaN and Inf as it is written. A `Ref` has a faster test built in."""

    __slots__ = ("name", "stage")

    def __init__(self, source: Lazy, name: str, stage: str) -> None:
        super().__init__(source, source.dtype)
        self.name, self.stage = name, stage

    def family(self) -> Hashable:
        return Checked, self.dtype, self.name

    @classmethod
    def write(cls, values: Sequence[Self], out: torch.Tensor) -> None:
        for group, target in _groups(values, out):
            fill([value.source for value in group], target)
            try:
                for value in () if surely_finite(target) else group:  # a cast may have added or hidden an Inf
                    check_field(Converted(value.source, value.dtype).tensor(), value.name)
            except SampleError as error:
                error.stage = values[0].stage
                raise


class Affine(Lazy):
    """The lazy value (source - shift) / divisor * factor. The float32 terms broadcast to the source's shape."""

    __slots__ = ("source", "terms")
    stage = "normalize"
    Terms = tuple[torch.Tensor | None, torch.Tensor | None, float]

    def __init__(self, source: Tensorlike, terms: Terms, dtype: torch.dtype) -> None:
        self.source, self.terms, self.shape, self.dtype = source, terms, tuple(source.shape), dtype

    def family(self) -> Hashable:
        return Affine, self.dtype, id(self.terms)

    def ranges(self) -> Iterator[tuple[File, int, int]]:
        return _ranges(self.source)

    @classmethod
    def write(cls, values: Sequence[Self], out: torch.Tensor) -> None:
        shift, divisor, factor = values[0].terms
        for group, target in _groups([value.source for value in values], out):
            in_place = values[0].dtype == out.dtype == torch.float32
            with nullcontext(target) if in_place else scratch(target.shape, torch.float32) as block:
                fill(group, block)
                if shift is not None:
                    block.sub_(shift)
                if divisor is not None:
                    block.div_(divisor)
                if factor != 1:
                    block.mul_(factor)
                if not in_place:
                    _round(block, values[0].dtype, target)


class Gaussian(Lazy):
    """The lazy value mean + std * noise. `spread` is the std, or the log-variance if `form` says so."""

    __slots__ = ("form", "mean", "seed", "spread")
    stage = "sample_latent"
    Form = tuple[bool, tuple[float, float] | None]  # whether it is a log-variance, and its bounds

    def __init__(self, mean: Tensorlike, spread: Tensorlike, form: Form, seed: int, dtype: torch.dtype) -> None:
        self.mean, self.spread, self.form, self.seed = mean, spread, form, seed
        self.shape, self.dtype = tuple(mean.shape), dtype

    def family(self) -> Hashable:
        return Gaussian, self.dtype, self.form

    def ranges(self) -> Iterator[tuple[File, int, int]]:
        both = _joined(self.mean, self.spread)
        yield from _ranges(self.mean if both is None else both)
        yield from _ranges(self.spread) if both is None else ()

    @classmethod
    def write(cls, values: Sequence[Self], out: torch.Tensor) -> None:
        generator = torch.Generator()
        for group, target in _groups(values, out):
            with scratch(target.shape, torch.float32) as noise:
                for value, row in zip(group, noise, strict=True):
                    # Draw once per sample, because drawing block by block would give different values.
                    row.normal_(generator=generator.manual_seed(value.seed))
                group[0].combine(group, noise, target)

    def combine(self, group: Sequence[Self], noise: torch.Tensor, out: torch.Tensor) -> None:
        is_logvar, clamp = self.form
        pairs = [ref for value in group if (ref := _joined(value.mean, value.spread))]
        are_joined = len(pairs) == len(group)
        sources = pairs if are_joined else [x for value in group for x in (value.mean, value.spread)]
        dim, length = _tiling(self.mean, self.spread)
        tiles = (
            [(noise, out)]
            if dim is None
            else zip(noise.split(length, dim + 1), out.split(length, dim + 1), strict=True)
        )
        for number, (tile_noise, target) in enumerate(tiles):
            parts: Sequence[Tensorlike] = sources
            if dim is not None:
                parts = [narrow(x, dim + are_joined, number * length, target.shape[dim + 1]) for x in sources]
            with scratch((len(group), 2, *target.shape[1:]), torch.float32) as block:
                fill(parts, block if are_joined else block.flatten(0, 1))
                mean, std = block.unbind(1)
                if clamp is not None:
                    std.clamp_(*clamp)
                if is_logvar:
                    std.mul_(0.5).exp_()
                _round(std.mul_(tile_noise).add_(mean), self.dtype, target)  # not addcmul, which may round only once


def _ranges(value: Tensorlike) -> Iterator[tuple[File, int, int]]:
    return value.ranges() if isinstance(value, Lazy) else iter(())


def _round(block: torch.Tensor, dtype: torch.dtype, out: torch.Tensor) -> None:
    copy_checked(block if dtype == out.dtype else to_checked(block, dtype), out)


def _groups(values: Sequence[T], out: torch.Tensor) -> Iterator[tuple[Sequence[T], torch.Tensor]]:
    """Yield as many values at a time as fit a block, at least one, with their slice of `out`."""
    per_block = max(BLOCK * len(values) // out.numel(), 1)
    for start in range(0, len(values), per_block):
        yield values[start : start + per_block], out[start : start + per_block]


def _tiling(mean: Tensorlike, spread: Tensorlike) -> tuple[int | None, int]:
    """Return the dimension that varies slowest in the file and how much of it fits a block, or None not to split."""
    count = math.prod(mean.shape)
    if count <= BLOCK or not isinstance(mean, Ref) or not isinstance(spread, Ref):
        return None, 0
    strides = mean.steps()
    dim = max(range(len(strides)), key=lambda d: strides[d] * (mean.shape[d] > 1))
    return dim, max(BLOCK * mean.shape[dim] // count, 1)


def _joined(first: Tensorlike, second: Tensorlike) -> Ref | None:
    """Return both as one reference [2, ...] if possible, so that halves of a channels-last tensor are read once."""
    if not isinstance(first, Ref) or not isinstance(second, Ref):
        return None
    if (first.file, first.family(), first.strides) != (second.file, second.family(), second.strides):
        return None
    skip, unaligned = divmod(second.offset - first.offset, first.dtype.itemsize)
    return None if skip < 0 or unaligned else first.restrided(0, (2, *first.shape), (skip, *first.steps()))
