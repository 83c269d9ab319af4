"""Normal noise that has the same bits on every machine. It is part of the state format: a change needs new rules.

Each value is a normal quantile that 16 bits of NumPy's SFC64 select. docs/stored.md has the definition.
"""

import hashlib
import math
from collections.abc import Sequence
from functools import cache
from statistics import NormalDist
from typing import Any

import numpy as np
import torch
from numpy.random.bit_generator import ISeedSequence
from numpy.typing import NDArray

RUN = 1024  # the positions that one channel draws before the next channel's turn
MAX_CHANNELS = 256


def channels_and_positions(shape: Sequence[int]) -> tuple[int, int]:
    """Return the matrix as which a latent's noise is drawn. Its rows are the first dimension that is not 1."""
    sizes = [size for size in shape if size != 1]
    channels = sizes[0] if len(sizes) > 1 and sizes[0] <= MAX_CHANNELS else 1
    return channels, math.prod(sizes) // channels


@cache
def quantiles() -> NDArray[np.float32]:
    """Return the medians of 65,536 equally likely bins, from the outside in, with alternating signs.

    Machines differ in the last bits of a float64 quantile. None of these, and no value of `tail`, is near enough to a
    rounding boundary of float32 for that to matter, which a test proves.
    """
    lower = torch.special.ndtri(torch.from_numpy((np.arange(1 << 15) + 0.5) / (1 << 16))).numpy()
    table = np.empty(1 << 16, np.float32)
    table[::2], table[1::2] = lower, -lower
    return table


def tail(bits: int) -> float:
    """Return a magnitude in the outermost bin, for 56 random bits. The 9 leading ones after any zeros decide it."""
    shift = max(bits.bit_length() - 9, 0)
    return -NormalDist().inv_cdf(math.ldexp((bits >> shift) + 0.5, shift - 56 - 16))


def _digest(size: int, *numbers: int) -> bytes:
    return hashlib.blake2b(b"".join(x.to_bytes(8, "little") for x in numbers), digest_size=size).digest()


class _Seed(ISeedSequence):
    """Seeds SFC64 with a digest. NumPy's own `SeedSequence` costs more than the noise of a small latent."""

    def __init__(self, key: int) -> None:
        self.key = key

    def generate_state(self, n_words: int, dtype: Any = np.uint64) -> NDArray[Any]:
        return np.frombuffer(_digest(8 * n_words, self.key), np.uint64)


class NormalStream:
    """The noise of a 64-bit key, as a matrix [channels, positions] that is drawn from left to right."""

    def __init__(self, key: int) -> None:
        self._key, self._position = key, 0
        self._bits = np.random.SFC64(_Seed(key))  # type: ignore[arg-type, unused-ignore]

    def fill(self, out: NDArray[np.float32]) -> None:
        """Write the next columns to the contiguous `out`. In every call but the last, they are a multiple of `RUN`."""
        channels, length = out.shape
        codes = self._bits.random_raw(-(-out.size // 4)).view(np.uint16)[: out.size]
        if channels > 1 and length > RUN:
            runs = [codes[start : start + channels * RUN] for start in range(0, out.size, channels * RUN)]
            codes = np.concatenate([run.reshape(channels, -1) for run in runs], axis=1).ravel()
        quantiles().take(codes, out=out.reshape(-1), mode="wrap")  # the default mode would copy `out`
        for index in (codes < 2).nonzero()[0].tolist():
            channel, position = divmod(index, length)
            bits = int.from_bytes(_digest(7, self._key, channel, self._position + position), "little")
            out[channel, position] = tail(bits) if codes[index] else -tail(bits)
        self._position += length


def normal(key: int, shape: Sequence[int]) -> torch.Tensor:
    """Return float32 noise that is drawn as one channel."""
    out = torch.empty(tuple(shape), dtype=torch.float32, device="cpu")
    stream, row, step = NormalStream(key), out.numpy().reshape(1, -1), 64 * RUN
    for start in range(0, row.size, step):
        stream.fill(row[:, start : start + step])
    return out
