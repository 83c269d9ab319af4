"""Examining one sample: its files, the values in them, and what the stages make of those."""

import re
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace

import numpy as np

from ..core.rows import NoSuchField, Rows, channel_dim
from ..core.rows import origin as unread_file
from ..core.stage import RowsStage
from ..errors import PipeError, RecipeError, SampleError, add_note
from ..execute.runner import running
from ..plan.tables import Stream
from ..stages.batch.collate import Collate
from ..stages.sample.chance import Choose
from ..stages.sample.values import require_finite
from ..stages.sources.files import GetItem
from ..tensors.computed import Converted, Gaussian
from ..tensors.lazy import Lazy, Tensorlike
from ..tensors.ref import Ref
from ..tensors.tree import from_numpy, map_tensors
from .buffered import BufferedFile, buffered, computed, surely_finite, values_of
from .moments import Moments
from .provenance import Provenance, tensors_in
from .report import file_of
from .schemas import Schema, schema_of
from .steps import NEEDS_VALUES, opened_by, options_of, steps_of

Stages = Sequence[tuple[RowsStage, object]]

_LATENTS = re.compile("latent|encoded_video")


@dataclass(frozen=True)
class Settings:
    collate: Collate
    quick: bool
    seed: int
    latents: str | None  # the field to take statistics of


@dataclass
class Findings:
    errors: list[SampleError] = field(default_factory=list)
    schemas: list[Schema] = field(default_factory=list)  # one for each way through `choose`
    moments: tuple[str, Moments] | None = None
    unknown_field: RecipeError | None = None  # the pipe's fault if every sample has it, else the sample's


def examine(stream: Stream, number: int, row: int, settings: Settings) -> Findings:
    with ExitStack() as memory:
        try:
            return _Examination(stream, row, settings, memory).run(number)
        except Exception as error:
            if not isinstance(error, PipeError):
                add_note(error, f"The sample is {stream.table.keys(np.array([row]))[0]}.")
            raise


class _Examination:
    def __init__(self, stream: Stream, row: int, settings: Settings, memory: ExitStack) -> None:
        self.stream, self.row, self.settings, self.memory = stream, row, settings, memory
        self.found, self.provenance = Findings(), Provenance()
        self.bounds: dict[int, float] = {}
        self.columns = stream.table.fetch(np.array([row]))
        self.column_of: dict[object, str] = {self.columns[name][0]: name for name in stream.table.roots}

    def run(self, number: int) -> Findings:
        stream, stages = self.stream, self.stream.stages
        rows = Rows(self.columns, np.array([self.row]), (self.settings.seed, 0, number), stream.storage, stream.table)
        choices = {place: len(options_of(stage)) for place, (stage, _) in enumerate(stages) if type(stage) is Choose}
        fork = min(choices, default=len(stages))
        whole = self._through(stages[:fork], rows, 0, True)
        for option in range(max(choices.values(), default=1)):
            branch = replace(rows, columns=dict(rows.columns), modes=dict(rows.modes))
            if self._through(stages[fork:], branch, option, whole):
                self.found.schemas.append(schema_of(branch, self.settings.collate, self.provenance))
                if not self.settings.quick:
                    self._results(branch, measure=not option)
        return self.found

    def _through(self, stages: Stages, rows: Rows, option: int, whole: bool) -> bool:
        """Whether the sample is still whole. Once it is not, only its other files are loaded."""
        for stage, rows.identity in stages:
            if self.settings.quick and isinstance(stage, NEEDS_VALUES):
                whole = False
                continue
            for step in steps_of(stage, rows, self.settings.quick, option):
                source = opened_by(step, rows)
                if not whole and source is None:
                    continue
                try:
                    with running(step):
                        self._step(step, rows, source)
                    continue
                except SampleError as error:
                    self._add(error, self.column_of.get(source))
                except NoSuchField as error:
                    self.found.unknown_field = error
                    self._add(SampleError(str(error), kind="missing_key", stage=step.stage_label()), None)
                whole = False
        return whole

    def _step(self, stage: RowsStage, rows: Rows, source: str | bytes | None) -> None:
        before = tensors_in(rows)
        stage.run(rows)
        new = {path: value for path, value in tensors_in(rows).items() if not self.provenance.knows(value)}
        loads = source is not None or isinstance(stage, GetItem)
        for path, value in new.items():
            if loads:
                self.provenance.loaded(value, self.column_of.get(source), path)
            else:
                self.provenance.note(value, self.provenance.of(value, before.get(path), getattr(stage, "dim", None)))
        if self.settings.quick:
            return
        held = self._hold([value for value in new.values() if isinstance(value, Lazy) and 0 not in value.shape], rows)
        for path, value in new.items() if loads else ():
            self._require_finite(held.get(id(value), value), path, stage.stage_label())

    def _hold(self, values: Sequence[Lazy], rows: Rows) -> dict[int, Ref]:
        """Read or draw them now, and put the results in their place. By the id of each."""
        unread = [value for value in values if isinstance(value, Ref) and not isinstance(value.file, BufferedFile)]
        with rows.storage.prefetch(span for ref in unread for span in ref.ranges()):
            pairs: list[tuple[Lazy, Ref]] = list(buffered(unread, self.memory))
        pairs += [(x, computed(x, unread_file(x) or "", self.memory)) for x in values if isinstance(x, Gaussian)]
        for old, new in pairs:
            self.provenance.note(new, self.provenance.of(old))
        held = {id(old): new for old, new in pairs}
        if held:
            rows.columns = {name: map_tensors(lambda x: held.get(id(x), x), v) for name, v in rows.columns.items()}
        return held

    def _results(self, rows: Rows, measure: bool) -> None:
        results = tensors_in(rows)
        if measure and not self.found.errors:
            self._measure(results)
        for name, (value,) in rows.columns.items():
            if isinstance(value, float | np.floating | np.ndarray) and np.asarray(value).dtype.kind == "f":
                results[name] = from_numpy(np.asarray(value))
                self.provenance.loaded(results[name], None, name)
        for path, value in results.items():
            origin = self.provenance.of(value)
            # What is made of a bad input is the same fault.
            if origin.column is not None or all(error.kind != "not_finite" for error in self.found.errors):
                source = _uncast(value)
                culprit = value if surely_finite(source, self.bounds) else source
                stage = getattr(culprit, "stage", None)
                self._require_finite(value, f"after {stage}, {path}" if stage else path, stage)

    def _measure(self, results: dict[str, Tensorlike]) -> None:
        """The latents are the named field, else the sampled one, else known by their name, else by their shape."""
        candidates = []
        for path, value in results.items():
            origin = self.provenance.of(value)
            raw, dim = origin.raw or (_uncast(value), None)
            name = origin.name if path.isdecimal() or not path else path
            if raw.dtype.is_floating_point and len(raw.shape) and 0 not in raw.shape:
                spatial = len(raw.shape) - channel_dim(raw.shape, None) >= 3
                rank = origin.sampled, name == "latents", bool(_LATENTS.search(name)), spatial
                if self.settings.latents in (path, name) if self.settings.latents else any(rank):
                    candidates.append((rank, name, raw, dim))
        if candidates:
            _, name, raw, dim = max(candidates, key=lambda candidate: candidate[0])
            self.found.moments = name, Moments.of(values_of(raw), channel_dim(raw.shape, dim))
            self.bounds[id(raw)] = self.found.moments[1].bound

    def _require_finite(self, value: Tensorlike, name: str, stage: str | None) -> None:
        if not surely_finite(value, self.bounds):
            try:
                require_finite(values_of(value), name, None)
            except SampleError as error:
                error.stage = stage
                self._add(error, self.provenance.of(value).column)

    def _add(self, error: SampleError, column: str | None) -> None:
        """One fault of each kind for a file: the first is the cause of the others."""
        error.file = error.file or file_of(self.stream.table, self.row, column)
        if all((error.kind, error.file) != (known.kind, known.file) for known in self.found.errors):
            self.found.errors.append(error)


def _uncast(value: Tensorlike) -> Tensorlike:
    return _uncast(value.source) if isinstance(value, Converted) else value
