"""Lists the samples of a pipe with their fingerprints, before any of them is read."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...core.collation import Collation
from ...core.stage import AnyPipe, DeviceStage, RowsStage
from ...core.table import CLASS, WEIGHT
from ...errors import RecipeError, SampleError
from ...order.hashing import Ints
from ...plan import Plan
from ...plan.chain import Chain
from ...plan.sources import PlannedSource, PlannedStage
from ...stored import precomputed_0_2
from ...stored.fingerprints import Fingerprinter, extended, settings_digest, source_settings
from ...stored.precomputed import AXIS_INDEX, FINGERPRINT, PrecomputedFolder
from ...stored.report import Problem, format_problems
from ...stored.rules import RULES
from ...stored.sample_list import ListMetadata, join_sources, listed_columns, path_columns
from ...stored.settings import settings_of
from ..check.tables import already_excluded, checked_plan
from .dependencies import Dependencies, find_dependencies, users_object
from .signature import take_signature
from .variants import with_variants

FROZEN_DRAWS = (
    "precompute would store one draw for each sample, and every epoch would repeat it. {}Put variants(n) before it to "
    "store n draws, or move it to the pipe that reads the results. variants(1) stores one draw, as release 0.2 did."
)


@dataclass(frozen=True)
class InputSource:
    """What `precompute` knows of one source that has samples."""

    used: Dependencies
    versions: Sequence[pa.Array]  # of each row's file in each of `used.files`
    draw_axes: Mapping[str, int]  # the count of each `variants(n)`

    @property
    def has_one_draw(self) -> bool:
        return set(self.draw_axes.values()) == {1}

    @property
    def base(self) -> str:
        """What the recorded paths of further files are relative to, so that the data can move."""
        return f"{self.used.source.table.origin}/" if self.used.files else ""


@dataclass(frozen=True)
class Inputs:
    plan: Plan
    given: Sequence[InputSource | None]  # None for a source without samples
    samples: pa.Table  # the sample list: all sources concatenated, with a row for each variant
    owners: Ints  # for each row of `samples`, the number of its sample over all sources
    metadata: ListMetadata
    functions: Mapping[str, Mapping[str, Any]]  # the users' objects by their labels, for each subject of a signature
    problems: list[Problem]  # problems found in the tables; their samples are not listed
    excluded: list[Problem]

    @property
    def sources(self) -> list[PlannedSource]:
        """The plan's sources, with guards on the loads that no fingerprint covers."""
        return [given.used.source if given else x for given, x in zip(self.given, self.plan.sources, strict=True)]

    @property
    def offsets(self) -> Ints:
        """The number of the sample at which each source starts, followed by the total."""
        return np.cumsum([0, *(len(source.table) for source in self.plan.sources)])

    def cells(self, column: str, rows: Ints) -> list[str]:
        found: list[str] = self.samples[column].take(rows).to_pylist()
        return found

    def locate(self, rows: Ints) -> tuple[Ints, Ints]:
        """Return the source of each row of `samples`, and its row in that source's table."""
        sources = self.offsets.searchsorted(self.owners[rows], "right") - 1
        return sources, self.owners[rows] - self.offsets[sources]

    def lacks_files(self) -> Ints:
        """Return the rows of `samples` that have a file which could not be found."""
        lacking = np.zeros(self.offsets[-1], bool)
        for given, start in zip(self.given, self.offsets, strict=False):
            for versions in given.versions if given else ():
                lacking[start : start + len(versions)] |= np.asarray(pc.equal(versions, "").fill_null(False))
        return np.flatnonzero(lacking[self.owners])


def read_inputs(
    pipe: AnyPipe,
    version: str,
    seed: int,
    folder: PrecomputedFolder | None = None,
    keep: Sequence[str] = (),
    constants: Mapping[str, Any] | None = None,
) -> Inputs:
    """List the samples of `pipe`. Those for which `folder` has a result from release 0.2 keep their fingerprints."""
    plan, found = checked_plan(pipe, seed)
    if skipped := [problem for problem in found if problem.kind == "passed_over"]:
        raise SampleError(f"some files would be skipped:{format_problems(skipped)}", kind="passed_over")
    problems = [problem for problem in found if problem.kind != "orphan"]
    names = _source_names(plan.chain) if plan.chain.inner else ["0"]
    prefixes = [f"{name}/" if plan.chain.inner else "" for name in names]
    batch_stages, path_facts = _batch_stages(plan), path_columns([x.table for x in plan.sources if len(x.table)])
    given: list[InputSource | None] = [None] * len(plan.sources)
    parts, owners, settings, functions = [], [], [], dict[str, Mapping[str, Any]]()
    for number, source in enumerate(plan.sources):
        if not len(table := source.table):
            continue
        used = find_dependencies(source, batch_stages, keep)
        stages = [(planned.stage, planned.noise_key) for planned in used.stages.values()]
        settings.append(source_settings(stages, plan.chain.collation or Collation(), seed))
        subject, objects = settings_digest(settings[-1]), _users_objects(used)
        salt = extended(version, "keep", sorted(keep)) if keep else version
        if subject in functions and take_signature(objects) != take_signature(functions[subject]):
            subject += f" {names[number]}"  # such as two datasets of one class, whose results must not be shared
            salt = salt if used.files else extended(salt, "source", names[number])
        functions.setdefault(subject, objects)
        digest = Fingerprinter(source.storage, salt, settings[-1], number, names[number], used.columns, used.files)
        versions = digest.versions(table)
        fingerprints = digest(table, versions)
        if folder is not None:
            fingerprints = precomputed_0_2.keep_fingerprints(folder, table, digest, versions, fingerprints)
        given[number] = InputSource(used, versions, _draw_counts(source))
        columns = (
            listed_columns(table, prefixes[number], path_facts) | _weights(plan, number) | {FINGERPRINT: fingerprints}
        )
        rows, columns = with_variants(source, used, columns, seed)
        parts.append(columns)
        owners.append(rows + sum(len(earlier.table) for earlier in plan.sources[:number]))
    if not parts:
        raise RecipeError(f"the pipe has no samples. Check its filters, split and exclude.{format_problems(problems)}")
    all_used = [source.used for source in given if source]
    if folder is not None:
        all_stages = [planned.stage for used in all_used for planned in used.stages.values()]
        precomputed_0_2.check_defaults(folder, version, settings, all_stages)
    excluded, samples = already_excluded(plan), join_sources(parts)

    def keys_of(problems: Sequence[Problem]) -> set[str]:
        return {prefixes[problem.source or 0] + problem.key for problem in problems if problem.key}

    unreadable = keys_of([problem for problem in problems if problem.kind != "duplicate"])
    metadata = ListMetadata(
        version,
        settings_digest([*settings, sorted(keep)] if keep else settings),
        sorted(keys_of([*problems, *excluded])),
        RULES,
        sorted(unreadable - keys_of(excluded)),
        path_facts,
        sorted({x.name for used in all_used for x in used.axes if AXIS_INDEX.format(x.name) in samples.column_names}),
        {key: draws for source in filter(None, given) for key, draws in _drawing_stages(source, seed).items()},
        {name: extended(version, "constant", settings_of(value)) for name, value in (constants or {}).items()},
    )
    return Inputs(plan, given, samples, np.concatenate(owners), metadata, functions, problems, excluded)


def require_variants(inputs: Inputs) -> None:
    """Raise for a random stage whose one draw would be stored without the user's knowing."""
    for given in filter(None, inputs.given):
        for planned in given.used.stages.values():
            if planned.stage.declare().discards and planned.stage.is_random() and not given.has_one_draw:
                raise RecipeError(
                    f"{planned.stage.describe()} would drop the same samples in every epoch. Move it to the pipe that "
                    "reads the results, where `constant` names one of precompute's `constants`, such as the empty "
                    "prompt. variants(1) stores its one draw, as release 0.2 did."
                )
            if planned.stage.is_random() and not given.draw_axes:
                raise RecipeError(f"{planned.stage.describe()} is random, so {FROZEN_DRAWS.format('')}")


def _weights(plan: Plan, number: int) -> dict[str, pa.Array]:
    """Return the columns of one source's `weight` stages. A mix is read as one source, so it gets their outcome."""
    table = plan.sources[number].table
    if not plan.chain.inner:
        return {name: table.column(name) for name in (WEIGHT, CLASS) if table.has(name)}
    if (strata := plan.strata[number]) is None:
        return {WEIGHT: pa.array(np.ones(len(table)))} if any(plan.strata) else {}
    return {WEIGHT: pa.array(np.array([0, *strata.weights.values()], float)[strata.codes])}


def _draw_counts(source: PlannedSource) -> dict[str, int]:
    counts = source.variant_counts(np.zeros(1, np.int64))
    return {x.name: int(counts[x.name][0]) for planned in source.stages for x in planned.axes if x.is_draws}


def _drawing_stages(given: InputSource, seed: int) -> dict[str, Any]:
    """Return the seed and counts of each stage's draws by its noise key, or None if it is not declared random."""
    stages, draws = [given.used.stages[x] for x in sorted(given.used.drawing)], [seed, *given.draw_axes.values()]
    return {json.dumps(planned.noise_key): draws if planned.stage.is_random() else None for planned in stages}


def _users_objects(used: Dependencies) -> dict[str, Any]:
    """Return the functions, datasets and stages of the user's that decide the encoder's input, by their labels."""
    return {
        stage.stage_label() + f" #{occurrence + 1}" * bool(occurrence): found
        for stage, _, _, occurrence in used.stages.values()
        if (found := users_object(stage)) is not None
    }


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
