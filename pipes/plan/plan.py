"""Compiles a pipe into a `Plan`, which is the only way to run one."""

from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

from ..core.arguments import as_list
from ..core.bad_files import BadFilePolicy
from ..core.stage import AnyPipe, DeviceStage, RowsStage
from ..errors import RecipeError
from ..formats.manifest.numbers import require_clear_numbers
from ..order.hashing import short_digest
from ..order.order import Order
from ..order.pace import bucket_pace, paced_packs
from ..order.packing import pack
from ..order.schedule import PackSchedule, PerRankSchedule, SameBucketSchedule, Schedule
from ..stored import rules as stored_rules
from ..tensors.dtypes import Dtypes
from . import buckets, digests
from .chain import Chain
from .mixing import SourceShare, curve_of, shares_of
from .sizes import batch_sizes, token_counts
from .sources import PlannedSource, with_noise_keys
from .strata import Strata, strata_of
from .tables import BuiltTable, built_tables

_MAX_LOSS = 0.05  # the fraction of an epoch that buckets may repeat or drop before `per_rank` is the default


def compile(
    pipe: AnyPipe,
    seed: int = 0,
    fixed_epoch: int | Literal["auto"] | None = None,
    bad_files: BadFilePolicy | None = None,
) -> "Plan":
    """Run the table stages of `pipe`, and return its plan. By default a bad file raises."""
    return Plan(Chain(pipe.stages), built_tables(pipe, bad_files), seed, fixed_epoch)


@dataclass(frozen=True, eq=False)
class Plan:
    """A pipe's tables, and everything that follows from them. Each property is computed on first use."""

    chain: Chain
    tables: list[BuiltTable]
    seed: int
    given_epoch: int | Literal["auto"] | None
    rules: int = stored_rules.RULES
    _older: dict[int, "Plan"] = field(default_factory=dict, init=False)
    _schedules: dict[tuple[int, bool | None], Schedule] = field(default_factory=dict, init=False)

    @cached_property
    def sources(self) -> list[PlannedSource]:
        found = []
        for built, stages in zip(self.tables, self.chain.sample_stages(), strict=True):
            casts = [stage.declare().casts_to for stage in (*(stage for stage, _ in stages), *self.chain.after)]
            require_clear_numbers(built.table, [name for cast in casts if isinstance(cast, Mapping) for name in cast])
            storage = built.context.storage
            prepared = [stage.for_table(built.table, storage).prepared(storage) for stage, _ in stages]
            planned = with_noise_keys(prepared, "sample")
            guarded = [stage._replace(later=later) for stage, (_, later) in zip(planned, stages, strict=True)]
            found.append(PlannedSource(built.table, storage, guarded))
        return found

    @cached_property
    def shares(self) -> list[SourceShare]:
        return shares_of(self.chain, self.tables, self.strata, capped=self.rules >= stored_rules.CAPPED_MIXES)

    @cached_property
    def quotas(self) -> list[int]:
        """The number of samples that an epoch draws from each source."""
        return [share.quota for share in self.shares]

    @cached_property
    def strata(self) -> list[Strata | None]:
        return [strata_of(built.table) for built in self.tables]

    def under(self, rules: int) -> "Plan":
        """Return the plan for a saved run, which keeps the rules that it began with."""
        if rules == self.rules:
            return self
        if rules not in self._older:
            tables = list(self.tables)
            for number, built in enumerate(tables):
                if (table := stored_rules.table_under(rules, built.table)) is not built.table:
                    tables[number] = replace(built, table=table)
            self._older[rules] = replace(self, rules=rules, tables=tables)
        return self._older[rules]

    def older_variants(self) -> list["Plan"]:
        """Return the plans under older rules that have other keys, buckets or quotas than this one."""
        found = [self.under(2)] if any(stored_rules.has_record_keys(built.table) for built in self.tables) else []
        with suppress(RecipeError):
            if (self.chain.order.apart or self.under(1).quotas != self.quotas) and self.under(1).fingerprint:
                found.append(self.under(1))
        return found

    @cached_property
    def fixed_epoch(self) -> int | None:
        """The epoch whose order and noise every pass has. By default that is 0 for validation, and otherwise none."""
        if self.given_epoch != "auto":
            return self.given_epoch
        is_held_out = all(any(split.side != "train" for split in built.table.splits) for built in self.tables)
        return 0 if is_held_out and self.rules >= stored_rules.FIXED_VALIDATION else None

    @property
    def samples(self) -> int:
        """The number of samples in one epoch."""
        return sum(self.quotas)

    @cached_property
    def order(self) -> Order:
        settings = self.chain.order
        by, apart = as_list(settings.by), as_list(settings.apart if self.rules >= stored_rules.APART_BUCKETS else None)
        groups = buckets.make_buckets(self.sources, self.quotas, by, settings.window, apart, self.strata)
        order = stored_rules.order_under(self.rules, groups, self.seed, settings.shuffle, settings.window)
        return replace(order, curve=curve_of(self.shares))

    @cached_property
    def sizes(self) -> list[int]:
        """The batch size of each bucket, on one rank."""
        if not self.samples:
            sources = ", ".join(built.table.origin_name() for built in self.tables)
            raise RecipeError(f"the pipe has no samples. Check its filters, split and weights ({sources}).")
        return batch_sizes(self.chain.order, self.order.buckets, self.sources)

    @property
    def drop_last(self) -> bool:
        return bool(self.chain.order.drop_last)

    @cached_property
    def after_collate(self) -> tuple[Dtypes, list[RowsStage | DeviceStage]]:
        """The cast that `collate` can apply early, because no stage before it reads values, and the other stages."""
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
        return [] if packing is None else token_counts(packing, self.order.buckets, self.sources)

    @cached_property
    def fingerprint(self) -> dict[str, Any]:
        """The values that decide the order, and no others. The names are part of the state format."""
        packing, names = self.chain.order.packing, self.chain.names()
        numbered = [built.digests[1] for built in self.tables if built.digests[1]]
        contents = [built.contents for built in self.tables]
        splits = [short_digest([split.arguments for split in built.table.splits])[:8] for built in self.tables]
        quotas, curve = [[part.quota for part in bucket.parts] for bucket in self.order.buckets], self.order.curve
        found: dict[str, Any] = {
            "seed": self.seed,
            "samples": sum(len(built.table) for built in self.tables),
            "keys": short_digest([built.digests[0] for built in self.tables]),
            "shuffle": self.order.shuffle,
            "window": self.order.window,
            "fixed_epoch": self.fixed_epoch,
            "buckets": digests.buckets_digest(self.order.buckets),
            "weights": short_digest([*quotas, asdict(curve)] if curve else quotas),
            "packs": packing and short_digest([packing.max_tokens, self.lengths, self._packed_together]),
            "contents": short_digest(contents) if any(contents) and None not in contents else None,
            "splits": dict(sorted(Counter(splits).items())),
        }
        if numbered:
            found["records"] = short_digest(numbered)
        if encoders := sorted(version for built in self.tables for version in built.table.encoders):
            found["encoders"] = encoders
        if ungrouped := sum(built.table.lacks_groups and bool(built.table.splits) for built in self.tables):
            found["ungrouped"] = ungrouped
        if any(names):
            found["names"] = short_digest(names)
        if any(origins := digests.origin_digests(self.tables, names)):
            found["origins"] = origins
        return found | {"order": digests.order_digest(self.order)}

    def schedule(self, world_size: int, per_rank: bool | None = None) -> Schedule:
        """Return the schedule of a whole epoch. `per_rank` is the choice that a resumed run has stored."""
        if (world_size, per_rank) not in self._schedules:
            schedule = self.schedule_of(self.order, world_size, per_rank)
            if not len(schedule):
                raise RecipeError(
                    f"drop_last leaves no batch: {schedule.why_empty()}. Each accumulated batch counts as a rank. "
                    "Lower the batch size or the accumulation, or unset drop_last."
                )
            self._schedules[world_size, per_rank] = schedule
        return self._schedules[world_size, per_rank]

    def schedule_of(self, order: Order, world_size: int, per_rank: bool | None = None) -> Schedule:
        """Build the schedule for the plan's order or a segment's. No other code knows the kinds of schedule."""
        if per_rank is None or self.chain.order.per_rank is not None:
            per_rank = self.per_rank_for(world_size)
        return self._build_schedule(order, world_size, per_rank)

    def per_rank_for(self, world_size: int) -> bool:
        """Return the pipe's `per_rank`. If it is unset, return whether a new run on `world_size` ranks needs it."""
        settings = self.chain.order
        if settings.per_rank is not None or self.rules < stored_rules.AUTOMATIC_PER_RANK:
            return bool(settings.per_rank)
        if settings.packing is not None or len(self.order.buckets) == 1:
            return False
        schedules = (self._build_schedule(self.order, world_size, per_rank) for per_rank in (False, True))
        loss, loss_per_rank = (schedule.dropped() + schedule.padded() for schedule in schedules)
        # An epoch's last step can cost about one sample for each rank even without buckets.
        return loss > max(_MAX_LOSS * self.samples, loss_per_rank, world_size)

    def _build_schedule(self, order: Order, world_size: int, per_rank: bool) -> Schedule:
        packing, totals = self.chain.order.packing, [bucket.total for bucket in order.buckets]
        arguments = totals, self.sizes, self.drop_last, order.seed if order.shuffle else None, world_size
        if packing is not None:
            layouts, pace = paced_packs(
                order, lambda counts: pack(self.lengths, counts, packing.max_tokens, self._packed_together)
            )
            return PackSchedule(*arguments, layouts, pace=pace)
        return (PerRankSchedule if per_rank else SameBucketSchedule)(*arguments, pace=bucket_pace(order))

    def epoch_of(self, epoch: int) -> int:
        """Return the epoch whose order and noise pass number `epoch` uses."""
        return epoch if self.fixed_epoch is None else self.fixed_epoch

    @cached_property
    def _packed_together(self) -> list[list[int]]:
        """The groups of buckets that differ only in their length, and so may share a pack."""
        groups: dict[str, list[int]] = {}
        for number, bucket in enumerate(self.order.buckets):
            groups.setdefault(repr(bucket.label[:-1]), []).append(number)
        return list(groups.values())
