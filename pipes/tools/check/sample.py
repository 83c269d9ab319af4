"""Examines one sample: its files, the values in them, and the results of its stages."""

import re
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace

import numpy as np

from ...core.collation import Collation
from ...core.rows import CheckRun, NoSuchField, Rows, SampleIndices, channel_dim, source_file
from ...core.stage import RowsStage
from ...core.tokens import stored_token_grid
from ...core.variants import all_variants
from ...errors import RecipeError, SampleError
from ...execute.runner import blaming, first_rows, run_stages
from ...plan.sources import PlannedSource, PlannedStage
from ...tensors.columns import FailedColumn
from ...tensors.computed import Converted, Gaussian
from ...tensors.finite import finite_checks, require_finite
from ...tensors.lazy import Lazy, Tensorlike
from ...tensors.ref import Ref, Unreadable
from ...tensors.tree import from_numpy, map_tensors, tensors
from .buffered import BufferedFile, buffered, computed, surely_finite, values_of
from .moments import Moments
from .provenance import Provenance, tensors_in
from .report import file_of
from .schemas import Schema, schema_of

_LATENTS = re.compile("latent|encoded_video")


@dataclass(frozen=True)
class CheckSettings:
    collation: Collation
    quick: bool
    seed: int
    latents: str | None  # the field to take statistics of


@dataclass
class SampleFindings:
    errors: list[SampleError] = field(default_factory=list)
    schemas: list[Schema] = field(default_factory=list)  # one for each variant and branch of `choose`
    moments: dict[tuple[str, int], Moments] = field(default_factory=dict)  # by field and number of channels
    unknown_field: RecipeError | None = None  # an error of the pipe if every sample has it, else of the sample


def examine(source: PlannedSource, number: int, row: int, settings: CheckSettings) -> SampleFindings:
    rows = np.array([row])
    sample = SampleIndices(settings.seed, 0, number, rows, np.array([number]), rows)
    # The examination finds non-finite values itself, together with their causes.
    with ExitStack() as memory, finite_checks(False), blaming(source, sample):
        return _Examination(first_rows(source, sample), settings, memory).run(source)


class _Examination:
    def __init__(self, rows: Rows, settings: CheckSettings, memory: ExitStack) -> None:
        self.rows, self.settings, self.memory = rows, settings, memory
        self.found, self.provenance = SampleFindings(), Provenance()
        self.bounds: dict[int, float] = {}
        self.column_of: dict[object, str] = {rows[x][0]: x for x in rows.table.roots if x in rows.columns}
        self.check = rows.check = CheckRun(headers_only=settings.quick)
        self.intact = True  # after a stage has failed or was skipped, only the sample's other files are loaded

    def run(self, source: PlannedSource) -> SampleFindings:
        stages = source.stages
        fork = next((place for place, planned in enumerate(stages) if planned.stage.declare().branches), len(stages))
        trunk = run_stages(stages[:fork], self.rows, self._stage)
        samples, variants = all_variants(source.variant_counts(trunk.picks.rows), 1)
        trunk_intact, every = self.intact, replace(trunk.picks.only(samples), variants=variants)
        for number in range(len(every)):
            self._run_branches(stages[fork:], replace(trunk, picks=every.only([number])), trunk_intact, number == 0)
        return self.found

    def _run_branches(self, stages: Sequence[PlannedStage], trunk: Rows, trunk_intact: bool, is_first: bool) -> None:
        self.check.branch, self.check.num_branches = 0, 1
        while self.check.branch < self.check.num_branches:  # `choose` raises num_branches when it runs
            self.rows = replace(trunk, columns=dict(trunk.columns), modes=dict(trunk.modes))
            self.intact = trunk_intact
            run_stages(stages, self.rows, self._stage)
            for column in self.rows.columns.values():
                if isinstance(column, FailedColumn) and self.intact:
                    self._add(column.error, None)
                    self.intact = False
            if self.intact:
                self.found.schemas.append(schema_of(self.rows, self.settings.collation, self.provenance))
                self._check_lengths(self.found.schemas[-1])
                if not self.settings.quick:
                    self._check_results(self.rows, measure=is_first and self.check.branch == 0)
            self.check.branch += 1

    def _check_lengths(self, schema: Schema) -> None:
        """Report the fields that are too long for `pad_to`."""
        for entry in schema:
            if entry.padding is not None and entry.shape:
                try:
                    entry.padding.length(entry.shape[entry.padding.dim % len(entry.shape)], entry.path)
                except SampleError as error:
                    error.stage = "collate"
                    self._add(error, entry.column)

    def _stage(self, stage: RowsStage) -> bool:
        """Run a stage, and return whether the sample is still intact."""
        if self.settings.quick and stage.declare().needs_values:
            self.intact = False
            return False
        for step in stage.check_steps(self.rows):
            declared = step.declare()
            given = self.rows.columns.get(declared.reads[0], [None])[0] if declared.loads and declared.reads else None
            file = given if isinstance(given, str | bytes) else None
            if not self.intact and file is None:
                continue
            try:
                self._step(step, self.rows, file, loads=declared.loads and not any(tensors(given)))
                continue
            except SampleError as error:
                error.stage = error.stage or step.stage_label()
                self._add(error, self.column_of.get(file))
            except NoSuchField as error:
                self.found.unknown_field = NoSuchField(f"{step.stage_label()}: {error}")
                missing = SampleError(str(self.found.unknown_field), kind="missing_key", stage=step.stage_label())
                self._add(missing, None)
            self.intact = False
        return self.intact

    def _step(self, stage: RowsStage, rows: Rows, file: str | bytes | None, loads: bool) -> None:
        before = tensors_in(rows)
        stage.run(rows)
        new = {path: value for path, value in tensors_in(rows).items() if not self.provenance.knows(value)}
        for path, value in new.items():
            if loads:
                self.provenance.loaded(value, self.column_of.get(file), path)
            else:
                self.provenance.record(value, self.provenance.of(value, before.get(path), getattr(stage, "dim", None)))
        if self.settings.quick:
            return
        lazy = [value for value in new.values() if isinstance(value, Lazy) and 0 not in value.shape]
        buffers = self._buffer(lazy, rows)
        for path, value in new.items() if loads else ():
            self._require_finite(buffers.get(id(value), value), path, stage.stage_label())

    def _buffer(self, values: Sequence[Lazy], rows: Rows) -> dict[int, Ref]:
        """Read or sample lazy values now, and put the buffers in `rows`. Return them by the id of what they replace."""
        unread = [
            value
            for value in values
            if isinstance(value, Ref) and value.is_readable and not isinstance(value.file, BufferedFile)
        ]
        with rows.storage.prefetch(span for ref in unread for span in ref.ranges()):
            pairs: list[tuple[Lazy, Ref]] = list(buffered(unread, self.memory))
        pairs += [(x, computed(x, source_file(x) or "", self.memory)) for x in values if isinstance(x, Gaussian)]
        for old, new in pairs:
            self.provenance.record(new, self.provenance.of(old))
        buffers = {id(old): new for old, new in pairs}
        if buffers:
            rows.columns = {name: map_tensors(lambda x: buffers.get(id(x), x), v) for name, v in rows.columns.items()}
        return buffers

    def _check_results(self, rows: Rows, measure: bool) -> None:
        results = tensors_in(rows)
        if measure and not self.found.errors:
            self._measure(results)
        for name, (value,) in rows.columns.items():
            if isinstance(value, float | np.floating | np.ndarray) and np.asarray(value).dtype.kind == "f":
                results[name] = from_numpy(np.asarray(value))
                self.provenance.loaded(results[name], None, name)
        for path, value in results.items():
            origin = self.provenance.of(value)
            if isinstance(stored := _uncast(value), Unreadable):
                self._add(SampleError(stored.cause, file=stored.file.path, kind="dtype"), origin.column)
                continue
            # A value computed from a non-finite input is not reported again.
            if origin.column is not None or all(error.kind != "not_finite" for error in self.found.errors):
                source = _uncast(value)
                culprit = value if surely_finite(source, self.bounds) else source
                stage = getattr(culprit, "stage", None)
                self._require_finite(value, f"after {stage}, {path}" if stage else path, stage)

    def _measure(self, results: dict[str, Tensorlike]) -> None:
        """Take statistics of the latents: the requested field, else a sampled one, else by name, else by shape."""
        candidates, (sample,) = [], self.rows.samples()
        for path, value in results.items():
            origin = self.provenance.of(value)
            raw, dim = origin.raw or (_uncast(value), None)
            dim = -1 if dim is None and stored_token_grid(sample, path, raw.shape) else dim
            name = origin.name if path.isdecimal() or not path else path
            if raw.dtype.is_floating_point and len(raw.shape) and 0 not in raw.shape:
                spatial = len(raw.shape) - channel_dim(raw.shape, None) >= 3
                is_rgb = len(raw.shape) == 3 and raw.shape[0] == 3 and not isinstance(raw, Ref)  # from a user's code
                is_pixels = origin.is_pixels or is_rgb or "pixel" in name
                rank = origin.sampled, name == "latents", bool(_LATENTS.search(name)), spatial and not is_pixels
                if self.settings.latents in (path, name) if self.settings.latents else any(rank):
                    candidates.append((rank, name, raw, dim))
        if candidates:
            _, name, raw, dim = max(candidates, key=lambda candidate: candidate[0])
            moments = Moments.of(values_of(raw), channel_dim(raw.shape, dim))
            self.found.moments[name, len(moments.sums)] = moments
            self.bounds[id(raw)] = moments.bound

    def _require_finite(self, value: Tensorlike, name: str, stage: str | None) -> None:
        if not surely_finite(value, self.bounds):
            try:
                require_finite(values_of(value), name)
            except SampleError as error:
                error.stage = stage
                self._add(error, self.provenance.of(value).column)

    def _add(self, error: SampleError, column: str | None) -> None:
        """Keep only the first error of each kind for a file, because it causes the others."""
        error.file = error.file or file_of(self.rows.table, int(self.rows.picks.rows[0]), column)
        if all((error.kind, error.file) != (known.kind, known.file) for known in self.found.errors):
            self.found.errors.append(error)


def _uncast(value: Tensorlike) -> Tensorlike:
    return _uncast(value.source) if isinstance(value, Converted) else value
