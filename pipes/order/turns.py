"""Decides in which order the buckets take their turns in an epoch."""

from collections.abc import Iterator, Sequence

import numpy as np

from .curve import GOLDEN, ONE
from .hashing import Ints, Words, fractions, key_of, words
from .interleave import Floats
from .pace import Pace

_CHUNK = 256  # turns that are computed together


class Turns:
    """Interleaves queues of `totals` items. A turn takes up to `sizes` items from one queue.

    A queue's next turn is due at the fraction of the queue that it reaches, and the earliest is next. With a `seed`
    the due times are jittered, so the turns vary by epoch. `done` is the number of items taken from each queue.
    With a `pace`, that decides when a queue reaches each fraction. The queues then share their jitter, and each adds
    its own offset, so that many queues of one turn each are spread evenly instead of at random.
    """

    def __init__(
        self, totals: Sequence[int], sizes: Sequence[int], drop_last: bool, seed: int | None, pace: Pace | None = None
    ) -> None:
        self.totals = np.array(totals, np.int64)
        self.sizes = np.array(sizes, np.int64)
        self._drop_last, self._seed, self._pace = drop_last, seed, pace
        self._queues = np.arange(len(totals))
        # Where in its turn a queue is due without a seed. At one point, all short queues would come in a row.
        self._fixed = (0.5 + self._queues * (GOLDEN / ONE if pace else 0)) % 1

    def left(self, done: Sequence[int]) -> Ints:
        """Return the number of turns that each queue has left."""
        rest = self.totals - done
        return rest // self.sizes if self._drop_last else -(-rest // self.sizes)

    def upcoming(self, done: Sequence[int], epoch: int, count: int, previous: Ints | None = None) -> Ints:
        """Return the queue of each of the next `count` turns. The `previous` turns only serve to find them faster."""
        left, keys, start = self.left(done), self._keys(epoch), np.array(done)
        limit = np.minimum(left, count)
        # Only a few more turns than each queue's share are sorted. A queue that gets all of them may be due for more.
        wanted = (left * (count / max(int(left.sum()), 1))).astype(np.int64) + 3
        if self._pace and previous is not None:  # under a schedule, they are a better guess at the current shares
            wanted = np.bincount(previous, minlength=len(left)) + 3
        while True:
            taken = np.minimum(wanted, limit)
            queues = np.repeat(self._queues, taken)
            numbers = np.arange(len(queues)) - np.repeat(np.cumsum(taken) - taken, taken)
            reached = start[queues] + numbers * self.sizes[queues]
            if self._pace:
                due = self._pace.due_together(start, queues, reached, *self._inside(keys, queues, reached))
            else:
                due = self._due(keys, queues, reached)
            turns = queues.take(np.argsort(due, kind="stable")[:count])
            is_short = (np.bincount(turns, minlength=len(left)) == taken) & (taken < limit)
            if not is_short.any():
                return turns
            wanted[is_short] *= 4

    def counts(self, done: Sequence[int], epoch: int, count: int) -> Ints:
        """Return how many of the next `count` turns each queue gets."""
        if len(done) == 1:
            return np.minimum(self.left(done), count)
        return np.bincount(self.upcoming(done, epoch, count), minlength=len(done))

    def walk(self, done: Sequence[int], epoch: int) -> Iterator[int]:
        """Yield the queue of each remaining turn, computing one or a few at a time."""
        if self._pace:
            yield from self._walk_in_chunks(done, epoch)
            return
        keys, left, taken = self._keys(epoch), self.left(done).tolist(), np.array(done)
        due = np.where(left, self._due(keys, self._queues, taken), np.inf)
        for _ in range(sum(left)):
            queue = int(due.argmin())
            left[queue] -= 1
            if not left[queue]:
                due[queue] = np.inf
            elif len(left) > 1:
                taken[queue] += self.sizes[queue]
                due[queue] = self._due(keys, np.array([queue]), taken[queue : queue + 1])[0]
            yield queue

    def _walk_in_chunks(self, done: Sequence[int], epoch: int) -> Iterator[int]:
        while len(turns := self.upcoming(done, epoch, _CHUNK)):
            yield from turns.tolist()
            done = np.minimum(done + np.bincount(turns, minlength=len(done)) * self.sizes, self.totals).tolist()

    def _keys(self, epoch: int) -> Words:
        owners = np.zeros_like(self._queues) if self._pace else self._queues
        return words(key_of("schedule", self._seed, epoch), owners)

    def _due(self, keys: Words, queues: Ints, done: Ints) -> Floats:
        inside, _ = self._inside(keys, queues, done)
        due: Floats = (done + inside) / np.maximum(self.totals[queues], 1)  # a bucket can be empty in a segment
        return due

    def _inside(self, keys: Words, queues: Ints, done: Ints) -> tuple[Floats, Ints]:
        """Return how many items into each turn it is due, and the turn's length."""
        lengths = np.minimum(self.sizes[queues], self.totals[queues] - done)
        if self._seed is None:
            return self._fixed[queues] * lengths, lengths
        jitter = fractions(words(keys[queues], done))
        if self._pace:
            jitter = np.modf(jitter + self._fixed[queues])[0]
        return jitter * lengths, lengths
