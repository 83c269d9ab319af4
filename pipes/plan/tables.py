"""Running the table stages: each source of a pipe becomes a stream."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import pyarrow as pa

from ..core.context import TableContext
from ..core.stage import RowsStage, Source, TableStage
from ..core.table import Table
from ..errors import RecipeError, SampleError
from ..order.quotas import apportion
from ..stages.batch.order import Mix
from ..stages.table.exclude import Exclude
from ..storage import Storage
from .chain import Chain


@dataclass
class Tables:
    """What the table stages of a pipe give: an entry for each source, in the order of a mix."""

    tables: list[Table] = field(default_factory=list)
    builds: list[TableContext] = field(default_factory=list)

    @property
    def dropped(self) -> int:
        return sum(sum(context.dropped) for context in self.builds)


@dataclass(frozen=True)
class Stream:
    table: Table
    storage: Storage
    stages: Sequence[tuple[RowsStage, object]]  # each with what identifies it to the random generator


def build_tables(chain: Chain, problems: list[SampleError] | None = None) -> Tables:
    """With a list of `problems`, bad rows are put there and left out, instead of raising."""
    result = Tables()
    _build(chain, result, [], problems)
    result.tables = [table.settled() for table in result.tables]
    pa.default_memory_pool().release_unused()  # of the tables in between
    return result


def _build(chain: Chain, result: Tables, outer: list[Exclude], problems: list[SampleError] | None) -> None:
    first = len(result.tables)
    excludes = outer + [stage for stage in chain.table if isinstance(stage, Exclude)]
    for inner in chain.inner:
        _build(inner, result, excludes, problems)
    if isinstance(chain.source, Source):
        storage = chain.source.storage
        excused = frozenset(entry for stage in excludes for entry in stage.entries(storage, first))
        result.builds.append(TableContext(storage, first, chain.source.stage_name(), excused, problems))
        result.tables.append(chain.source.table(result.builds[-1]))
    for stage in chain.table:
        tables = [table if stage.adds_columns_only else table.settled() for table in result.tables[first:]]
        own: Sequence[TableStage] = stage.for_streams([len(table) for table in tables])
        for place, (each, table) in enumerate(zip(own, tables, strict=True), first):
            result.builds[place].stage = stage.stage_name()
            result.tables[place] = each.apply(table, result.builds[place])


def streams_of(chain: Chain, tables: Tables) -> list[Stream]:
    return [
        Stream(table, context.storage, identified([stage.prepared(context.storage) for stage in stages]))
        for table, context, stages in zip(tables.tables, tables.builds, _sample_stages(chain), strict=True)
    ]


def _sample_stages(chain: Chain) -> list[list[RowsStage]]:
    if isinstance(chain.source, Source):
        return [[*chain.source.first_stages(), *chain.sample]]
    return [[*stages, *chain.sample] for inner in chain.inner for stages in _sample_stages(inner)]


def identified(stages: Sequence[RowsStage], level: str = "sample") -> list[tuple[RowsStage, object]]:
    """A stage is known by its name, its fields and its ordinal among its like: adding another changes nothing."""
    counts: Counter[tuple[str, ...]] = Counter()
    found: list[tuple[RowsStage, object]] = []
    for stage in stages:
        like = (level, stage.random_name(), *stage.fields_written())
        found.append((stage, [*like, counts[like]]))
        counts[like] += stage.is_random()
    return found


def quotas_of(chain: Chain, tables: Sequence[Table]) -> list[int]:
    """The samples that an epoch draws from each stream."""
    remaining = iter(tables)

    def quotas(chain: Chain) -> list[int]:
        if not isinstance(chain.source, Mix):
            return [len(next(remaining))]
        inner = [quotas(source) for source in chain.inner]
        totals = chain.source.quotas([sum(counts) for counts in inner])
        for place, (total, counts) in enumerate(zip(totals, inner, strict=True)):
            if total and not sum(counts):
                raise RecipeError(f"source {place} of the mix has a weight but no samples. Set its weight to 0.")
            if chain.source.wants(place) and total < sum(map(bool, counts)):
                raise RecipeError(
                    f"{'part of ' * bool(total)}source {place} of the mix would never be seen: an epoch draws "
                    f"{total} samples from it. Raise its weight or epoch_size, or set its weight to 0."
                )
        return [quota for total, counts in zip(totals, inner, strict=True) for quota in apportion(total, counts)]

    return quotas(chain)
