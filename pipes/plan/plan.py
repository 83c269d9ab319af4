"""Everything about a pipe's order that is fixed when a loader is built."""

from typing import Any, NamedTuple

from ..core.arguments import as_list
from ..errors import RecipeError
from ..execute.runner import Runner
from ..order.hashing import key_of
from ..order.order import Order
from ..order.schedule import Schedule
from ..pipe import Pipe
from ..stages.batch.collate import Collate
from ..tensors.dtypes import Dtypes
from . import buckets


class World(NamedTuple):
    rank: int
    size: int


class Plan:
    def __init__(self, pipe: Pipe, seed: int, fixed_epoch: int | None, dtypes: Dtypes) -> None:
        chain, streams = pipe._chain, pipe._streams
        if not len(pipe):
            sources = ", ".join(stream.table.source() for stream in streams)
            raise RecipeError(f"the pipe has no samples. Check its filters, split and weights ({sources}).")
        window = chain.shuffle.window if chain.shuffle else None
        groups = buckets.make_buckets(streams, pipe._quotas, as_list(chain.batch.by), window)
        self.order = Order(groups, seed, chain.shuffle is not None, window)
        self.runner = Runner(streams, self.order, chain.collate or Collate(), dtypes)
        self.fixed_epoch = fixed_epoch
        self.sizes = buckets.batch_sizes(chain.batch, groups)
        self.drop_last = bool(chain.batch.drop_last)
        self.samples = len(pipe)
        # What decides the order, and nothing else. The names are part of the state format.
        self.fingerprint: dict[str, Any] = {
            "seed": seed,
            "samples": sum(len(stream.table) for stream in streams),
            "keys": _short([stream.table.digest() for stream in streams]),
            "shuffle": self.order.shuffle,
            "window": window,
            "fixed_epoch": fixed_epoch,
            "buckets": buckets.digest(groups),
            "weights": _short([[part.quota for part in bucket.parts] for bucket in groups]),
        }
        self._schedules: dict[int, Schedule] = {}

    def schedule(self, world_size: int) -> Schedule:
        if world_size not in self._schedules:
            totals = [bucket.total for bucket in self.order.buckets]
            sizes = [size * world_size for size in self.sizes]
            schedule = Schedule(totals, sizes, self.drop_last, self.order.seed if self.order.shuffle else None)
            if not len(schedule):
                raise RecipeError(
                    f"drop_last leaves no batch: the largest bucket has {max(totals):,} samples, and a step of "
                    f"all {world_size} ranks takes {min(sizes):,} or more. Lower the batch size or unset drop_last."
                )
            self._schedules[world_size] = schedule
        return self._schedules[world_size]

    def global_batch(self, world_size: int) -> str:
        """A digest of what divides an epoch into steps."""
        return _short([self.drop_last, *(size * world_size for size in self.sizes)])

    def epoch_of(self, epoch: int) -> int:
        """Whose order and noise a pass has."""
        return epoch if self.fixed_epoch is None else self.fixed_epoch


def _short(value: object) -> str:
    return f"{key_of(value):016x}"
