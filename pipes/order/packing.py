"""Decides which lengths share a pack. It uses their histogram, so its time does not grow with the samples."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from typing import NamedTuple

_CANDIDATES = 48  # lengths that one search for the best filling of a pack considers


class PackLayout(NamedTuple):
    """A group of packs that hold the same lengths."""

    packs: int
    contents: dict[int, int]  # the samples of each bucket in one of them


def pack(
    lengths: Sequence[int], totals: Sequence[int], budget: int, groups: Sequence[Sequence[int]]
) -> list[PackLayout]:
    """Return packs of at most `budget` tokens that hold exactly `totals`. Each takes buckets from one of `groups`.

    Neither the greedy nor the exact filling always needs fewer packs, so both are tried.
    """
    layouts: list[PackLayout] = []
    for group in groups:
        order = sorted((bucket for bucket in group if totals[bucket]), key=lengths.__getitem__)
        attempts = [list(_layouts(order, lengths, list(totals), budget, exact)) for exact in (False, True)]
        layouts += min(attempts, key=lambda attempt: sum(layout.packs for layout in attempt))
    return layouts


def _layouts(
    order: Sequence[int], lengths: Sequence[int], left: list[int], budget: int, exact: bool
) -> Iterator[PackLayout]:
    """Start a pack with the longest sample, fill it, and repeat that layout while there are samples for it."""
    order = list(order)
    while order:
        contents, room, end = {order[-1]: 1}, budget - lengths[order[-1]], len(order)
        while end := bisect_right(order, room, hi=end, key=lengths.__getitem__):
            fitting = order[max(end - _CANDIDATES, 0) if exact else end - 1 : end]
            stock = [(bucket, left[bucket] - contents.get(bucket, 0)) for bucket in fitting]
            for bucket, count in _fullest(stock, lengths, room):
                contents[bucket] = contents.get(bucket, 0) + count
                room -= count * lengths[bucket]
            end -= len(fitting)
        packs = min(left[bucket] // count for bucket, count in contents.items())
        for bucket, count in contents.items():
            left[bucket] -= packs * count
            if not left[bucket]:
                del order[order.index(bucket, bisect_left(order, lengths[bucket], key=lengths.__getitem__))]
        yield PackLayout(packs, contents)


def _fullest(stock: Sequence[tuple[int, int]], lengths: Sequence[int], room: int) -> Iterator[tuple[int, int]]:
    """Yield the (bucket, count) pairs from `stock` that fill `room` best, preferring long samples on a tie."""
    reach, lots, mask = 1, [], (2 << room) - 1  # bit n of `reach` is set if some choice has n tokens
    for bucket, count in reversed(stock):
        count, size = min(count, room // lengths[bucket]), 1
        while count and not reach >> room:  # lots of 1, 2, 4, ... add up to every count
            size = min(size, count)
            lots.append((bucket, size, reach))
            reach |= (reach << size * lengths[bucket]) & mask
            count, size = count - size, 2 * size
    tokens = reach.bit_length() - 1
    for bucket, size, without in reversed(lots):
        if not without >> tokens & 1:
            tokens -= size * lengths[bucket]
            yield bucket, size
