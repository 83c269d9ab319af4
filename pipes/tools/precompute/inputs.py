"""A pipe's samples as the list that an output keeps: keys, fingerprints and columns."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...core.collation import Collation
from ...core.identity import group_hashes
from ...core.named_splits import named_splits
from ...core.stage import AnyPipe, DeviceStage, RowsStage
from ...core.table import GROUP, KEY, POSITION, RECORD, SOURCE, SPLIT, TEXT, Table
from ...errors import RecipeError, SampleError
from ...messages import format_list
from ...order.hashing import Ints, key_of
from ...order.order import RULES
from ...plan import Plan
from ...plan.chain import Chain
from ...plan.sources import PlannedSource, PlannedStage
from ...storage.signatures import unsigned_column
from ...stored.names import frozen_stage
from ...stored.precomputed import FINGERPRINT
from ...stored.settings import changed_defaults, settings_of
from ..check.report import Problem
from ..check.tables import already_excluded, checked_plan
from .causes import fingerprint_inputs
from .fingerprints import fingerprints, redacted


@dataclass(frozen=True)
class Inputs:
    plan: Plan
    sources: Sequence[PlannedSource]  # the plan's, as they are to run
    samples: pa.Table  # of all sources, one after the other
    about: dict[str, Any]
    edges: Ints  # where each source starts among them
    problems: list[Problem]  # that showed in the tables, whose samples are not listed
    excluded: list[Problem]
    settings: list[Any]  # for each source, its stages and its collation, as they enter the fingerprints
    changed_defaults: dict[tuple[str, str], Any]  # the default in release 0.2, by the names of stage and argument
    old_fingerprints: pa.ChunkedArray | None  # by the keys of release 0.2, if they differ

    def cells(self, column: str, rows: Ints) -> list[str]:
        found: list[str] = self.samples[column].take(rows).to_pylist()
        return found

    def locate(self, rows: Ints) -> tuple[Ints, Ints]:
        """The source of each, and its row there."""
        sources = self.edges.searchsorted(rows, "right") - 1
        return sources, rows - self.edges[sources]


def read_inputs(pipe: AnyPipe, version: str, seed: int) -> Inputs:
    plan, found = checked_plan(pipe, seed)
    if passed := [f"{problem.file}: {problem.message}" for problem in found if problem.kind == "passed_over"]:
        raise SampleError("some files would be skipped:\n  " + format_list(passed, 5, "\n  "), kind="passed_over")
    problems = [problem for problem in found if problem.kind != "orphan"]
    parts, settings, after, sources = [], [], _batch_stages(plan), list(plan.sources)
    names = _source_names(plan.chain) if plan.chain.inner else ["0"]
    prefixes = [f"{name}/" if plan.chain.inner else "" for name in names]
    defaults: dict[tuple[str, str], Any] = {}
    old_parts, collation = [], plan.chain.collation or Collation()
    collation = replace(collation, pads={name: value for name, value in collation.pads.items() if value})
    for number, source in enumerate(plan.sources):
        if not len(table := source.table):
            continue
        causes = fingerprint_inputs(source, after)
        sources[number] = causes.source
        stages = [[settings_of(x.stage), [x.noise_key, seed] if x.stage.is_random() else None] for x in causes.stages]
        settings.append([stages, settings_of(collation)])
        for planned in causes.stages:
            name = frozen_stage(planned.stage).name
            defaults |= {(name, argument): value for argument, value in changed_defaults(planned.stage).items()}
        shared = [version, settings[-1], number * (SOURCE in causes.columns)]
        old = new = fingerprints(table, source.storage, names[number], causes, shared)
        if KEY in causes.columns and RECORD in table.data.column_names:
            old = fingerprints(table.without(RECORD), source.storage, names[number], causes, shared)
        old_parts += old.chunks
        parts.append(_identity(table, prefixes[number]) | {FINGERPRINT: new} | _columns(table))
    if not parts:
        faults = "".join(f"\n  {problem.file}: {problem.message}" for problem in problems[:5])
        raise RecipeError(f"the pipe has no samples. Check its filters, split and exclude.{faults}")
    excluded = already_excluded(plan)
    refused = {prefixes[problem.source or 0] + problem.key for problem in (*problems, *excluded) if problem.key}
    about = {"version": version, "stages": f"{key_of(settings):016x}", "refused": sorted(refused), "rules": RULES}
    edges = np.cumsum([0, *(len(source.table) for source in plan.sources)])
    samples, old = _joined(parts), pa.chunked_array(old_parts, TEXT)
    samples = samples.drop_columns([POSITION]) if samples[POSITION].equals(samples[KEY]) else samples
    old = None if old.equals(samples[FINGERPRINT]) else old
    return Inputs(plan, sources, samples, about, edges, problems, excluded, settings, defaults, old)


def _identity(table: Table, prefix: str) -> dict[str, pa.Array]:
    """Return the columns by which a reader gives each sample the key and the side of a split that it has here."""
    texts = {KEY: table.column(KEY), POSITION: unsigned_column(table.column(POSITION))}
    start, nothing = pa.scalar(prefix, TEXT), pa.scalar("", TEXT)
    columns = {name: pc.binary_join_element_wise(start, column, nothing) for name, column in texts.items()}
    splits = named_splits(table)
    return (
        columns | {GROUP: pa.array(group_hashes(table))} | ({SPLIT: splits} if splits.null_count < len(table) else {})
    )


def _source_names(chain: Chain) -> list[str]:
    """Of a mix, whose sources may have equal keys: their names or else numbers, as a path if mixes are nested."""
    names = getattr(chain.source, "names", None) or range(len(chain.inner))
    return [
        f"{name}/{more}" if more else str(name)
        for name, inner in zip(names, chain.inner, strict=True)
        for more in _source_names(inner) or [""]
    ]


def _batch_stages(plan: Plan) -> list[PlannedStage]:
    """Where the batch goes makes no difference, but a cast on the way does."""
    stages: list[RowsStage] = []
    for stage in plan.chain.after:
        stages += stage.last_stages() if isinstance(stage, DeviceStage) else [stage]
    for stage in stages:
        stage.require(not stage.is_random(), "its draws would depend on the batches. Move it before collate")
    return list(map(PlannedStage, stages))


def _columns(table: Table) -> dict[str, pa.Array]:
    """Bytes, which may be whole images, are left out."""
    columns = {}
    for name in table.names:
        column = redacted(table, name) if name in table.roots else table.stored(name)
        column = column.dictionary_decode() if pa.types.is_dictionary(column.type) else column
        if name != FINGERPRINT and "binary" not in str(column.type):
            columns[name] = unsigned_column(column) if column.type in (pa.string(), TEXT) else column
    return columns


def _joined(parts: Sequence[dict[str, pa.Array]]) -> pa.Table:
    for name in dict.fromkeys(name for part in parts for name in part):
        try:
            schemas = [pa.schema([(name, part[name].type)]) for part in parts if name in part]
            pa.unify_schemas(schemas, promote_options="permissive")
        except pa.ArrowException:
            for part in (part for part in parts if name in part):  # as a manifest's column of mixed types does
                part[name] = pa.array([None if x is None else str(x) for x in part[name].to_pylist()], TEXT)
    return pa.concat_tables(map(pa.table, parts), promote_options="permissive").combine_chunks()
