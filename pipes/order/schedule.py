"""Divides an epoch into steps, and each step between the ranks."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import ClassVar, NamedTuple

import numpy as np

from .hashing import Ints, short_digest
from .pace import Pace
from .packing import PackLayout
from .turns import Turns

_LOOKAHEAD = 1024  # batches whose turns are computed together


@dataclass(frozen=True)
class Cursor:
    """A place between two steps. It is the same on every rank."""

    epoch: int
    step: int  # within the epoch
    done: tuple[int, ...]  # samples that all ranks together have taken from each bucket
    segment: int = 0  # how often the data has changed in this epoch; `done` counts from the last change
    packs: tuple[int, ...] = ()  # packs taken of each layout; empty before the first


class PositionRange(NamedTuple):
    """A run of consecutive positions in one bucket."""

    bucket: int
    start: int
    length: int


class Share(NamedTuple):
    """One rank's part of a step."""

    spans: Sequence[PositionRange]  # a pack has several
    padding: bool  # the rank would get nothing, so it repeats one sample of another rank
    after: Cursor
    slot: int  # the place of its first sample in the step; padding has the place of the sample that it repeats
    step_size: int  # the samples of all ranks in the step, without padding


@dataclass(eq=False)
class Schedule(ABC):
    """The interface of all schedules. A schedule holds no position, and can give any rank's share of any step.

    Where a method takes an `epoch`, that selects the order. It differs from the cursor's if the epoch is fixed.
    """

    totals: Sequence[int]  # the samples of each bucket
    sizes: Sequence[int]  # each bucket's batch size on one rank
    drop_last: bool
    seed: int | None  # None if the pipe is not shuffled
    world_size: int
    pace: Pace | None = field(default=None, kw_only=True)  # None if every queue runs evenly through the epoch

    name: ClassVar[str]  # for messages

    def __len__(self) -> int:
        return self.steps_left(self.start(0))

    def start(self, epoch: int) -> Cursor:
        return Cursor(epoch, 0, (0,) * len(self.totals))

    @abstractmethod
    def steps_left(self, cursor: Cursor) -> int: ...

    @abstractmethod
    def shares(self, cursor: Cursor, epoch: int, rank: int) -> Iterator[Share]:
        """Yield the share of `rank` in each remaining step."""

    @abstractmethod
    def skip(self, cursor: Cursor, epoch: int, count: int) -> Cursor:
        """Return the cursor `count` steps later."""

    @abstractmethod
    def digest(self) -> str:
        """Return a digest of the global batch, which is part of the state format."""

    @abstractmethod
    def padded(self) -> int:
        """Return the number of repeated samples in an epoch, on all ranks together."""

    @abstractmethod
    def why_empty(self) -> str:
        """Explain why `drop_last` leaves no step."""

    def dropped(self) -> int:
        """Return the number of samples that `drop_last` leaves out of an epoch."""
        return int((self._turns.totals % self._turns.sizes).sum()) if self.drop_last else 0

    def unseen(self) -> int:
        """Return the number of buckets that never fill a step, and so are left out entirely."""
        totals = self._turns.totals
        return int(((totals > 0) & (totals < self._turns.sizes)).sum()) if self.drop_last else 0

    def advice(self) -> str:
        """Return a sentence on how to drop or repeat fewer samples, or an empty string."""
        return ""

    @cached_property
    def _turns(self) -> Turns:
        return Turns(self.totals, self.sizes, self.drop_last, self.seed, self.pace)

    def _after(self, cursor: Cursor, counts: Ints, steps: int) -> Cursor:
        """Return the cursor `steps` later, given how many turns each queue has had in them."""
        done = np.minimum(cursor.done + counts * self._turns.sizes, self._turns.totals)
        return replace(cursor, step=cursor.step + steps, done=tuple(done.tolist()))


class SameBucketSchedule(Schedule):
    """Each step takes a global batch from one bucket, and splits it evenly between the ranks."""

    name = "one bucket a step"

    @cached_property
    def _turns(self) -> Turns:
        sizes = [size * self.world_size for size in self.sizes]
        return Turns(self.totals, sizes, self.drop_last, self.seed, self.pace)

    def steps_left(self, cursor: Cursor) -> int:
        return int(self._turns.left(cursor.done).sum())

    def shares(self, cursor: Cursor, epoch: int, rank: int) -> Iterator[Share]:
        done = list(cursor.done)
        for step, bucket in enumerate(self._turns.walk(cursor.done, epoch), cursor.step + 1):
            length = min(self.sizes[bucket] * self.world_size, self.totals[bucket] - done[bucket])
            each, extra = divmod(length, self.world_size)
            owner = rank % length
            slot = owner * each + min(owner, extra)
            span = PositionRange(bucket, done[bucket] + slot, each + (owner < extra))
            done[bucket] += length
            yield Share([span], owner != rank, Cursor(cursor.epoch, step, tuple(done), cursor.segment), slot, length)

    def skip(self, cursor: Cursor, epoch: int, count: int) -> Cursor:
        return self._after(cursor, self._turns.counts(cursor.done, epoch, count), count)

    def digest(self) -> str:
        return short_digest([self.drop_last, *self._turns.sizes.tolist()])

    def padded(self) -> int:
        last = self._turns.totals % self._turns.sizes
        return 0 if self.drop_last else int(np.maximum(self.world_size - last[last > 0], 0).sum())

    def why_empty(self) -> str:
        return (
            f"the largest bucket has {max(self.totals):,} samples, and a step of all {self.world_size} ranks takes "
            f"{min(self.sizes) * self.world_size:,} or more"
        )

    def advice(self) -> str:
        if self.world_size == 1 or len(self.totals) == 1:
            return ""
        return (
            " With per_rank=True, an option of batch and of every recipe, ranks may take different buckets in one step."
        )


class PerRankSchedule(Schedule):
    """The epoch is the list of batches that a single rank would get. Each step deals the next `world_size` of them."""

    name = "per_rank"

    def steps_left(self, cursor: Cursor) -> int:
        batches = self._batches_left(cursor)
        return batches // self.world_size if self.drop_last else -(-batches // self.world_size)

    def shares(self, cursor: Cursor, epoch: int, rank: int) -> Iterator[Share]:
        queues = len(self._turns.totals)
        lookahead = max(_LOOKAHEAD, queues)  # finding turns looks at every queue, so several steps share that cost
        turns = None
        while left := self.steps_left(cursor):
            count = min(left, -(-lookahead // self.world_size)) * self.world_size
            turns = self._turns.upcoming(self._taken(cursor), epoch, count, turns)
            for start in range(0, len(turns), self.world_size):
                step = turns[start : start + self.world_size]
                owner, first = rank % len(step), sum(cursor.done)
                before = self._after(cursor, np.bincount(step[:owner], minlength=queues), 0)
                spans, slot = self._spans(before, int(step[owner])), sum(before.done) - first
                if owner != rank:
                    spans, slot = [spans[-1]._replace(length=1)], slot + sum(span.length for span in spans[:-1])
                cursor = self._after(cursor, np.bincount(step, minlength=queues), 1)
                yield Share(spans, owner != rank, cursor, slot, sum(cursor.done) - first)

    def skip(self, cursor: Cursor, epoch: int, count: int) -> Cursor:
        counts = self._turns.counts(self._taken(cursor), epoch, count * self.world_size)
        return self._after(cursor, counts, count) if count else cursor

    def digest(self) -> str:
        return short_digest([self.drop_last, "per rank", self.world_size, *self.sizes])

    def dropped(self) -> int:
        """Estimate the dropped samples, assuming that the last batches have the mean size."""
        short, batches = super().dropped(), self._batches_left(self.start(0))
        rest = sum(self.totals) - short
        return short + rest * (batches % self.world_size) // max(batches, 1) if self.drop_last else 0

    def padded(self) -> int:
        return 0 if self.drop_last else -self._batches_left(self.start(0)) % self.world_size

    def why_empty(self) -> str:
        return f"the samples do not make a batch for each of {self.world_size} ranks"

    def _batches_left(self, cursor: Cursor) -> int:
        return int(self._turns.left(self._taken(cursor)).sum())

    def _taken(self, cursor: Cursor) -> Sequence[int]:
        """Return the number of items taken from each queue of `_turns`."""
        return cursor.done

    def _spans(self, cursor: Cursor, queue: int) -> list[PositionRange]:
        """Return the samples of the batch that `queue` gives at `cursor`."""
        return [
            PositionRange(queue, cursor.done[queue], min(self.sizes[queue], self.totals[queue] - cursor.done[queue]))
        ]


@dataclass(eq=False)
class PackSchedule(PerRankSchedule):
    """Pack layouts take turns in place of buckets, and each pack takes the next samples of its lengths."""

    layouts: Sequence[PackLayout]

    name = "pack"

    @cached_property
    def _turns(self) -> Turns:
        packs = [layout.packs for layout in self.layouts]
        return Turns(packs, [1] * len(packs), self.drop_last, self.seed, self.pace)

    def _taken(self, cursor: Cursor) -> Sequence[int]:
        return cursor.packs or (0,) * len(self.layouts)

    def _after(self, cursor: Cursor, counts: Ints, steps: int) -> Cursor:
        done, packs = list(cursor.done), list(self._taken(cursor))
        for layout in np.flatnonzero(counts).tolist():
            taken = int(counts[layout])
            packs[layout] += taken
            for bucket, count in self.layouts[layout].contents.items():
                done[bucket] += taken * count
        return replace(cursor, step=cursor.step + steps, done=tuple(done), packs=tuple(packs))

    def _spans(self, cursor: Cursor, queue: int) -> list[PositionRange]:
        return [
            PositionRange(bucket, cursor.done[bucket], count) for bucket, count in self.layouts[queue].contents.items()
        ]
