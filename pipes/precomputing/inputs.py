"""A pipe's samples as the list that an output keeps: keys, fingerprints and columns."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..checking.report import Problem
from ..checking.tables import already_excluded, checked_plan
from ..core.collation import Collation
from ..core.stage import AnyPipe, DeviceStage, RowsStage
from ..core.table import KEY, SOURCE, TEXT, Table
from ..errors import RecipeError, warn
from ..formats.precomputed import FINGERPRINT
from ..messages import some
from ..order.hashing import Ints, key_of
from ..plan import Plan
from ..plan.chain import Chain
from ..plan.sources import PlannedSource, PlannedStage
from .causes import causes_of
from .fingerprints import fingerprints, redacted, settings_of


@dataclass(frozen=True)
class Inputs:
    plan: Plan
    sources: Sequence[PlannedSource]  # the plan's, as they are to run
    samples: pa.Table  # of all sources, one after the other
    about: dict[str, Any]
    edges: Ints  # where each source starts among them
    problems: list[Problem]  # that showed in the tables, whose samples are not listed
    excluded: list[Problem]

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
        warn("Some of what looks like data is left out:\n  " + some(passed, 5, "\n  "))
    problems = [problem for problem in found if problem.kind not in ("passed_over", "orphan")]
    parts, settings, after, sources = [], [], _batch_stages(plan), list(plan.sources)
    names = _source_names(plan.chain) if plan.chain.inner else ["0"]
    prefixes = [f"{name}/" if plan.chain.inner else "" for name in names]
    for number, source in enumerate(plan.sources):
        if not len(table := source.table):
            continue
        causes = causes_of(source, after)
        sources[number] = causes.source
        stages = [[settings_of(x.stage), [x.noise_key, seed] if x.stage.is_random() else None] for x in causes.stages]
        settings.append([stages, settings_of(plan.chain.collation or Collation())])
        keys = pc.binary_join_element_wise(pa.scalar(prefixes[number], TEXT), table.column(KEY), pa.scalar("", TEXT))
        own = fingerprints(
            table, source.storage, names[number], causes, [version, settings[-1], number * (SOURCE in causes.columns)]
        )
        parts.append({KEY: keys, FINGERPRINT: own} | _columns(table))
    if not parts:
        faults = "".join(f"\n  {problem.file}: {problem.message}" for problem in problems[:5])
        raise RecipeError(f"the pipe has no samples. Check its filters, split and exclude.{faults}")
    excluded = already_excluded(plan)
    refused = {prefixes[problem.source or 0] + problem.key for problem in (*problems, *excluded) if problem.key}
    about = {"version": version, "stages": f"{key_of(settings):016x}", "refused": sorted(refused)}
    edges = np.cumsum([0, *(len(source.table) for source in plan.sources)])
    return Inputs(plan, sources, _joined(parts), about, edges, problems, excluded)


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
            columns[name] = column
    return columns


def _joined(parts: Sequence[dict[str, pa.Array]]) -> pa.Table:
    tables = [pa.table(part) for part in parts]
    for name in dict.fromkeys(name for part in parts for name in part):
        try:
            schemas = [pa.schema([(name, part[name].type)]) for part in parts if name in part]
            pa.unify_schemas(schemas, promote_options="permissive")
        except pa.ArrowException:
            warn(f"The column {name!r} is not stored, because the sources of the mix give it different types.")
            tables = [table.drop_columns([name]) if name in table.column_names else table for table in tables]
    return pa.concat_tables(tables, promote_options="permissive").combine_chunks()
