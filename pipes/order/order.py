"""From a position in a bucket's epoch to a row of a source. Ranks, workers and batch sizes play no part."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

from .hashing import Ints, key_of, word, words
from .permutation import permute

_BLOCK = 16  # a shuffled mix is rotated within blocks this long, so that no rank is tied to one source


@dataclass(frozen=True, eq=False)
class Part:
    """The rows that one source has in one bucket, and how many of them an epoch draws."""

    source: int
    size: int
    quota: int
    rows: Ints | None = None  # None: all of the stream's
    shards: Ints | None = None  # where each shard starts among the rows, then `size`; for a windowed shuffle


@dataclass(frozen=True, eq=False)
class Bucket:
    label: tuple[object, ...]
    parts: Sequence[Part]

    @cached_property
    def total(self) -> int:
        return sum(part.quota for part in self.parts)


@dataclass(frozen=True, eq=False)
class Order:
    buckets: Sequence[Bucket]
    seed: int = 0
    shuffle: bool = False
    window: int | None = None

    def locate(self, epoch: int, bucket: int, positions: Ints) -> tuple[Ints, Ints]:
        """The source and the row at each of `positions`."""
        parts, total = self.buckets[bucket].parts, self.buckets[bucket].total
        key = key_of("order", self.seed, epoch, bucket)
        if self.shuffle and len(parts) > 1:
            block, inside = np.divmod(positions, _BLOCK)
            turn = (words(key, block) % np.uint64(1 << 32)).view(np.int64)
            positions = block * _BLOCK + (inside + turn) % np.minimum(_BLOCK, total - block * _BLOCK)
        sources, rows = np.empty_like(positions), np.empty_like(positions)
        for part, places, draws in _interleave(parts, np.arange(len(positions)), positions):
            local = self._draw(part, epoch, bucket, draws, word(key, part.source))
            sources[places] = part.source
            rows[places] = local if part.rows is None else part.rows[local]
        return sources, rows

    def substitutes(self, epoch: int, bucket: int, position: int, count: int) -> Ints:
        """Up to `count` distinct positions to try in place of the one that failed."""
        total = self.buckets[bucket].total
        key = key_of("substitute", self.seed, epoch, bucket, position)
        return permute(np.arange(min(count, total)), total, key)

    def _draw(self, part: Part, epoch: int, bucket: int, draws: Ints, key: int) -> Ints:
        """An epoch is whole passes over the part, then a short one.

        Short passes take consecutive stretches of one order that is fixed for the run, so that none holds a
        row twice and together they cover the part.
        """
        whole, short = divmod(part.quota, part.size)
        local = np.empty_like(draws)
        for number, places, inside in _groups(*np.divmod(draws, part.size)):
            pass_key = word(key, number)
            if number == whole:
                if self.shuffle and part.shards is None:
                    inside = permute(inside, short, pass_key)
                inside = (inside + epoch * short % part.size) % part.size
                pass_key = key_of("short", self.seed, bucket, part.source)
            local[places] = self._shuffled(part, inside, pass_key) if self.shuffle else inside
        return local

    def _shuffled(self, part: Part, inside: Ints, key: int) -> Ints:
        if part.shards is None or self.window is None:
            return permute(inside, part.size, key)
        shard_order, starts = _shuffled_shards(part, key)
        edges = np.append(starts[: -1 : self.window], part.size)
        mixed = np.empty_like(inside)
        for window, places, values in _groups(np.searchsorted(edges, inside, "right") - 1, inside):
            first, size = edges[window], int(edges[window + 1] - edges[window])
            mixed[places] = first + permute(values - first, size, key_of("window", key, window))
        slot = np.searchsorted(starts, mixed, "right") - 1
        rows: Ints = part.shards[shard_order[slot]] + mixed - starts[slot]
        return rows


@lru_cache(maxsize=64)
def _shuffled_shards(part: Part, key: int) -> tuple[Ints, Ints]:
    """The shards in a new order, and where each then starts."""
    assert part.shards is not None
    sizes = np.diff(part.shards)
    order = permute(np.arange(len(sizes)), len(sizes), key)
    return order, np.append(0, np.cumsum(sizes[order]))


def _groups(labels: Ints, values: Ints) -> Iterator[tuple[int, Ints, Ints]]:
    for label in sorted(set(labels.tolist())):
        places = np.flatnonzero(labels == label)
        yield label, places, values[places]


def _interleave(parts: Sequence[Part], places: Ints, positions: Ints) -> Iterator[tuple[Part, Ints, Ints]]:
    """Deal positions to parts as evenly as a line is drawn on a grid: (part, places, draw numbers in it)."""
    if not len(places):
        return
    if len(parts) == 1:
        yield parts[0], places, positions
        return
    half = len(parts) // 2
    left, total = sum(part.quota for part in parts[:half]), sum(part.quota for part in parts)
    wide = positions.astype(object) if total >= 1 << 31 else positions  # the product must not overflow
    before = ((wide * left + total // 2) // total).astype(np.int64)
    goes_left = ((wide + 1) * left + total // 2) // total > before
    yield from _interleave(parts[:half], places[goes_left], before[goes_left])
    yield from _interleave(parts[half:], places[~goes_left], (positions - before)[~goes_left])
