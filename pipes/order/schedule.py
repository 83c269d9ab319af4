"""From a cursor to the next step, and from a step to each rank's share of it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .hashing import Ints, fractions, key_of, words


@dataclass(frozen=True)
class Cursor:
    epoch: int
    step: int  # within the epoch
    done: tuple[int, ...]  # samples that all ranks together have taken from each bucket
    segment: int = 0  # how often the data has changed in this epoch; `done` counts from the last change
    packs: tuple[int, ...] = ()  # those taken of each kind; empty before the first


class Step(NamedTuple):
    """Consecutive positions of one bucket."""

    bucket: int
    start: int
    length: int

    def share(self, rank: int, world_size: int) -> range:
        """A rank that would get nothing repeats a position of another."""
        each, extra = divmod(self.length, world_size)
        if self.pads(rank):
            rank %= self.length
        first = self.start + rank * each + min(rank, extra)
        return range(first, first + each + (rank < extra))

    def pads(self, rank: int) -> bool:
        return rank >= self.length


class Share(NamedTuple):
    """One rank's part of a step."""

    pieces: Sequence[Step]  # several in a pack
    padding: bool  # it repeats a sample of another rank
    after: Cursor


class Schedule:
    """Each bucket's next step is due at the fraction of the bucket that it reaches; the earliest goes next.

    `sizes` are for all `world_size` ranks together. With a `seed` the due times are jittered, so the turns vary by
    epoch.
    """

    def __init__(
        self, totals: Sequence[int], sizes: Sequence[int], drop_last: bool, seed: int | None, world_size: int = 1
    ) -> None:
        self.totals = np.array(totals, np.int64)
        self.sizes = np.array(sizes, np.int64)
        self.drop_last = drop_last
        self.seed = seed
        self.world_size = world_size
        self._buckets = np.arange(len(totals))

    def __len__(self) -> int:
        return self.steps_left(self.start(0))

    def start(self, epoch: int) -> Cursor:
        return Cursor(epoch, 0, (0,) * len(self.totals))

    def steps_left(self, cursor: Cursor) -> int:
        return int(self._steps(np.array(cursor.done)).sum())

    def dropped(self, cursor: Cursor) -> int:
        """The samples that the rest of the epoch leaves out."""
        return int(((self.totals - cursor.done) % self.sizes).sum()) if self.drop_last else 0

    def padded(self) -> int:
        """The repeats that a whole epoch adds, on all ranks together."""
        last = self.totals % self.sizes
        return 0 if self.drop_last else int(np.maximum(self.world_size - last[last > 0], 0).sum())

    def unseen(self) -> int:
        """The buckets that never fill a step, and so are left out whole."""
        return int(((self.totals > 0) & (self.totals < self.sizes)).sum()) if self.drop_last else 0

    def shares(self, cursor: Cursor, epoch: int, rank: int) -> Iterator[Share]:
        """Of each remaining step."""
        for step, after in self.walk(cursor, epoch):
            own = step.share(rank, self.world_size)
            yield Share([Step(step.bucket, own.start, len(own))], step.pads(rank), after)

    def walk(self, cursor: Cursor, epoch: int) -> Iterator[tuple[Step, Cursor]]:
        """Each remaining step in the order of `epoch`, with the cursor after it."""
        done, step, keys = list(cursor.done), cursor.step, self._keys(epoch)
        totals, sizes = self.totals.tolist(), self.sizes.tolist()
        left = self._steps(np.array(done)).tolist()
        due = np.where(left, self._due(keys, self._buckets, np.array(done)), np.inf)
        last = step + sum(left)
        while step < last:
            bucket = int(due.argmin())
            taken = Step(bucket, done[bucket], min(sizes[bucket], totals[bucket] - done[bucket]))
            done[bucket] += taken.length
            left[bucket] -= 1
            step += 1
            if not left[bucket]:
                due[bucket] = np.inf
            elif len(done) > 1:
                due[bucket] = self._due(keys, np.array([bucket]), np.array([done[bucket]]))[0]
            yield taken, Cursor(cursor.epoch, step, tuple(done), cursor.segment)

    def skip(self, cursor: Cursor, epoch: int, count: int) -> Cursor:
        """The cursor `count` steps on, as `walk` would reach it."""
        done = np.array(cursor.done)
        taken = np.minimum(self._steps(done), count)
        if len(done) > 1:
            taken = np.bincount(self.turns(done, epoch, count), minlength=len(done))
        done = np.minimum(done + taken * self.sizes, self.totals)
        return replace(cursor, step=cursor.step + count, done=tuple(done.tolist()))

    def turns(self, done: Ints, epoch: int, count: int) -> Ints:
        """The bucket of each of the next `count` steps."""
        taken = np.minimum(self._steps(done), count)
        buckets = np.repeat(self._buckets, taken)
        numbers = np.arange(len(buckets)) - np.repeat(np.cumsum(taken) - taken, taken)
        due = self._due(self._keys(epoch), buckets, done[buckets] + numbers * self.sizes[buckets])
        return buckets.take(np.argsort(due, kind="stable")[:count])

    def _steps(self, done: Ints) -> Ints:
        rest = self.totals - done
        return rest // self.sizes if self.drop_last else -(-rest // self.sizes)

    def _keys(self, epoch: int) -> NDArray[np.uint64]:
        return words(key_of("schedule", self.seed, epoch), self._buckets)

    def _due(self, keys: NDArray[np.uint64], buckets: Ints, done: Ints) -> NDArray[np.float64]:
        totals = np.maximum(self.totals[buckets], 1)  # a segment may leave a bucket nothing
        jitter = 0.5 if self.seed is None else fractions(words(keys[buckets], done))
        due: NDArray[np.float64] = (done + jitter * np.minimum(self.sizes[buckets], totals - done)) / totals
        return due
