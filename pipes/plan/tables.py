"""Runs a pipe's sources and table stages, which gives each source a table."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property, partial

import pyarrow as pa

from ..core.bad_files import BadFilePolicy, Exclusions
from ..core.context import TableContext
from ..core.stage import AnyPipe, Source, TableStage, VariantsStage
from ..core.table import Table
from ..core.trust import expect_servers
from ..errors import RecipeError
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
    except KeyError as error:
        for owner in (stage for stages in chain.sample_stages() for stage, _ in stages):
            if isinstance(owner, VariantsStage) and any(name in owner.declare().writes for name in error.args):
                raise owner.table_error() from error
        raise
    for built in found:
        built.table = built.table.settled()
        built.context.unmatched.clear()
        expect_servers(built.context.storage, built.table)
    distinct = {id(stage): stage for stages in chain.table_stages() for stage in stages}  # a mix shares its stages
    for stage in distinct.values():
        stage.check_result([(built.table, built.context) for built in found])
    pa.default_memory_pool().release_unused()  # frees the intermediate tables
    if not policy.is_collecting:
        pipe.built_tables[:] = found
    return found


def _build(
    chain: Chain, outer_stages: list[TableStage], found: list[BuiltTable], policy: BadFilePolicy, pinned: ExitStack
) -> None:
    """Append the tables of the chain's sources to `found`. `outer_stages` are those of the mixes around it."""
    first, stages, num_done = len(found), [*chain.table, *outer_stages], 0
    for inner in chain.inner:
        _build(inner, stages, found, policy, pinned)
    if isinstance(source := chain.source, Source):
        storage = pinned.enter_context(source.storage.pinning())
        exclusions = Exclusions([line for stage in stages for line in stage.excluded_reports(storage, first)])
        context = TableContext(storage, tables_of, first, source.stage_name(), replace(policy), exclusions)
        context.ignored = [x for stage in stages if (x := stage.ignored_files()) and x.patterns]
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
