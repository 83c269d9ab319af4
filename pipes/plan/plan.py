"""`compile`, the one way from a pipe to something that can run."""

from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

from ..core.arguments import as_list
from ..core.stage import AnyPipe, DeviceStage, RowsStage
from ..core.table import RECORD
from ..errors import RecipeError, SampleError
from ..formats.manifest.numbers import require_clear_numbers
from ..order.hashing import key_of
from ..order.order import RULES, Order
from ..order.packing import pack
from ..order.per_rank import PackSchedule, PerRankSchedule
from ..order.schedule import Schedule
from ..tensors.dtypes import Dtypes
from . import buckets
from .chain import Chain
from .sources import PlannedSource, with_noise_keys
from .strata import Strata, strata_of
from .tables import BuiltTable, built_tables, quotas_of


def compile(
    pipe: AnyPipe,
    seed: int = 0,
    fixed_epoch: int | Literal["auto"] | None = None,
    problems: list[SampleError] | None = None,
    spare: float = 0,
    drops_bad: bool = False,
) -> "Plan":
    """Run the table stages.

    With a list of `problems`, bad rows go there instead of raising. Up to `spare` bad files stay in each table, where
    what it needs of them is known, for a loader that replaces their samples. With `drops_bad` they are left out.
    """
    return Plan(Chain(pipe.stages), built_tables(pipe, problems, spare, drops_bad), seed, fixed_epoch)


@dataclass(frozen=True, eq=False)
class Plan:
    """Each part is worked out when it is first asked for."""

    chain: Chain
    tables: list[BuiltTable]
    seed: int
    given_epoch: int | Literal["auto"] | None
    rules: int = RULES
    _older: dict[int, "Plan"] = field(default_factory=dict, init=False)
    _schedules: dict[int, Schedule | PerRankSchedule] = field(default_factory=dict, init=False)

    @cached_property
    def sources(self) -> list[PlannedSource]:
        found = []
        for built, stages in zip(self.tables, self.chain.sample_stages(), strict=True):
            casts = [stage.declare().casts_to for stage in (*(stage for stage, _ in stages), *self.chain.after)]
            require_clear_numbers(built.table, [name for cast in casts if isinstance(cast, Mapping) for name in cast])
            planned = with_noise_keys([stage.prepared(built.context.storage) for stage, _ in stages], "sample")
            guarded = [own._replace(later=later) for own, (_, later) in zip(planned, stages, strict=True)]
            found.append(PlannedSource(built.table, built.context.storage, guarded))
        return found

    @cached_property
    def quotas(self) -> list[int]:
        sizes = [x.total if x else len(built.table) for built, x in zip(self.tables, self.strata, strict=True)]
        return quotas_of(self.chain, sizes, capped=self.rules > 1)

    @cached_property
    def strata(self) -> list[Strata | None]:
        return [strata_of(built.table) for built in self.tables]

    def under(self, rules: int) -> "Plan":
        """Return the plan for a saved run, which keeps the rules that it began with."""
        if rules == self.rules:
            return self
        if rules not in self._older:
            tables = [
                replace(x, table=x.table.without(RECORD)) if RECORD in x.table.data.column_names else x
                for x in self.tables
            ]
            self._older[rules] = replace(self, rules=rules, tables=tables)
        return self._older[rules]

    def older_variants(self) -> list["Plan"]:
        """Return the plans under older rules that have other keys, buckets or quotas than this one."""
        found = [self.under(2)] if any(RECORD in built.table.data.column_names for built in self.tables) else []
        with suppress(RecipeError):
            if (self.chain.order.apart or self.under(1).quotas != self.quotas) and self.under(1).fingerprint:
                found.append(self.under(1))
        return found

    @cached_property
    def fixed_epoch(self) -> int | None:
        """The epoch whose order and noise every pass has. By default that is 0 for validation, and otherwise none."""
        if self.given_epoch != "auto":
            return self.given_epoch
        is_held_out = all(any(split[0] != "train" for split in built.table.splits) for built in self.tables)
        return 0 if is_held_out and self.rules > 2 else None

    @property
    def samples(self) -> int:
        """Of an epoch."""
        return sum(self.quotas)

    @cached_property
    def order(self) -> Order:
        told = self.chain.order
        apart = as_list(told.apart if self.rules > 1 else None)
        groups = buckets.make_buckets(self.sources, self.quotas, as_list(told.by), told.window, apart, self.strata)
        return Order(groups, self.seed, told.shuffle, told.window, self.rules)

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
    def lengths(self) -> list[int]:
        """The tokens of a sample in each bucket, if samples are packed."""
        packing = self.chain.order.packing
        return [] if packing is None else buckets.token_counts(packing, self.order.buckets, self.sources)

    @cached_property
    def fingerprint(self) -> dict[str, Any]:
        """What decides the order, and nothing else. The names are part of the state format."""
        told, names = self.chain.order, self.chain.names()
        numbered = [built.digests[1] for built in self.tables if built.digests[1]]
        contents = [built.contents for built in self.tables]
        splits = [short_digest([split[:4] for split in built.table.splits])[:8] for built in self.tables]
        found = {
            "seed": self.seed,
            "samples": sum(len(built.table) for built in self.tables),
            "keys": short_digest([built.digests[0] for built in self.tables]),
            "shuffle": self.order.shuffle,
            "window": self.order.window,
            "fixed_epoch": self.fixed_epoch,
            "buckets": buckets.digest(self.order.buckets),
            "weights": short_digest([[part.quota for part in bucket.parts] for bucket in self.order.buckets]),
            "packs": told.packing and short_digest([told.packing.max_tokens, self.lengths, self._packed_together]),
            "contents": short_digest(contents) if any(contents) and None not in contents else None,
            "splits": dict(sorted(Counter(splits).items())),
        }
        return (
            found
            | ({"records": short_digest(numbered)} if numbered else {})
            | ({"names": short_digest(names)} if any(names) else {})
        )

    def schedule(self, world_size: int) -> Schedule | PerRankSchedule:
        """Of a whole epoch."""
        if world_size not in self._schedules:
            schedule = self.schedule_of(self.order, world_size)
            if not len(schedule):
                largest = max(bucket.total for bucket in self.order.buckets)
                cause = (
                    f"the samples do not make a batch for each of {world_size} ranks"
                    if self.chain.order.per_rank
                    else f"the largest bucket has {largest:,} samples, and a step of all {world_size} ranks takes "
                    f"{min(self.sizes) * world_size:,} or more"
                )
                raise RecipeError(f"drop_last leaves no batch: {cause}. Lower the batch size or unset drop_last.")
            self._schedules[world_size] = schedule
        return self._schedules[world_size]

    def schedule_of(self, order: Order, world_size: int) -> Schedule | PerRankSchedule:
        """For its own order, or that of a segment."""
        told, sizes = self.chain.order, self.sizes
        totals, seed = [bucket.total for bucket in order.buckets], order.seed if order.shuffle else None
        if told.packing is not None:
            kinds = pack(self.lengths, totals, told.packing.max_tokens, self._packed_together)
            return PackSchedule(kinds, totals, self.drop_last, seed, world_size)
        if told.per_rank:
            return PerRankSchedule(totals, sizes, self.drop_last, seed, world_size)
        return Schedule(totals, [size * world_size for size in sizes], self.drop_last, seed, world_size)

    def global_batch(self, world_size: int) -> str:
        """A digest of what divides an epoch into steps."""
        if self.chain.order.per_rank:
            return short_digest([self.drop_last, "per rank", world_size, *self.sizes])
        return short_digest([self.drop_last, *(size * world_size for size in self.sizes)])

    def epoch_of(self, epoch: int) -> int:
        """Whose order and noise a pass has."""
        return epoch if self.fixed_epoch is None else self.fixed_epoch

    @cached_property
    def _packed_together(self) -> list[list[int]]:
        """The buckets that differ only in their length."""
        groups: dict[str, list[int]] = {}
        for number, bucket in enumerate(self.order.buckets):
            groups.setdefault(repr(bucket.label[:-1]), []).append(number)
        return list(groups.values())


def short_digest(value: object) -> str:
    return f"{key_of(value):016x}"
