"""Running the table stages: each source of a pipe gets a table, and a share of the epoch."""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

import pyarrow as pa

from ..core.context import TableContext
from ..core.stage import AnyPipe, Combiner, Source, TableStage
from ..core.table import Table
from ..errors import RecipeError, SampleError
from ..order.quotas import apportion
from .chain import Chain
from .table_cache import repeatable, shared_table


@dataclass
class BuiltTable:
    table: Table
    context: TableContext


def tables_of(pipe: AnyPipe) -> list[Table]:
    return [built.table for built in built_tables(pipe)]


def built_tables(pipe: AnyPipe, problems: list[SampleError] | None = None, spare: float = 0) -> list[BuiltTable]:
    """One for each source, built once. With a list of `problems`, anew, and bad rows go there instead of raising."""
    if pipe.built_tables and problems is None:
        return pipe.built_tables
    found: list[BuiltTable] = []
    try:
        with ExitStack() as building:

            def context(source: Source, number: int) -> TableContext:
                storage = building.enter_context(source.storage.pinning())
                return TableContext(storage, tables_of, number, source.stage_name(), problems=problems, spare=spare)

            _build(Chain(pipe.stages), found, [], context)
    except AttributeError as error:  # from a user's function; `Pipe.__getattr__` would hide it
        raise RecipeError(f"building the table raised {error!r}") from error
    for built in found:
        built.table = built.table.settled()
    pa.default_memory_pool().release_unused()  # of the tables in between
    if problems is None:
        pipe.built_tables[:] = found
    return found


def _build(
    chain: Chain, found: list[BuiltTable], outer: list[TableStage], new: Callable[[Source, int], TableContext]
) -> None:
    first, later, done = len(found), [*chain.table, *outer], 0
    for inner in chain.inner:
        _build(inner, found, later, new)
    if isinstance(source := chain.source, Source):
        context = new(source, first)
        context.excused = [line for stage in later for line in stage.excused(source.storage, first)]
        arguments = repeatable([source, *chain.table])
        done = max(len(arguments) - 1, 0)
        found.append(
            BuiltTable(shared_table(arguments, context, partial(_start, source, chain.table[:done], context)), context)
        )
    for stage in chain.table[done:]:
        _apply(stage, found[first:])


def _start(source: Source, stages: Sequence[TableStage], context: TableContext) -> Table:
    with context.storage:  # so that a `Location` reaches what the source does
        built = BuiltTable(source.table(context), context)
    source.require(isinstance(built.table, Table), "its method `table` must return context.table(rows)")
    for stage in stages:
        _apply(stage, [built])
    return built.table


def _apply(stage: TableStage, sources: Sequence[BuiltTable]) -> None:
    tables = [built.table if stage.adds_columns_only else built.table.settled() for built in sources]
    for built, own, table in zip(sources, stage.for_sources([len(table) for table in tables]), tables, strict=True):
        built.context.stage = stage.stage_name()
        built.table = own.apply(table, built.context)


def quotas_of(chain: Chain, tables: Sequence[Table], capped: bool) -> list[int]:
    """The samples that an epoch draws from each source."""
    remaining = iter(tables)

    def quotas(chain: Chain) -> list[int]:
        if not isinstance(chain.source, Combiner):
            return [len(next(remaining))]
        inner = [quotas(source) for source in chain.inner]
        totals = chain.source.quotas([sum(counts) for counts in inner])
        caps = [most for stage in chain.table if capped and (most := stage.declare().at_most) is not None]
        is_cut = min(caps, default=math.inf) < sum(totals)
        if is_cut:  # `take` may have left a source without samples
            totals = apportion(min(caps), [total * any(counts) for total, counts in zip(totals, inner, strict=True)])
        for place, (total, counts) in enumerate(zip(totals, inner, strict=True)):
            if total and not sum(counts):
                raise RecipeError(f"source {place} of the mix has a weight but no samples. Set its weight to 0.")
            if not is_cut and chain.source.wants(place) and total < sum(map(bool, counts)):
                raise RecipeError(
                    f"{'part of ' * bool(total)}source {place} of the mix would never be seen: an epoch draws "
                    f"{total} samples from it. Raise its weight or epoch_size, or set its weight to 0."
                )
        return [quota for total, counts in zip(totals, inner, strict=True) for quota in apportion(total, counts)]

    return quotas(chain)
