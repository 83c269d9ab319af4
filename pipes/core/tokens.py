"""Latents that are stored as a sequence of tokens."""

import math
from collections.abc import Sequence
from typing import Any

from ..tensors.tree import leaves


def grid_of(sample: Any, path: str, shape: Sequence[int]) -> list[int] | None:
    """The frames, height and width of the latent [tokens, C] at `path`, if the fields beside it give them."""
    folder, dot, name = path.rpartition(".")
    if len(shape) != 2 or "latent" not in name:
        return None
    fields = dict(leaves(sample))
    sizes: list[Any] = [fields.get(folder + dot + size) for size in ("num_frames", "height", "width")]
    return sizes if all(type(size) is int for size in sizes) and math.prod(sizes) == shape[0] else None
