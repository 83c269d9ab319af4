"""Which lengths share a pack. It works on their histogram, so its time does not grow with the number of samples."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from typing import NamedTuple

_CANDIDATES = 48  # lengths among which the best filling of a pack is looked for


class PackLayout(NamedTuple):
    """Packs with the same lengths in them."""

    packs: int
    contents: dict[int, int]  # the samples of each bucket in one of them


def pack(
    lengths: Sequence[int], totals: Sequence[int], budget: int, groups: Sequence[Sequence[int]]
) -> list[PackLayout]:
    """Packs of at most `budget` that hold the `totals` of the buckets exactly. Each takes from one of `groups`.

    Neither way to fill a pack is always the better one, so both are tried.
    """
    kinds: list[PackLayout] = []
    for group in groups:
        order = sorted((bucket for bucket in group if totals[bucket]), key=lengths.__getitem__)
        tries = [list(_kinds(order, lengths, list(totals), budget, exact)) for exact in (False, True)]
        kinds += min(tries, key=lambda own: sum(kind.packs for kind in own))
    return kinds


def _kinds(
    order: Sequence[int], lengths: Sequence[int], left: list[int], budget: int, exact: bool
) -> Iterator[PackLayout]:
    """Start a pack with the longest sample, fill it, and make as many like it as there are samples for."""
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
                order.remove(bucket)
        yield PackLayout(packs, contents)


def _fullest(stock: Sequence[tuple[int, int]], lengths: Sequence[int], room: int) -> Iterator[tuple[int, int]]:
    """Counts of the buckets in `stock` that leave the least of `room`; among equals, with the fewest short samples."""
    reach, lots, mask = 1, [], (2 << room) - 1  # bit n of `reach` says that n tokens can be had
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
