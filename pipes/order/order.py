"""Maps a position in a bucket's epoch to a row of a source. Ranks, workers and batch sizes have no effect on it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

from .hashing import Ints, key_of, word, words
from .permutation import permute

_BLOCK = 16  # a shuffled mix is rotated within blocks this long, so that no rank is tied to one source
_CHUNK = 1 << 16  # positions at a time, which fit the processor's cache


@dataclass(frozen=True, eq=False)
class Part:
    """The rows that one source has in one bucket, and how many of them an epoch draws."""

    source: int
    size: int
    quota: int
    rows: Ints | None = None  # None means all rows of the source
    shards: Ints | None = None  # where each shard starts among the rows, then `size`; for a windowed shuffle
    stratum: int = 0  # from 1 up where samples have weights: a source has a part for each weight and class
    rounds: Sequence["Part"] = ()  # in a segment: the subsets that are drawn in its place, one after another

    @property
    def number(self) -> int:
        """A number that identifies the part within its bucket."""
        return self.source + (self.stratum << 32)

    def at(self, places: Ints) -> Ints:
        return places if self.rows is None else self.rows[places]


@dataclass(frozen=True, eq=False)
class Bucket:
    """The samples that may share a batch."""

    label: tuple[object, ...]
    parts: Sequence[Part]

    @cached_property
    def total(self) -> int:
        return sum(part.quota for part in self.parts)

    @cached_property
    def has_rare_part(self) -> bool:
        """Whether a part is so rare that some blocks lack it. Rotating the blocks would not bring it to every rank."""
        return any(part.quota * _BLOCK < 2 * self.total for part in self.parts)


@dataclass(frozen=True, eq=False)
class Order:
    """The order of the samples in each epoch, or in the rest of an epoch whose data has changed."""

    buckets: Sequence[Bucket]
    seed: int = 0
    shuffle: bool = False
    window: int | None = None
    is_fair: bool = True  # rare sources reach every rank, and windowed short passes are reshuffled in each epoch
    segment: int = 0  # how often the data has changed in the epoch

    @cached_property
    def total(self) -> int:
        return sum(bucket.total for bucket in self.buckets)

    def locate(self, epoch: int, bucket: int, positions: Ints) -> tuple[Ints, Ints]:
        """Return the source and the row at each of `positions`."""
        parts, total = self.buckets[bucket].parts, self.buckets[bucket].total
        key, jitter = key_of("order", self.seed, epoch, bucket, *([self.segment] if self.segment else [])), None
        if self.shuffle and len(parts) > 1:
            if self.segment or (self.is_fair and self.buckets[bucket].has_rare_part):
                jitter = key_of("jitter", key)
            else:
                block, inside = np.divmod(positions, _BLOCK)
                turn = (words(key, block) % np.uint64(1 << 32)).view(np.int64)
                positions = block * _BLOCK + (inside + turn) % np.minimum(_BLOCK, total - block * _BLOCK)
        sources, rows = np.empty_like(positions), np.empty_like(positions)
        for part, places, draws in _interleave(parts, np.arange(len(positions)), positions, jitter):
            sources[places] = part.source
            rows[places] = self._draw(part, epoch, bucket, draws, word(key, part.number))
        return sources, rows

    def drawn(self, epoch: int, done: Sequence[int], sizes: Sequence[int]) -> list[Ints]:
        """Count how often each row of each source is in the first `done` positions. The sources have `sizes` rows."""
        found: list[list[Ints]] = [[np.empty(0, np.int64)] for _ in sizes]
        for bucket, count in enumerate(done):
            for start in range(0, count, _CHUNK):
                located = self.locate(epoch, bucket, np.arange(start, min(start + _CHUNK, count)))
                for source, _, rows in _groups(*located):
                    found[source].append(rows)
        return [np.bincount(np.concatenate(rows), minlength=size) for rows, size in zip(found, sizes, strict=True)]

    def substitutes(self, epoch: int, bucket: int, position: int, count: int) -> Ints:
        """Return up to `count` distinct positions to try in place of the one that failed."""
        total = self.buckets[bucket].total
        key = key_of("substitute", self.seed, epoch, bucket, position)
        return permute(np.arange(min(count, total)), total, key)

    def _draw(self, part: Part, epoch: int, bucket: int, draws: Ints, key: int) -> Ints:
        """Return the row for each of `draws`. An epoch makes whole passes over the part, and then a short one."""
        rows = np.empty_like(draws)
        if part.rounds:
            starts = np.cumsum([0, *(subset.quota for subset in part.rounds)])
            for number, places, group in _groups(np.searchsorted(starts, draws, "right") - 1, draws):
                rows[places] = self._draw(part.rounds[number], epoch, bucket, group - starts[number], word(key, number))
            return rows
        for number, places, inside in _groups(*np.divmod(draws, part.size)):
            if number == part.quota // part.size:
                inside = self._short_pass(part, epoch, bucket, inside, word(key, number))
            elif self.shuffle:
                inside = _shuffled(part, inside, word(key, number), self.window)
            rows[places] = inside
        return part.at(rows)

    def _short_pass(self, part: Part, epoch: int, bucket: int, inside: Ints, key: int) -> Ints:
        """Return rows of the epoch's short pass, shuffled by `key`.

        Successive epochs take consecutive stretches of one fixed order, so that together they cover the part evenly.
        """
        length, window = part.quota % part.size, self.window
        first, fixed = epoch * length % part.size, key_of("short", self.seed, bucket, part.number)
        if not self.shuffle:
            return (inside + first) % part.size
        if part.shards is None:
            inside = permute(inside, length, key)
        elif self.is_fair:  # the fixed order goes shard by shard, and the stretch's shards make the windows
            inside, window = _shuffled(_stretch(part, fixed, first, length), inside, key, window), 1
        return _shuffled(part, (inside + first) % part.size, fixed, window)


def _shuffled(part: Part, inside: Ints, key: int, window: int | None) -> Ints:
    if part.shards is None or window is None:
        return permute(inside, part.size, key)
    shard_order, starts = _shuffled_shards(part, key)
    edges = np.append(starts[:-1:window], part.size)
    mixed = np.empty_like(inside)
    for number, places, values in _groups(np.searchsorted(edges, inside, "right") - 1, inside):
        first, size = edges[number], int(edges[number + 1] - edges[number])
        mixed[places] = first + permute(values - first, size, key_of("window", key, number))
    slot = np.searchsorted(starts, mixed, "right") - 1
    rows: Ints = part.shards[shard_order[slot]] + mixed - starts[slot]
    return rows


@lru_cache(maxsize=64)
def _shuffled_shards(part: Part, key: int) -> tuple[Ints, Ints]:
    """Return a shuffled order of the shards, and where each starts in it."""
    assert part.shards is not None
    sizes = np.diff(part.shards)
    order = permute(np.arange(len(sizes)), len(sizes), key)
    return order, np.append(0, np.cumsum(sizes[order]))


@lru_cache(maxsize=64)
def _stretch(part: Part, key: int, first: int, length: int) -> Part:
    """Return the `length` rows from `first` on as a part, with the shards shuffled by `key`."""
    starts = (_shuffled_shards(part, key)[1] - first) % part.size
    return Part(part.source, length, length, shards=np.unique([0, *starts[starts < length], length]))


def _groups(labels: Ints, values: Ints) -> Iterator[tuple[int, Ints, Ints]]:
    """Yield each distinct label, with the indices at which it occurs and the `values` there."""
    if (labels == labels[:1]).all():
        groups = [np.arange(len(labels))] if len(labels) else []
    else:
        order = np.argsort(labels, kind="stable")
        groups = np.split(order, np.flatnonzero(np.diff(labels[order])) + 1)
    for places in groups:
        yield int(labels[places[0]]), places, values[places]


def _interleave(
    parts: Sequence[Part], places: Ints, positions: Ints, jitter: int | None
) -> Iterator[tuple[Part, Ints, Ints]]:
    """Deal positions evenly to parts, as Bresenham's algorithm does. Yield each part, its places and its draw numbers.

    With `jitter`, the positions form one run for each draw of the smaller half, which falls at a random place in it.
    """
    if not len(places):
        return
    if len(parts) == 1:
        yield parts[0], places, positions
        return
    half = len(parts) // 2
    left, total = sum(part.quota for part in parts[:half]), sum(part.quota for part in parts)
    wide = positions.astype(object) if total >= 1 << 31 else positions  # the product must not overflow
    if jitter is None:
        before = ((wide * left + total // 2) // total).astype(np.int64)
        goes_left = ((wide + 1) * left + total // 2) // total > before
    else:
        few = min(left, total - left)
        run = ((wide + 1) * few - 1) // total
        run, start, end = (x.astype(np.int64) for x in (run, run * total // few, (run + 1) * total // few))
        chosen = start + (words(word(jitter, 0), run) >> np.uint64(1)).view(np.int64) % (end - start)
        before, goes_left = run + (positions > chosen), positions == chosen
        if few < left:
            before, goes_left = positions - before, ~goes_left
    keys = [None if jitter is None else word(jitter, side) for side in (1, 2)]
    yield from _interleave(parts[:half], places[goes_left], before[goes_left], keys[0])
    yield from _interleave(parts[half:], places[~goes_left], (positions - before)[~goes_left], keys[1])
