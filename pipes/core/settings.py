"""What the order stages say. They only declare; the plan does the work."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Packing:
    max_tokens: int
    length: str  # the column
    fields: Mapping[str, Sequence[int] | None] | None  # each with its patch size; None: every tensor, as it is
    pad_to: int = 1
    by: Sequence[str] = ()


@dataclass(frozen=True)
class OrderSettings:
    shuffle: bool = False
    window: int | None = None
    size: int | None = None
    by: str | Sequence[str] | None = None
    sizes: Mapping[Any, int] | Callable[[Any], int] | None = None
    drop_last: bool | None = None
    apart: str | Sequence[str] | None = None
    per_rank: bool | None = None
    packing: Packing | None = None


def grid_of(shape: Sequence[int], patch: Sequence[int] | None) -> list[int] | None:
    """The patches along each dimension of [channels, ...], or None if they do not fit. An image is one frame."""
    if patch is None:
        return list(shape[:1]) or None
    while len(shape) > len(patch) + 1 and shape[0] == 1:
        shape = shape[1:]
    sizes = [*[1] * (len(shape) == len(patch) > 1), *shape[1:]]
    if len(sizes) != len(patch) or any(size % own for size, own in zip(sizes, patch, strict=True)):
        return None
    return [size // own for size, own in zip(sizes, patch, strict=True)]
