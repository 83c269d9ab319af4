"""Measures how far each part is behind its share when the data changes.

A segment starts its turns afresh, so a part whose turn had not come would lose it at every change. Its lag is
therefore carried into the next segment, which gives it an earlier turn. Lags are in units of 1 / `ONE` samples. They
pass from old parts to new ones by way of the rows, because the buckets and sources may have changed.
"""

from collections.abc import Sequence

import numpy as np

from .curve import ONE
from .hashing import Ints
from .order import Order
from .segment import rows_of


def row_lags(whole: Order, current: Order, carried: Sequence[int] | None, drawn: Sequence[Ints]) -> list[Ints]:
    """Return the lag of each row of each source, once the order `current` has delivered `drawn`.

    `current` is `whole`, or a segment of it that began with the lags `carried`.
    """
    time = current.time_at(sum(int(counts.sum()) for counts in drawn))
    lags, earlier = [np.zeros(len(counts), np.int64) for counts in drawn], iter(carried or ())
    for bucket, rest in zip(whole.buckets, current.buckets, strict=True):
        quotas = {part.number: part.quota for part in rest.parts}
        for part in bucket.parts:
            rows = rows_of([part])
            expected = quotas.get(part.number, 0) * current.given_at(part.source, time)
            lag = next(earlier, 0) + expected - ONE * int(drawn[part.source][rows].sum())
            lags[part.source][rows] = lag // part.size
    return lags


def part_lags(order: Order, lags: Sequence[Ints]) -> list[int]:
    """Return the lag of each part of each bucket, given that of each row."""
    return [int(lags[part.source][rows_of([part])].sum()) for bucket in order.buckets for part in bucket.parts]
