"""Computes any position of a keyed permutation, without computing the ones before it."""

import math
from functools import lru_cache

import numpy as np

from .hashing import Ints, Words, word, words

_SMALL = 1024  # below this a Feistel network has too few states to be uniform, and sorting is quicker
_ROUNDS = 6


def permute(positions: Ints, size: int, key: int) -> Ints:
    """Return where a shuffle of range(size) sends each of `positions`."""
    if size <= _SMALL:
        return _by_sorting(size, key)[positions]
    values = _feistel(positions.view(np.uint64), size, key)
    while len(outside := np.flatnonzero(values >= size)):  # cycle walking
        values[outside] = _feistel(values[outside], size, key)
    return values.view(np.int64)


@lru_cache(maxsize=256)
def _by_sorting(size: int, key: int) -> Ints:
    return np.argsort(words(key, np.arange(size)), kind="stable")


def _feistel(values: Words, size: int, key: int) -> Words:
    """Permute the smallest near-square grid that holds `size`, so that few values fall outside."""
    width = math.isqrt(size - 1) + 1
    sides = np.uint64(-(-size // width)), np.uint64(width)
    halves = list(np.divmod(values, sides[1]))
    for turn in range(_ROUNDS):
        side = turn % 2
        step = words(word(key, turn), halves[1 - side]) >> np.uint64(1)
        halves[side] = (halves[side] + step) % sides[side]
    result: Words = halves[0] * sides[1] + halves[1]
    return result
