"""Maps a position in a bucket's epoch to a row of a source. Ranks, workers and batch sizes have no effect on it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import groupby

import numpy as np

from .curve import ONE, Curve
from .hashing import Ints, Words, key_of, word, words
from .interleave import Interleaving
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
    lag: int = 0  # in a segment: how far it was behind its share at the change, in units of 1 / `ONE` samples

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
    def lag(self) -> int:
        return sum(part.lag for part in self.parts)

    @cached_property
    def interleaving(self) -> Interleaving:
        return Interleaving([part.quota for part in self.parts], [part.lag for part in self.parts])

    @cached_property
    def has_rare_part(self) -> bool:
        """Whether a part is so rare that some blocks lack it. Rotating the blocks would not bring it to every rank."""
        return any(part.quota * _BLOCK < 2 * self.total for part in self.parts)


class Phases:
    """Divides a bucket's positions into the phases of a curve, and those of each phase between the sources."""

    def __init__(self, bucket: Bucket, number: int, curve: Curve) -> None:
        groups = [list(parts) for _, parts in groupby(bucket.parts, lambda part: part.source)]
        lags = [sum(part.lag for part in parts) for parts in groups]
        counts = [
            curve.counts(parts[0].source, sum(part.quota for part in parts), number, lag)
            for parts, lag in zip(groups, lags, strict=True)
        ]
        self._counts = np.array(counts, np.int64).reshape(len(groups), len(curve.times)).T  # [phases + 1, sources]
        self._firsts = np.cumsum([0, *map(len, groups)])  # each source's first part
        self._lags = lags
        self.starts: Ints = self._counts.sum(axis=1)  # each phase's first position, then the bucket's total

    @cached_property
    def _interleaving(self) -> Interleaving:
        quotas = np.diff(self._counts, axis=0)
        return Interleaving(quotas.ravel().tolist(), self._lags * len(quotas))

    def deal(self, positions: Ints, jitter: Words | None) -> tuple[Ints, Ints, Ints]:
        """Return each position's draw number in its source, and the range of parts that the source has."""
        phase, width = np.searchsorted(self.starts, positions, "right") - 1, len(self._lags)
        keys = None if jitter is None else words(~jitter, phase)
        slot, draws = self._interleaving.deal(positions - self.starts[phase], phase * width, (phase + 1) * width, keys)
        source = slot % width
        return self._counts[phase, source] + draws, self._firsts[source], self._firsts[source + 1]


@dataclass(frozen=True, eq=False)
class Order:
    """The order of the samples in each epoch, or in the rest of an epoch whose data has changed."""

    buckets: Sequence[Bucket]
    seed: int = 0
    shuffle: bool = False
    window: int | None = None
    is_fair: bool = True  # rare sources reach every rank, and windowed short passes are reshuffled in each epoch
    segment: int = 0  # how often the data has changed in the epoch
    curve: Curve | None = None  # None if every source has a constant rate

    @cached_property
    def total(self) -> int:
        return sum(bucket.total for bucket in self.buckets)

    def time_at(self, delivered: int) -> int:
        """Return the fraction of the order that `delivered` samples are, in units of 1 / `ONE`."""
        return delivered * ONE // max(self.total, 1)

    def given_at(self, source: int, time: int) -> int:
        """Return the fraction of its quota that `source` should have given at `time`."""
        return self.curve.at(source, time) if self.curve else time

    def phases(self, bucket: int) -> Phases:
        assert self.curve is not None
        if bucket not in self._phases:
            self._phases[bucket] = Phases(self.buckets[bucket], bucket, self.curve)
        return self._phases[bucket]

    def locate(self, epoch: int, bucket: int, positions: Ints) -> tuple[Ints, Ints]:
        """Return the source and the row at each of `positions`."""
        parts = self.buckets[bucket].parts
        key = key_of("order", self.seed, epoch, bucket, *([self.segment] if self.segment else []))
        if len(parts) == 1:
            rows = self._draw(parts[0], epoch, bucket, positions, word(key, parts[0].number))
            return np.full_like(positions, parts[0].source), rows
        sources, rows = np.empty_like(positions), np.empty_like(positions)
        for index, places, draws in _groups(*self._deal(bucket, positions, key)):
            sources[places] = parts[index].source
            rows[places] = self._draw(parts[index], epoch, bucket, draws, word(key, parts[index].number))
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

    def substitutes(self, epoch: int, bucket: int, position: int, source: int, count: int) -> Iterator[tuple[int, int]]:
        """Yield (source, row) pairs to try in place of a sample of `source` that failed.

        In a scheduled mix those of the same source come first, because another may have no weight at this point.
        """
        key = key_of("substitute", self.seed, epoch, bucket, position)
        if self.curve:
            parts = [part for part in self.buckets[bucket].parts if part.source == source]
            edges = np.cumsum([0, *(part.size for part in parts)])
            for place in permute(np.arange(min(count, edges[-1])), int(edges[-1]), key):
                index = int(np.searchsorted(edges, place, "right")) - 1
                yield source, parts[index].at(place - edges[index : index + 1])[0]
        total = self.buckets[bucket].total
        yield from zip(*self.locate(epoch, bucket, permute(np.arange(min(count, total)), total, key)), strict=True)

    @cached_property
    def _phases(self) -> dict[int, Phases]:
        return {}

    def _deal(self, number: int, positions: Ints, key: int) -> tuple[Ints, Ints]:
        """Return the index of each position's part in its bucket, and its draw number in that part."""
        bucket, jitter = self.buckets[number], None
        if self.shuffle and (self.segment or self.curve or (self.is_fair and bucket.has_rare_part)):
            jitter = np.full(len(positions), key_of("jitter", key), np.uint64)
        elif self.shuffle:
            block, inside = np.divmod(positions, _BLOCK)
            turn = (words(key, block) % np.uint64(1 << 32)).view(np.int64)
            positions = block * _BLOCK + (inside + turn) % np.minimum(_BLOCK, bucket.total - block * _BLOCK)
        if self.curve:
            positions, low, high = self.phases(number).deal(positions, jitter)
        else:
            low, high = np.zeros_like(positions), np.full_like(positions, len(bucket.parts))
        return bucket.interleaving.deal(positions, low, high, jitter)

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
