"""The random number generator of one sample."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch

from ..order.hashing import word
from ..tensors import noise


class Rng:
    """A generator whose draws depend only on the seed, the epoch, the sample's position in it, and the stage."""

    def __init__(self, key: int, portable_noise: bool = True) -> None:
        self._key, self._portable_noise = key, portable_noise
        self._count = self._normal_count = 0

    def _next(self) -> int:
        self._count += 1
        return word(self._key, self._count)

    def uniform(self, low: float = 0.0, high: float = 1.0) -> float:
        return low + (high - low) * (self._next() >> 11) * 2.0**-53

    def integers(self, count: int) -> int:
        """Return an integer from 0 to `count` - 1."""
        if count < 1:
            raise ValueError(f"there is nothing to draw from {count} values")
        return self._next() * count >> 64

    def normal(self, shape: Sequence[int]) -> torch.Tensor:
        """Return standard normal float32 noise, with the same bits on every CPU and every version of torch.

        A run that began with release 0.2 or earlier goes on drawing it from `generator`.
        """
        if not self._portable_noise:
            return torch.randn(tuple(shape), generator=self.generator, dtype=torch.float32, device="cpu")
        self._normal_count += 1  # counted apart, so that a call does not change what `uniform` and `integers` give
        return noise.normal(word(self._key, -1 - self._normal_count), shape)

    @property
    def seed(self) -> int:
        """Return 32 well-mixed bits. torch's CPU generator ignores the rest of a seed."""
        return word(self._key, 0) >> 32

    @cached_property
    def generator(self) -> torch.Generator:
        """Return a generator for the `generator=` argument of torch's functions. Its draws can depend on the CPU."""
        return torch.Generator().manual_seed(self.seed)

    @cached_property
    def numpy(self) -> np.random.Generator:
        return np.random.default_rng(self._key)
