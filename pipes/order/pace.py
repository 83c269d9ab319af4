"""Says when buckets and packs are due, if a mix is scheduled or the data has changed within the epoch."""

from collections.abc import Callable, Sequence

import numpy as np

from .curve import ONE
from .hashing import Ints
from .interleave import Floats
from .order import Order
from .packing import PackLayout


class Pace:
    """Gives the time at which a queue should have reached a number of items.

    `counts` is [queues, phases + 1]: the items that each queue has given at each of `times`. A queue that is behind
    by one of `lags` is due that many items earlier.
    """

    def __init__(self, times: Sequence[int], counts: Ints, lags: Sequence[float]) -> None:
        self._times, self._lags = np.array(times, np.float64), np.array(lags, np.float64)
        self._last = np.maximum(counts[:, -1] - 1, 0)
        self._starts = np.cumsum(counts[:, -1]) - counts[:, -1]
        self._counts = (counts + self._starts[:, None]).ravel()  # the queues end to end, so that one search serves all

    def due(self, queues: Ints, done: Ints, inside: Floats) -> Floats:
        """Return when each of `queues` should be `inside` items past `done`."""
        reached, starts = done + inside - self._lags[queues], self._starts[queues]
        item = starts + np.clip(reached, 0, self._last[queues]).astype(np.int64)
        first = queues * len(self._times)
        phase = np.minimum(np.searchsorted(self._counts, item, "right") - 1 - first, len(self._times) - 2)
        low, high = self._counts[first + phase], self._counts[first + phase + 1]
        fraction = (reached - (low - starts)) / np.maximum(high - low, 1)
        due: Floats = self._times[phase] + fraction * (self._times[phase + 1] - self._times[phase])
        return due

    def due_together(self, taken: Ints, queues: Ints, done: Ints, inside: Floats, lengths: Ints) -> Floats:
        """Return when all queues' next turns are due. They take `lengths` items, after `taken` from each queue."""
        return self.due(queues, done, inside)


class GroupedPace(Pace):
    """Also keeps each of `groups` of queues at its own pace, so that the rounding of many queues does not add up."""

    def __init__(self, times: Sequence[int], counts: Ints, lags: Sequence[float], groups: Ints) -> None:
        super().__init__(times, counts, lags)
        sums = np.zeros((groups.max() + 1, len(times)), np.int64)
        np.add.at(sums, groups, counts)
        self._groups, self._whole = groups, Pace(times, sums, np.bincount(groups, lags).tolist())

    def due_together(self, taken: Ints, queues: Ints, done: Ints, inside: Floats, lengths: Ints) -> Floats:
        """The queues' own times only order the turns within a group, and the group's count of items times them."""
        order = np.lexsort((self.due(queues, done, inside), self._groups[queues]))
        groups, before = self._groups[queues[order]], np.cumsum(lengths[order]) - lengths[order]
        before += np.bincount(self._groups, taken).astype(np.int64)[groups] - before[np.searchsorted(groups, groups)]
        due = np.empty(len(order))
        due[order] = self._whole.due(groups, before, inside[order])
        return due


def bucket_pace(order: Order) -> Pace | None:
    """Return the pace of the buckets, or None if each simply runs evenly through the epoch."""
    if _is_even(order):
        return None
    arguments = _times(order), _bucket_counts(order), [bucket.lag / ONE for bucket in order.buckets]
    if order.curve is None:
        return Pace(*arguments)
    groups: dict[frozenset[int], int] = {}  # the buckets that have the same sources
    sources = [frozenset(part.source for part in bucket.parts) for bucket in order.buckets]
    return GroupedPace(*arguments, np.array([groups.setdefault(key, len(groups)) for key in sources]))


def paced_packs(order: Order, pack: Callable[[list[int]], list[PackLayout]]) -> tuple[list[PackLayout], Pace | None]:
    """Return the layouts of all phases, and their pace. `pack` finds the layouts that hold some of each bucket."""
    if _is_even(order):
        return pack([bucket.total for bucket in order.buckets]), None
    times, layouts, phases, lags = _times(order), [], [], []
    for phase, totals in enumerate(np.diff(_bucket_counts(order)).T.tolist()):
        for layout in pack(totals):
            layouts.append(layout)
            phases.append(phase)
            lags.append(0 if phase else _layout_lag(layout, order, totals))
    is_over = np.arange(len(times)) > np.array(phases, np.int64)[:, None]
    packs = np.array([layout.packs for layout in layouts], np.int64)
    return layouts, Pace(times, is_over * packs[:, None], lags)


def _layout_lag(layout: PackLayout, order: Order, totals: Sequence[int]) -> float:
    """Return the number of packs that best makes up the lags of its buckets, by least squares. Rare ones count most."""
    behind = weights = 0.0
    for bucket, count in layout.contents.items():
        weight = count / totals[bucket]
        behind += weight * order.buckets[bucket].lag / ONE
        weights += weight * count
    return behind / weights


def _is_even(order: Order) -> bool:
    return order.curve is None and not any(bucket.lag for bucket in order.buckets)


def _times(order: Order) -> Sequence[int]:
    return order.curve.times if order.curve else (0, ONE)


def _bucket_counts(order: Order) -> Ints:
    """Return [buckets, phases + 1]: the samples that each bucket has given at each edge of a phase."""
    if order.curve is None:
        return np.array([[0, bucket.total] for bucket in order.buckets])
    return np.array([order.phases(bucket).starts for bucket in range(len(order.buckets))])
