"""Latents that are stored as a sequence of tokens."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..tensors.tree import leaves


@dataclass(frozen=True)
class Packing:
    max_tokens: int
    length: str  # the column
    fields: Mapping[str, Sequence[int] | None] | None  # each with its patch size; None: every tensor, as it is
    pad_to: int = 1
    by: Sequence[str] = ()


def patch_grid(shape: Sequence[int], patch: Sequence[int] | None) -> list[int] | None:
    """The patches along each dimension of [channels, ...], or None if they do not fit. An image is one frame."""
    if patch is None:
        return list(shape[:1]) or None
    while len(shape) > len(patch) + 1 and shape[0] == 1:
        shape = shape[1:]
    sizes = [*[1] * (len(shape) == len(patch) > 1), *shape[1:]]
    if len(sizes) != len(patch) or any(size % own for size, own in zip(sizes, patch, strict=True)):
        return None
    return [size // own for size, own in zip(sizes, patch, strict=True)]


def grid_of(sample: Any, path: str, shape: Sequence[int]) -> list[int] | None:
    """The frames, height and width of the latent [tokens, C] at `path`, if the fields beside it give them."""
    folder, dot, name = path.rpartition(".")
    if len(shape) != 2 or "latent" not in name:
        return None
    fields = dict(leaves(sample))
    sizes: list[Any] = [fields.get(folder + dot + size) for size in ("num_frames", "height", "width")]
    return sizes if all(type(size) is int for size in sizes) and math.prod(sizes) == shape[0] else None
