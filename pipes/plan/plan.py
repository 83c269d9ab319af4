"""`compile`, the one way from a pipe to something that can run."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from ..core.arguments import as_list
from ..core.stage import AnyPipe, DeviceStage, RowsStage
from ..errors import RecipeError, SampleError
from ..order.hashing import key_of
from ..order.order import Order
from ..order.schedule import Schedule
from ..tensors.dtypes import Dtypes
from . import buckets
from .chain import Chain
from .sources import PlannedSource, keyed
from .tables import BuiltTable, built_tables, quotas_of


def compile(
    pipe: AnyPipe,
    seed: int = 0,
    fixed_epoch: int | None = None,
    problems: list[SampleError] | None = None,
    spare: float = 0,
) -> "Plan":
    """Run the table stages.

    With a list of `problems`, bad rows go there instead of raising. Up to `spare` bad files stay in each table, where
    what it needs of them is known, for a loader that replaces their samples.
    """
    return Plan(Chain(pipe.stages), built_tables(pipe, problems, spare), seed, fixed_epoch)


@dataclass(frozen=True, eq=False)
class Plan:
    """Each part is worked out when it is first asked for."""

    chain: Chain
    tables: list[BuiltTable]
    seed: int
    fixed_epoch: int | None
    first_rules: bool = False  # those of the first release, which had no `apart`, and no cap by `take` on a mix
    _schedules: dict[int, Schedule] = field(default_factory=dict, init=False)

    @cached_property
    def sources(self) -> list[PlannedSource]:
        found = []
        for built, stages in zip(self.tables, self.chain.sample_stages(), strict=True):
            planned = keyed([stage.prepared(built.context.storage) for stage, _ in stages], "sample")
            guarded = [own._replace(later=later) for own, (_, later) in zip(planned, stages, strict=True)]
            found.append(PlannedSource(built.table, built.context.storage, guarded))
        return found

    @cached_property
    def quotas(self) -> list[int]:
        return quotas_of(self.chain, [built.table for built in self.tables], capped=not self.first_rules)

    @cached_property
    def other_rules(self) -> "Plan":
        """A saved run goes on under the rules that it began with."""
        return replace(self, first_rules=not self.first_rules)

    @property
    def samples(self) -> int:
        """Of an epoch."""
        return sum(self.quotas)

    @cached_property
    def order(self) -> Order:
        told = self.chain.order
        groups = buckets.make_buckets(
            self.sources, self.quotas, as_list(told.by), told.window, as_list(None if self.first_rules else told.apart)
        )
        return Order(groups, self.seed, told.shuffle, told.window)

    @cached_property
    def sizes(self) -> list[int]:
        """Of each bucket's batch, on one rank."""
        if not self.samples:
            sources = ", ".join(built.table.where_from() for built in self.tables)
            raise RecipeError(f"the pipe has no samples. Check its filters, split and weights ({sources}).")
        return buckets.batch_sizes(self.chain.order, self.order.buckets)

    @property
    def drop_last(self) -> bool:
        return bool(self.chain.order.drop_last)

    @cached_property
    def after_collate(self) -> tuple[Dtypes, list[RowsStage | DeviceStage]]:
        """The cast that `collate` can apply already, as no stage before it looks at values, and the stages left."""
        stages, renamed = self.chain.after, False
        for place, stage in enumerate(stages):
            declared = stage.declare()
            if declared.casts_to is not None and not (renamed and isinstance(declared.casts_to, Mapping)):
                return declared.casts_to, [*stages[:place], replace(stage, dtype=None), *stages[place + 1 :]]  # type: ignore[type-var]
            if not declared.arranges:
                break
            renamed |= isinstance(stage, RowsStage)
        return None, stages

    @cached_property
    def fingerprint(self) -> dict[str, Any]:
        """What decides the order, and nothing else. The names are part of the state format."""
        numbered = [built.table.records_digest() for built in self.tables if built.table.identifying]
        return {
            "seed": self.seed,
            "samples": sum(len(built.table) for built in self.tables),
            "keys": _short([built.table.digest() for built in self.tables]),
            "shuffle": self.order.shuffle,
            "window": self.order.window,
            "fixed_epoch": self.fixed_epoch,
            "buckets": buckets.digest(self.order.buckets),
            "weights": _short([[part.quota for part in bucket.parts] for bucket in self.order.buckets]),
        } | ({"records": _short(numbered)} if numbered else {})

    def schedule(self, world_size: int) -> Schedule:
        if world_size not in self._schedules:
            sizes = [size * world_size for size in self.sizes]
            totals = [bucket.total for bucket in self.order.buckets]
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
