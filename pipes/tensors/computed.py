"""Arithmetic that runs in float32, block by block, on its way into the batch."""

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
        """A float may be rounded; a whole number or a bool must be the value."""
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
        for group, place in _groups(sources, out):
            with scratch(place.shape, values[0].dtype) as block:
                fill(group, block)
                copy_checked(block, place)


class Replacement(Converted):
    """A tensor that was given in place of a sample's own. Each sample gets a copy."""

    __slots__ = ()
    stage = "dropout"


class Checked(Converted):
    """A value that is tested for NaN and Inf as it is written. A `Ref` needs none, as it can test itself."""

    __slots__ = ("name", "stage")

    def __init__(self, source: Lazy, name: str, stage: str) -> None:
        super().__init__(source, source.dtype)
        self.name, self.stage = name, stage

    def family(self) -> Hashable:
        return Checked, self.dtype, self.name

    @classmethod
    def write(cls, values: Sequence[Self], out: torch.Tensor) -> None:
        for group, place in _groups(values, out):
            fill([value.source for value in group], place)
            try:
                for value in () if surely_finite(place) else group:  # a cast may have added or hidden an Inf
                    check_field(Converted(value.source, value.dtype).tensor(), value.name)
            except SampleError as error:
                error.stage = values[0].stage
                raise


class Affine(Lazy):
    """(source - shift) / divisor * factor. The terms are float32 and broadcast to the source's shape."""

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
        for group, place in _groups([value.source for value in values], out):
            in_place = values[0].dtype == out.dtype == torch.float32
            with nullcontext(place) if in_place else scratch(place.shape, torch.float32) as block:
                fill(group, block)
                if shift is not None:
                    block.sub_(shift)
                if divisor is not None:
                    block.div_(divisor)
                if factor != 1:
                    block.mul_(factor)
                if not in_place:
                    _round(block, values[0].dtype, place)


class Gaussian(Lazy):
    """mean + std * noise, where `spread` is the std, or the log-variance if `form` says so."""

    __slots__ = ("form", "mean", "seed", "spread")
    stage = "sample_latent"
    Form = tuple[bool, tuple[float, float] | None]  # is it a log-variance; its clamp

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
        for group, place in _groups(values, out):
            with scratch(place.shape, torch.float32) as noise:
                for value, row in zip(group, noise, strict=True):
                    # One draw a sample: drawing block by block would give other values.
                    row.normal_(generator=generator.manual_seed(value.seed))
                group[0].combine(group, noise, place)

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
        for number, (own_noise, place) in enumerate(tiles):
            parts: Sequence[Tensorlike] = sources
            if dim is not None:
                parts = [narrow(x, dim + are_joined, number * length, place.shape[dim + 1]) for x in sources]
            with scratch((len(group), 2, *place.shape[1:]), torch.float32) as block:
                fill(parts, block if are_joined else block.flatten(0, 1))
                mean, std = block.unbind(1)
                if clamp is not None:
                    std.clamp_(*clamp)
                if is_logvar:
                    std.mul_(0.5).exp_()
                _round(std.mul_(own_noise).add_(mean), self.dtype, place)  # not addcmul, which may round only once


def _ranges(value: Tensorlike) -> Iterator[tuple[File, int, int]]:
    return value.ranges() if isinstance(value, Lazy) else iter(())


def _round(block: torch.Tensor, dtype: torch.dtype, out: torch.Tensor) -> None:
    copy_checked(block if dtype == out.dtype else to_checked(block, dtype), out)


def _groups(values: Sequence[T], out: torch.Tensor) -> Iterator[tuple[Sequence[T], torch.Tensor]]:
    """As many values at a time as fit a block, and at least one."""
    together = max(BLOCK * len(values) // out.numel(), 1)
    for start in range(0, len(values), together):
        yield values[start : start + together], out[start : start + together]


def _tiling(mean: Tensorlike, spread: Tensorlike) -> tuple[int | None, int]:
    """The dimension that varies slowest in the file, and how much of it fits a block. None: all at once."""
    count = math.prod(mean.shape)
    if count <= BLOCK or not isinstance(mean, Ref) or not isinstance(spread, Ref):
        return None, 0
    strides = mean.steps()
    dim = max(range(len(strides)), key=lambda d: strides[d] * (mean.shape[d] > 1))
    return dim, max(BLOCK * mean.shape[dim] // count, 1)


def _joined(first: Tensorlike, second: Tensorlike) -> Ref | None:
    """Both as one reference [2, ...], so that chunks of one channels-last tensor are read once."""
    if not isinstance(first, Ref) or not isinstance(second, Ref):
        return None
    if (first.file, first.family(), first.strides) != (second.file, second.family(), second.strides):
        return None
    skip, unaligned = divmod(second.offset - first.offset, first.dtype.itemsize)
    return None if skip < 0 or unaligned else first.restrided(0, (2, *first.shape), (skip, *first.steps()))
