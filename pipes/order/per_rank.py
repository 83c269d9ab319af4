"""Steps in which each rank takes a whole batch or pack of its own."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from .hashing import Ints
from .packing import PackLayout
from .schedule import Cursor, Schedule, Share, Step

_AHEAD = 1024  # batches whose turns are worked out together


class PerRankSchedule:
    """The epoch is the list of batches that one rank alone would get, and a step deals the next `world_size`."""

    def __init__(
        self, totals: Sequence[int], sizes: Sequence[int], drop_last: bool, seed: int | None, world_size: int
    ) -> None:
        self.totals, self.drop_last, self.world_size = totals, drop_last, world_size
        self._list = Schedule(totals, sizes, drop_last, seed)

    def __len__(self) -> int:
        return self.steps_left(self.start(0))

    def start(self, epoch: int) -> Cursor:
        return Cursor(epoch, 0, (0,) * len(self.totals))

    def steps_left(self, cursor: Cursor) -> int:
        batches = self._list.steps_left(self._listed(cursor))
        return batches // self.world_size if self.drop_last else -(-batches // self.world_size)

    def dropped(self, cursor: Cursor) -> int:
        """The samples that the rest of the epoch leaves out, if its last batches are of the mean size."""
        short, batches = self._list.dropped(self._listed(cursor)), self._list.steps_left(self._listed(cursor))
        rest = sum(self.totals) - sum(cursor.done) - short
        return short + rest * (batches % self.world_size) // max(batches, 1) if self.drop_last else 0

    def padded(self) -> int:
        return 0 if self.drop_last else -len(self._list) % self.world_size

    def unseen(self) -> int:
        return self._list.unseen()

    def shares(self, cursor: Cursor, epoch: int, rank: int) -> Iterator[Share]:
        """Of each remaining step. A rank that would get nothing repeats one sample of another."""
        while left := self.steps_left(cursor):
            count = min(left, -(-_AHEAD // self.world_size)) * self.world_size
            turns = self._list.turns(np.array(self._listed(cursor).done), epoch, count)
            for start in range(0, len(turns), self.world_size):
                step = turns[start : start + self.world_size]
                place = rank % len(step)
                pieces = self._pieces(self._after(cursor, step[:place], 0), int(step[place]))
                cursor = self._after(cursor, step, 1)
                yield Share(pieces if place == rank else [pieces[-1]._replace(length=1)], place != rank, cursor)

    def skip(self, cursor: Cursor, epoch: int, count: int) -> Cursor:
        turns = self._list.turns(np.array(self._listed(cursor).done), epoch, count * self.world_size)
        return self._after(cursor, turns, count) if count else cursor

    def _listed(self, cursor: Cursor) -> Cursor:
        """Its place in the list."""
        return cursor

    def _after(self, cursor: Cursor, turns: Ints, steps: int) -> Cursor:
        done = cursor.done + np.bincount(turns, minlength=len(self.totals)) * self._list.sizes
        return replace(cursor, step=cursor.step + steps, done=tuple(np.minimum(done, self._list.totals).tolist()))

    def _pieces(self, cursor: Cursor, turn: int) -> list[Step]:
        return [Step(turn, cursor.done[turn], min(int(self._list.sizes[turn]), self.totals[turn] - cursor.done[turn]))]


class PackSchedule(PerRankSchedule):
    """The kinds of pack take turns as buckets do, and each pack takes the next samples of its lengths."""

    def __init__(
        self, kinds: Sequence[PackLayout], totals: Sequence[int], drop_last: bool, seed: int | None, world_size: int
    ) -> None:
        super().__init__([kind.packs for kind in kinds], [1] * len(kinds), drop_last, seed, world_size)
        self.totals, self._kinds = totals, kinds

    def _listed(self, cursor: Cursor) -> Cursor:
        return Cursor(cursor.epoch, cursor.step, cursor.packs or (0,) * len(self._kinds))

    def _after(self, cursor: Cursor, turns: Ints, steps: int) -> Cursor:
        done, packs = list(cursor.done), list(self._listed(cursor).done)
        for kind, taken in zip(*(x.tolist() for x in np.unique(turns, return_counts=True)), strict=True):
            packs[kind] += taken
            for bucket, count in self._kinds[kind].contents.items():
                done[bucket] += taken * count
        return replace(cursor, step=cursor.step + steps, done=tuple(done), packs=tuple(packs))

    def _pieces(self, cursor: Cursor, turn: int) -> list[Step]:
        return [Step(bucket, cursor.done[bucket], count) for bucket, count in self._kinds[turn].contents.items()]
