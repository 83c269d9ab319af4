"""Lists the samples of a pipe with their fingerprints, before any of them is read."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from ...core.collation import Collation
from ...core.stage import AnyPipe, DeviceStage, RowsStage
from ...errors import RecipeError, SampleError
from ...order.hashing import Ints
from ...plan import Plan
from ...plan.chain import Chain
from ...plan.sources import PlannedSource, PlannedStage
from ...stored import precomputed_0_2
from ...stored.fingerprints import Fingerprinter, settings_digest, source_settings
from ...stored.precomputed import PrecomputedFolder
from ...stored.report import Problem, format_problems
from ...stored.sample_list import join_sources, list_metadata, listed_columns
from ..check.tables import already_excluded, checked_plan
from .dependencies import find_dependencies


@dataclass(frozen=True)
class Inputs:
    plan: Plan
    sources: Sequence[PlannedSource]  # the plan's sources, with guards on the loads that no fingerprint covers
    samples: pa.Table  # the samples of all sources, concatenated
    about: dict[str, Any]  # the metadata of the sample list
    problems: list[Problem]  # problems found in the tables; their samples are not listed
    excluded: list[Problem]

    @property
    def offsets(self) -> Ints:
        """The row of `samples` at which each source starts, followed by the total."""
        return np.cumsum([0, *(len(source.table) for source in self.sources)])

    def cells(self, column: str, rows: Ints) -> list[str]:
        found: list[str] = self.samples[column].take(rows).to_pylist()
        return found

    def locate(self, rows: Ints) -> tuple[Ints, Ints]:
        """Return the source of each row, and its row in that source."""
        sources = self.offsets.searchsorted(rows, "right") - 1
        return sources, rows - self.offsets[sources]


def read_inputs(pipe: AnyPipe, version: str, seed: int, folder: PrecomputedFolder | None = None) -> Inputs:
    """List the samples of `pipe`. Those for which `folder` has a result from release 0.2 keep their fingerprints."""
    plan, found = checked_plan(pipe, seed)
    if skipped := [problem for problem in found if problem.kind == "passed_over"]:
        raise SampleError(f"some files would be skipped:{format_problems(skipped)}", kind="passed_over")
    problems = [problem for problem in found if problem.kind != "orphan"]
    names = _source_names(plan.chain) if plan.chain.inner else ["0"]
    prefixes = [f"{name}/" if plan.chain.inner else "" for name in names]
    batch_stages, sources = _batch_stages(plan), list(plan.sources)
    parts, settings, all_stages = [], [], []
    for number, source in enumerate(plan.sources):
        if not len(source.table):
            continue
        used = find_dependencies(source, batch_stages)
        sources[number] = used.source
        stages = [(planned.stage, planned.noise_key) for planned in used.stages]
        all_stages += [planned.stage for planned in used.stages]
        settings.append(source_settings(stages, plan.chain.collation or Collation(), seed))
        digest = Fingerprinter(source.storage, version, settings[-1], number, names[number], used.columns, used.files)
        fingerprints = digest(source.table)
        if folder is not None:
            fingerprints = precomputed_0_2.keep_fingerprints(folder, source.table, digest, fingerprints)
        parts.append(listed_columns(source.table, prefixes[number], fingerprints))
    if not parts:
        raise RecipeError(f"the pipe has no samples. Check its filters, split and exclude.{format_problems(problems)}")
    if folder is not None:
        precomputed_0_2.check_defaults(folder, version, settings, all_stages)
    excluded = already_excluded(plan)
    left_out = {prefixes[problem.source or 0] + problem.key for problem in (*problems, *excluded) if problem.key}
    about = list_metadata(version, settings_digest(settings), left_out)
    return Inputs(plan, sources, join_sources(parts), about, problems, excluded)


def _source_names(chain: Chain) -> list[str]:
    """Return the names or numbers of a mix's sources, which keep equal keys apart. Nested mixes give paths."""
    names = getattr(chain.source, "names", None) or range(len(chain.inner))
    return [
        f"{name}/{nested}" if nested else str(name)
        for name, inner in zip(names, chain.inner, strict=True)
        for nested in _source_names(inner) or [""]
    ]


def _batch_stages(plan: Plan) -> list[PlannedStage]:
    """Return the stages after `collate` that affect results. Moving to a device does not, but its cast does."""
    stages: list[RowsStage] = []
    for stage in plan.chain.after:
        stages += stage.last_stages() if isinstance(stage, DeviceStage) else [stage]
    for stage in stages:
        stage.require(not stage.is_random(), "its random numbers would depend on the batches. Move it before collate")
    return list(map(PlannedStage, stages))
