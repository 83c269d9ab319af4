"""Runs a pipe's sources and table stages, which gives each source a table and a share of the epoch."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property, partial

import pyarrow as pa

from ..core.bad_files import BadFilePolicy, Exclusions
from ..core.context import TableContext
from ..core.stage import AnyPipe, Combiner, Source, TableStage
from ..core.table import Table
from ..core.trust import expect_servers
from ..errors import RecipeError
from ..order.quotas import apportion
from ..stored.report_rows import bad_file_suffixes, with_matches
from .chain import Chain
from .table_cache import repeatable, shared_table


@dataclass
class BuiltTable:
    """The table of one source, and the context that it was built in."""

    table: Table
    context: TableContext

    @cached_property
    def digests(self) -> tuple[str, str | None]:
        """Return the digest of its keys, and that of its records if the keys are only row numbers."""
        return self.table.digest(), self.table.records_digest() if self.table.identifying else None

    @cached_property
    def contents(self) -> str | None:
        return self.table.contents_digest()


def tables_of(pipe: AnyPipe) -> list[Table]:
    return [built.table for built in built_tables(pipe)]


def built_tables(pipe: AnyPipe, bad_files: BadFilePolicy | None = None) -> list[BuiltTable]:
    """Return a table for each source. The pipe keeps them, unless `bad_files` collects errors for a check."""
    policy = bad_files or BadFilePolicy()
    if pipe.built_tables and not policy.is_collecting:
        return pipe.built_tables
    chain = Chain(pipe.stages)
    found: list[BuiltTable] = []
    try:
        with ExitStack() as pinned:
            _build(chain, [], found, policy, pinned)
    except AttributeError as error:  # from a user's function; `Pipe.__getattr__` would hide it
        raise RecipeError(f"building the table raised {error!r}") from error
    for built in found:
        built.table = built.table.settled()
        expect_servers(built.context.storage, built.table)
    for stage in _table_stages(chain):
        stage.check_result([(built.table, built.context) for built in found])
    pa.default_memory_pool().release_unused()  # frees the intermediate tables
    if not policy.is_collecting:
        pipe.built_tables[:] = found
    return found


def _table_stages(chain: Chain) -> list[TableStage]:
    return [*(stage for inner in chain.inner for stage in _table_stages(inner)), *chain.table]


def _build(
    chain: Chain, outer_stages: list[TableStage], found: list[BuiltTable], policy: BadFilePolicy, pinned: ExitStack
) -> None:
    """Append the tables of the chain's sources to `found`. `outer_stages` are those of the mixes around it."""
    first, stages, num_done = len(found), [*chain.table, *outer_stages], 0
    for inner in chain.inner:
        _build(inner, stages, found, policy, pinned)
    if isinstance(source := chain.source, Source):
        storage = pinned.enter_context(source.storage.pinning())
        exclusions = Exclusions([line for stage in stages for line in stage.excluded_reports(source.storage, first)])
        context = TableContext(storage, tables_of, first, source.stage_name(), replace(policy), exclusions)
        arguments = repeatable([source, *chain.table])
        num_done = max(len(arguments) - 1, 0)
        table = shared_table(arguments, context, partial(_run_source, source, chain.table[:num_done], context))
        if not exclusions.file_suffixes:  # the table may have come from the cache
            exclusions.file_suffixes = bad_file_suffixes(table, exclusions.lines)
        found.append(BuiltTable(table, context))
    for stage in chain.table[num_done:]:
        _apply(stage, found[first:])


def _run_source(source: Source, stages: Sequence[TableStage], context: TableContext) -> Table:
    with context.storage:  # so that a `Location` uses the source's storage options
        built = BuiltTable(source.table(context), context)
    source.require(isinstance(built.table, Table), "its method `table` must return context.table(rows)")
    context.exclusions.file_suffixes = bad_file_suffixes(built.table, context.exclusions.lines)
    for stage in stages:
        _apply(stage, [built])
    return built.table


def _apply(stage: TableStage, sources: Sequence[BuiltTable]) -> None:
    tables = [built.table for built in sources]
    if not stage.adds_columns_only:
        tables = [with_matches(built.table, built.context.exclusions.lines).settled() for built in sources]
    stages = stage.for_sources([len(table) for table in tables])
    for built, source_stage, table in zip(sources, stages, tables, strict=True):
        built.context.stage = stage.stage_name()
        expect_servers(built.context.storage, table)
        built.table = source_stage.apply(table, built.context)


def quotas_of(chain: Chain, sizes: Sequence[int], capped: bool) -> list[int]:
    """Return how many samples an epoch draws from each source, given the `sizes` of one pass over each."""
    remaining = iter(sizes)

    def quotas(chain: Chain) -> list[int]:
        if not isinstance(chain.source, Combiner):
            return [next(remaining)]
        inner = [quotas(source) for source in chain.inner]
        totals = chain.source.quotas([sum(counts) for counts in inner])
        caps = _caps(chain) if capped else []
        is_cut = min(caps, default=math.inf) < sum(totals)
        if is_cut:  # `take` may have left a source without samples
            totals = apportion(min(caps), [total * any(counts) for total, counts in zip(totals, inner, strict=True)])
        for index, (total, counts) in enumerate(zip(totals, inner, strict=True)):
            if total and not sum(counts):
                raise RecipeError(f"source {index} of the mix has a weight but no samples. Set its weight to 0.")
            if not is_cut and chain.source.wants(index) and total < sum(map(bool, counts)):
                raise RecipeError(
                    f"{'part of ' * bool(total)}source {index} of the mix would never be seen: an epoch draws "
                    f"{total} samples from it. Raise its weight or epoch_size, or set its weight to 0."
                )
        return [quota for total, counts in zip(totals, inner, strict=True) for quota in apportion(total, counts)]

    return quotas(chain)


def _caps(chain: Chain) -> list[int]:
    return [most for stage in chain.table if (most := stage.declare().at_most) is not None]


def budgets_of(chain: Chain, path: tuple[int, ...] = ()) -> Iterator[tuple[int, ...] | None]:
    """Yield for each source the path of the mix whose sample count it shares, or None if its weight counts passes."""
    if not isinstance(chain.source, Combiner):
        yield None
        return
    for number, inner in enumerate(chain.inner):
        kind = "share" if _caps(chain) else chain.source.weight_kind(number)
        for budget in budgets_of(inner, (*path, number)):
            yield {"share": path, "count": (*path, number), "passes": budget}[kind]


def weights_text(chain: Chain) -> str:
    """Return the arguments of the chain's mixes as text."""
    return f"{chain.source!r}{[weights_text(inner) for inner in chain.inner]}" if chain.inner else ""
