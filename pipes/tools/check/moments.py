"""Computes the mean and standard deviation of each channel."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from ...tensors.scratch import scratch

BLOCK = 1 << 19  # the same on every machine, since it decides how the sums round


@dataclass(frozen=True)
class Moments:
    """Holds sums in float64, which can be added across samples, workers and ranks."""

    count: int  # values per channel
    sums: NDArray[np.float64]
    squares: NDArray[np.float64]
    samples: int = 1

    @classmethod
    def of(cls, tensor: torch.Tensor, dim: int) -> "Moments":
        values = tensor.movedim(dim, 0).reshape(tensor.shape[dim], -1)  # [C, N]
        sums, squares = np.zeros((2, len(values)))
        for part in values.split(max(BLOCK // 2 // len(values), 1), 1):
            with scratch(part.shape, torch.float64) as block:
                sums += block.copy_(part).sum(1).numpy()
                squares += block.square_().sum(1).numpy()
        return cls(values.shape[1], sums, squares)

    def __add__(self, other: "Moments") -> "Moments":
        sums, squares = self.sums + other.sums, self.squares + other.squares
        return Moments(self.count + other.count, sums, squares, self.samples + other.samples)

    @property
    def bound(self) -> float:
        """An upper bound on the absolute values, which is finite only if all of them are."""
        return float(np.sqrt(self.squares.max()))

    @property
    def mean(self) -> NDArray[np.float64]:
        return self.sums / self.count

    @property
    def std(self) -> NDArray[np.float64]:
        std: NDArray[np.float64] = np.sqrt(np.maximum(self.squares / self.count - self.mean**2, 0))
        return std
