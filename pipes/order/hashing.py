"""Computes keys and counter-based random numbers that no NumPy or torch release can change."""

import hashlib
import json

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Words = NDArray[np.uint64]

_MASK = (1 << 64) - 1
_GOLDEN, _FIRST, _SECOND = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB


def key_of(*parts: object) -> int:
    """Return a 64-bit hash of `parts`, which must be JSON data."""
    return int.from_bytes(hashlib.blake2b(json.dumps(parts).encode(), digest_size=8).digest(), "little")


def short_digest(value: object) -> str:
    return f"{key_of(value):016x}"


def word(key: int, counter: int) -> int:
    """Return output number `counter` of the SplitMix64 generator seeded with `key`."""
    x = (key + (counter + 1) * _GOLDEN) & _MASK
    x = ((x ^ (x >> 30)) * _FIRST) & _MASK
    x = ((x ^ (x >> 27)) * _SECOND) & _MASK
    return x ^ (x >> 31)


def words(key: int | Words, counters: Ints | Words) -> Words:
    """Compute `word` for arrays."""
    x = counters.view(np.uint64) * np.uint64(_GOLDEN)
    x += np.uint64((key + _GOLDEN) & _MASK) if isinstance(key, int) else key + np.uint64(_GOLDEN)
    x ^= x >> np.uint64(30)
    x *= np.uint64(_FIRST)
    x ^= x >> np.uint64(27)
    x *= np.uint64(_SECOND)
    x ^= x >> np.uint64(31)
    return x


def fractions(bits: Words) -> NDArray[np.float64]:
    """Turn random bits into floats that are uniform in [0, 1)."""
    return (bits >> np.uint64(11)).astype(np.float64) * 2.0**-53
