"""Converts between the shape of a latent and a sequence of tokens, as packing needs."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..tensors.tree import leaves


@dataclass(frozen=True)
class Packing:
    """The arguments of `pack`."""

    max_tokens: int
    length: str  # the name of a table column
    fields: Mapping[str, Sequence[int] | None] | None  # patch sizes; None joins every tensor unchanged
    pad_to: int = 1
    by: Sequence[str] = ()


def patch_grid(shape: Sequence[int], patch: Sequence[int] | None) -> list[int] | None:
    """Return the number of patches along each dimension of [channels, ...], or None if `patch` does not divide it.

    An image counts as one frame.
    """
    if patch is None:
        return list(shape[:1]) or None
    while len(shape) > len(patch) + 1 and shape[0] == 1:
        shape = shape[1:]
    sizes = [*[1] * (len(shape) == len(patch) > 1), *shape[1:]]
    if len(sizes) != len(patch) or any(size % patch_size for size, patch_size in zip(sizes, patch, strict=True)):
        return None
    return [size // patch_size for size, patch_size in zip(sizes, patch, strict=True)]


def stored_token_grid(sample: Any, path: str, shape: Sequence[int]) -> list[int] | None:
    """Return the frames, height and width of the [tokens, C] latent at `path`, if its sibling fields hold them."""
    parent, dot, name = path.rpartition(".")
    if len(shape) != 2 or "latent" not in name:
        return None
    fields = dict(leaves(sample))
    sizes: list[Any] = [fields.get(parent + dot + size) for size in ("num_frames", "height", "width")]
    return sizes if all(type(size) is int for size in sizes) and math.prod(sizes) == shape[0] else None
