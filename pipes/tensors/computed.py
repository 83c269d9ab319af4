"""Lazy tensors that are computed in float32, block by block, as they are written into the batch."""

import math
from collections.abc import Generator, Hashable, Iterator, Sequence
from contextlib import closing, nullcontext
from itertools import pairwise
from typing import NamedTuple, TypeVar

import torch
from typing_extensions import Self

from ..errors import SampleError
from ..storage import File
from .finite import check_field, copy_checked, surely_finite, to_checked
from .lazy import Lazy, Shape, Tensorlike, fill, narrow
from .noise import RUN, NormalStream, channels_and_positions
from .ref import Ref
from .scratch import BLOCK, scratch

T = TypeVar("T")

LATENT_POSITIONS = 24576  # of each channel, that are sampled at once. No result depends on it.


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
    """The lazy value mean + std * noise."""

    __slots__ = ("form", "mean", "seed", "spread")
    stage = "sample_latent"

    class Form(NamedTuple):
        is_logvar: bool  # otherwise `spread` is the std
        clamp: tuple[float, float] | None
        portable_noise: bool  # otherwise `seed` is for torch's generator
        finite_field: str | None  # what an error calls the result, if it is tested for NaN and Inf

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
        form = values[0].form
        for group, target in _groups(values, out):
            if not cls._write_blocks(group, target) and form.finite_field is not None:
                for value in group:  # a cast may have added or hidden an Inf, and the message counts the whole tensor
                    whole = cls(value.mean, value.spread, form._replace(finite_field=None), value.seed, value.dtype)
                    try:
                        check_field(whole.tensor(), form.finite_field)
                    except SampleError as error:
                        error.stage = cls.stage
                        raise

    @classmethod
    def _write_blocks(cls, group: Sequence[Self], out: torch.Tensor) -> bool:
        """Take a range of positions at a time from the file to `out`. Return False if one may hold NaN or Inf."""
        form, is_finite = group[0].form, True
        channels, positions = channels_and_positions(group[0].shape)
        step = -(-LATENT_POSITIONS * max(8 // channels, 1) // RUN) * RUN  # with few channels, Python would dominate
        pairs = [ref for value in group if (ref := _joined(value.mean, value.spread))]
        sources = pairs if len(pairs) == len(group) else [x for value in group for x in (value.mean, value.spread)]
        if positions > step:
            sources = [_flattened(source, positions) for source in sources]
        targets = out.view(len(group), channels, positions).split(step, 2)
        noises = (_portable_noise if form.portable_noise else _torch_noise)([x.seed for x in group], targets)
        with scratch((2 * targets[0].numel(),), torch.float32) as buffer, closing(noises):
            for start, target in zip(range(0, positions, step), targets, strict=True):
                parts, block = sources, buffer[: 2 * target.numel()]
                if positions > step:
                    parts = [narrow(x, len(x.shape) - 1, start, target.shape[2]) for x in sources]
                fill(parts, block.view(len(parts), *parts[0].shape))
                mean, std = block.view(len(group), 2, channels, -1).unbind(1)
                if form.clamp is not None:
                    std.clamp_(*form.clamp)
                if form.is_logvar:
                    std.mul_(0.5).exp_()
                _round(std.mul_(next(noises)).add_(mean), group[0].dtype, target)  # addcmul may round only once
                is_finite = is_finite and (form.finite_field is None or surely_finite(target))
            next(noises, None)  # On Python 3.10, closing it early would leave its tensors to the cycle collector.
        return is_finite


def _portable_noise(keys: Sequence[int], targets: Sequence[torch.Tensor]) -> Generator[torch.Tensor, None, None]:
    """Yield the noise for each of `targets`, which are consecutive blocks [samples, channels, positions]."""
    streams = [NormalStream(key) for key in keys]
    for target in targets:
        with scratch(target.shape, torch.float32) as noise:
            for stream, matrix in zip(streams, noise.numpy(), strict=True):
                stream.fill(matrix)
            yield noise


def _torch_noise(seeds: Sequence[int], targets: Sequence[torch.Tensor]) -> Generator[torch.Tensor, None, None]:
    """Yield the noise of rules 1 and 2. It is drawn whole, because drawing it in blocks would give other values."""
    generator, lengths = torch.Generator(), [target.shape[2] for target in targets]
    with scratch((*targets[0].shape[:2], sum(lengths)), torch.float32) as noise:
        for seed, matrix in zip(seeds, noise, strict=True):
            matrix.normal_(generator=generator.manual_seed(seed))
        yield from noise.split(lengths, 2)


def _ranges(value: Tensorlike) -> Iterator[tuple[File, int, int]]:
    return value.ranges() if isinstance(value, Lazy) else iter(())


def _round(block: torch.Tensor, dtype: torch.dtype, out: torch.Tensor) -> None:
    copy_checked(block if dtype == out.dtype else to_checked(block, dtype), out)


def _groups(values: Sequence[T], out: torch.Tensor) -> Iterator[tuple[Sequence[T], torch.Tensor]]:
    """Yield as many values at a time as fit a block, at least one, with their slice of `out`."""
    per_block = max(BLOCK * len(values) // out.numel(), 1)
    for start in range(0, len(values), per_block):
        yield values[start : start + per_block], out[start : start + per_block]


def _flattened(value: Tensorlike, count: int) -> Tensorlike:
    """Join the last dimensions, which hold `count` elements. A reference stays unread if they are evenly spaced."""
    kept = next(dim for dim in range(len(value.shape)) if math.prod(value.shape[dim:]) == count)
    shape = (*value.shape[:kept], count)
    if isinstance(value, Ref):
        strides = value.steps()
        inner = [(size, stride) for size, stride in zip(value.shape[kept:], strides[kept:], strict=True) if size > 1]
        if all(outer == size * stride for (_, outer), (size, stride) in pairwise(inner)):
            return value.restrided(0, shape, (*strides[:kept], inner[-1][1]))
    return (value.tensor() if isinstance(value, Lazy) else value).reshape(shape)


def _joined(first: Tensorlike, second: Tensorlike) -> Ref | None:
    """Return both as one reference [2, ...] if possible, so that halves of a channels-last tensor are read once."""
    if not isinstance(first, Ref) or not isinstance(second, Ref):
        return None
    if (first.file, first.family(), first.strides) != (second.file, second.family(), second.strides):
        return None
    skip, unaligned = divmod(second.offset - first.offset, first.dtype.itemsize)
    return None if skip < 0 or unaligned else first.restrided(0, (2, *first.shape), (skip, *first.steps()))
