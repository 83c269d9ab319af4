"""Deals the positions of a bucket evenly to its parts."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from .curve import ONE
from .hashing import Ints, Words, words

Floats = NDArray[np.float64]


class Interleaving:
    """Interleaves queues of `quotas` items, by halving the list of queues again and again.

    A queue that is behind by one of `lags`, in units of 1 / `ONE` items, has its draws a little earlier.
    """

    def __init__(self, quotas: Sequence[int], lags: Sequence[int]) -> None:
        self._edges = np.cumsum([0, *quotas])
        self._lags = np.array([lag / ONE for lag in accumulate(lags, initial=0)]) if any(lags) else None

    def deal(self, positions: Ints, low: Ints, high: Ints, jitter: Words | None) -> tuple[Ints, Ints]:
        """Return the queue and the draw number of each position, among the queues from `low` up to `high`.

        With `jitter`, which has a key for each position, the draws are placed at random instead of in a fixed pattern.
        """
        for _ in range((int((high - low).max(initial=1)) - 1).bit_length()):
            middle = (low + high) >> 1
            left, total = self._edges[middle] - self._edges[low], self._edges[high] - self._edges[low]
            lag = None  # of the left half, compared with the right one
            if self._lags is not None:
                lag = self._lags[middle] - self._lags[low] - (self._lags[high] - self._lags[low]) * left / total
            wide = positions.astype(object) if self._edges[-1] >= 1 << 31 else positions  # products must not overflow
            if jitter is None:
                before, goes_left = _split_evenly(wide, left, total, lag)
            else:
                before, goes_left = _split_randomly(wide, left, total, lag, jitter)
                jitter = words(jitter, np.where(goes_left, 1, 2))
            positions = np.where(goes_left, before, positions - before).astype(np.int64, copy=False)
            low, high = np.where(goes_left, low, middle), np.where(goes_left, middle, high)
        return low, positions


def _split_evenly(positions: Ints, left: Ints, total: Ints, lag: Floats | None) -> tuple[Ints, NDArray[np.bool_]]:
    """Return how many earlier positions go left, and whether each one does, as in Bresenham's algorithm."""
    rounding = total // 2
    if lag is not None:
        rounding = np.clip(rounding + lag * total, 0, total - 1).astype(np.int64)
    reached = positions * left + rounding
    before = reached // total
    return before, (reached + left) // total > before


def _split_randomly(
    positions: Ints, left: Ints, total: Ints, lag: Floats | None, keys: Words
) -> tuple[Ints, NDArray[np.bool_]]:
    """Do the same with one run of positions for each draw of the smaller half, which falls at a random place in it."""
    smaller = np.minimum(left, total - left)
    few, is_left = np.maximum(smaller, 1), smaller == left
    shift: Ints | int = 0
    if lag is not None:  # the first and the last run must keep a position
        most = total // few - 1
        shift = np.clip(np.where(is_left, lag, -lag) * total / few, -most, most).astype(np.int64)
    run = np.minimum(np.maximum(((positions + shift + 1) * few - 1) // total, 0), few - 1)
    start, end = run * total // few, (run + 1) * total // few
    bits = words(words(keys, np.zeros_like(keys)), run.astype(np.int64)) >> np.uint64(1)
    chosen = np.minimum(np.maximum(start + bits.view(np.int64) % (end - start) - shift, 0), total - 1)
    chosen = np.where(smaller, chosen, total)  # an empty half gets no position
    before = run + (positions > chosen)
    return np.where(is_left, before, positions - before), (positions == chosen) == is_left
