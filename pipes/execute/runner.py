"""Runs the sample stages and `collate` for given positions, and finds the bad sample when that fails."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from ..core.collation import Collation
from ..core.rows import ABSENT, OptimizerStep, Rows, SampleIndices, source_file
from ..core.stage import RowsStage
from ..errors import PipeError, RecipeError, SampleError, add_note
from ..messages import redact
from ..order.order import Order
from ..order.schedule import Cursor, PositionRange
from ..plan import Plan
from ..plan.sources import PlannedSource, PlannedStage
from ..tensors.dtypes import Dtypes
from ..tensors.finite import finite_checks
from ..tensors.timing import timed
from .collator import Mismatch, collate, summary
from .overwrites import FieldColumns, protect_fields, protect_table_inputs
from .packer import Packer
from .shared_memory import Allocate, allocate_unshared

MakeBatch = Callable[[SampleIndices, Allocate], Any]
ErrorPolicy = Literal["raise", "replace", "skip"]

MAX_SUBSTITUTES = 32  # the number of replacements tried for one bad sample


class Task(NamedTuple):
    """A task is one batch: a rank's share of a step, or a part of that share with `accumulate`."""

    epoch: int
    step: PositionRange
    more: Sequence[PositionRange] = ()  # the samples of other lengths, in a pack
    padding: bool = False
    after: Cursor | None = None  # the loader's position once the whole optimizer step is delivered
    optimizer_step: OptimizerStep | None = None
    slot: int = 0  # the place of the first sample in the optimizer step
    portable_noise: bool = True  # see `SampleIndices`

    @property
    def positions(self) -> range:
        return range(self.step.start, self.step.start + self.step.length)

    @property
    def segment(self) -> int:
        return self.after.segment if self.after else 0

    @property
    def samples(self) -> int:
        return sum(piece.length for piece in (self.step, *self.more))


class BatchResult(NamedTuple):
    """A batch, and what happened to its bad samples."""

    batch: Any  # None if every sample was skipped
    bad: Sequence[SampleError] = ()  # the errors of replaced samples, and of replacements that were bad too
    replaced: int = 0
    skipped: Mapping[int, SampleError] | None = None  # by position
    extras: Mapping[int, Any] | None = None  # by position, what `precompute` stores beside the encoder's result


class running:
    """Times a stage, and makes the errors inside the block name it."""

    def __init__(self, label: str) -> None:
        self._label = label
        self._timer = timed(label)

    def __enter__(self) -> None:
        self._timer.__enter__()

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self._timer.__exit__(None, None, None)
        if error is None or isinstance(error, Mismatch):
            return
        label = self._label
        if isinstance(error, SampleError):
            error.stage = error.stage or label
        elif isinstance(error, RecipeError):
            if not str(error).startswith(label.partition("(")[0]):
                error.args = (f"{label}: {error}",)
        elif isinstance(error, StopIteration):  # it would end the epoch silently
            raise RuntimeError(f"the stage {label} raised StopIteration") from error
        elif isinstance(error, Exception):
            add_note(error, f"Raised in the stage {label}.")


def run_stages(stages: Sequence[PlannedStage], rows: Rows, run: Callable[[RowsStage], Any] | None = None) -> Rows:
    """Run `stages` on `rows`.

    `check` passes a function to `run` each stage. It returns False once it has skipped a stage, because the
    sample may then hold fields that a real run would have removed.
    """
    history: list[tuple[RowsStage, FieldColumns]] = []
    for planned in stages:
        stage, rows.noise_key, rows.occurrence = planned.stage, planned.noise_key, planned.occurrence
        history.append((stage, dict(rows.columns)))
        with running(stage.stage_label()):
            if run is None:
                stage.run(rows)
            elif run(stage) is False:
                continue
            declared = stage.declare()
            if declared.loads:
                protect_fields(history, rows)
            if declared.writes_more and planned.later:
                protect_table_inputs(history, rows, planned.later)
    return rows


def first_rows(source: PlannedSource, picks: SampleIndices) -> Rows:
    """Return the samples as they are in the table, before any stage."""
    with timed("table"):
        return Rows(source.table.fetch(picks.rows), picks, source.storage, source.table)


def identify(error: SampleError, source: PlannedSource, sample: SampleIndices) -> SampleError:
    """Fill in the source, key and file of the one sample in `sample`."""
    table, row = source.table, int(sample.rows[0])
    error.source, error.key = int(sample.sources[0]), table.keys(sample.rows)[0]
    error.file = error.file or next(iter(table.files(row).values()), None) or table.where(row)
    return error


@contextmanager
def blaming(source: PlannedSource, sample: SampleIndices) -> Iterator[None]:
    """Make the errors of a block that handles only one sample name that sample."""
    try:
        yield
    except SampleError as error:
        identify(error, source, sample)
        raise
    except Exception as error:
        if not isinstance(error, PipeError):
            named = identify(SampleError(""), source, sample)
            add_note(error, f"The sample is {redact(str(named.key))} ({named.file}).")
        raise


@dataclass(frozen=True)
class Runner:
    """Makes the batch of a task. It holds the part of a plan that workers need."""

    sources: Sequence[PlannedSource]
    order: Order
    collation: Collation
    dtypes: Dtypes
    on_error: ErrorPolicy
    by_key: bool  # whether a sample's key decides its noise
    rest: Order | None  # the order of the rest of an epoch in which the data changed
    packer: Packer | None
    checks_finite: bool

    @classmethod
    def of(cls, plan: Plan, replaces: bool = False, by_key: bool = False, rest: Order | None = None) -> "Runner":
        collation, packing = plan.chain.collation or Collation(), plan.chain.order.packing
        packer = None if packing is None else Packer(packing, plan.lengths)
        dtypes, checks_finite = plan.after_collate[0], plan.chain.checks_finite
        on_error: ErrorPolicy = "replace" if replaces else "raise"
        return cls(plan.sources, plan.order, collation, dtypes, on_error, by_key, rest, packer, checks_finite)

    @property
    def replaces(self) -> bool:
        return self.on_error == "replace"

    def __call__(self, task: Task, allocate: Allocate = allocate_unshared) -> BatchResult:
        return self.batch(self.pick(task), allocate)

    def pick(self, task: Task) -> SampleIndices:
        """Return the samples at the positions of `task`."""
        order = self.rest if task.segment and self.rest else self.order
        pieces, found = (task.step, *task.more), []
        with timed("order"):
            for bucket, start, length in pieces:
                positions = np.arange(start, start + length)
                found.append((positions, *order.locate(task.epoch, bucket, positions)))
        positions, sources, rows = map(np.concatenate, zip(*found, strict=True)) if task.more else found[0]
        picks = SampleIndices(
            order.seed, task.epoch, task.step.bucket, positions, sources, rows, task.padding, self.by_key
        )
        picks.segment, picks.portable_noise = task.segment, task.portable_noise
        if task.optimizer_step is not None:
            picks.step, picks.slots = task.optimizer_step, np.arange(task.slot, task.slot + len(positions))
        if self.packer is not None:
            picks.buckets = np.repeat([piece.bucket for piece in pieces], [piece.length for piece in pieces])
        return picks

    def samples(self, picks: SampleIndices) -> list[Any]:
        """Return the uncollated samples, with their tensors read."""

        def load(picks: SampleIndices, _: Allocate) -> list[Any]:
            rows = self.rows(picks)
            return rows.loaded(rows.samples())

        with finite_checks(self.checks_finite):
            return list(self._isolating(load, picks, allocate_unshared, "raise").batch)

    def batch(self, picks: SampleIndices, allocate: Allocate = allocate_unshared) -> BatchResult:
        """Make the batch of `picks`. When a bad sample is replaced, `picks` is updated too."""
        with finite_checks(self.checks_finite):
            return self._isolating(self._collated, picks, allocate, self.on_error)

    def rows(self, picks: SampleIndices) -> Rows:
        """Return the samples after their stages, with their tensors still unread."""
        numbers = sorted(set(picks.sources.tolist())) if len(self.sources) > 1 else [0]
        if len(numbers) == 1:
            return self.source_rows(numbers[0], picks)
        columns: dict[str, list[Any]] = {}
        modes = []
        for number in numbers:
            places = np.flatnonzero(picks.sources == number)
            part = self.source_rows(number, picks.only(places))
            modes.append(part.modes)
            for name, values in part.columns.items():
                column = columns.setdefault(name, [ABSENT] * len(picks))
                for place, value in zip(places.tolist(), values, strict=True):
                    column[place] = value
        if any(mode != modes[0] for mode in modes) and not self.collation.agrees_across_sources(modes, columns):
            raise RecipeError(f"the sources of the mix are collated differently ({modes}). Use batch(by='stream').")
        part.columns, part.picks = {**columns}, picks
        return part

    def source_rows(self, number: int, picks: SampleIndices) -> Rows:
        return run_stages(self.sources[number].stages, first_rows(self.sources[number], picks))

    def _collated(self, picks: SampleIndices, allocate: Allocate) -> Any:
        rows = self.rows(picks)
        try:
            with running("collate"):
                return (self.packer or collate)(rows, self.collation, allocate, self.dtypes)
        except Mismatch as mismatch:
            first, other = (
                identify(SampleError("", file=source_file(value)), self.sources[picks.sources[i]], picks.only([i]))
                for i, value in zip(mismatch.places, mismatch.values, strict=True)
            )
            expected, found = map(summary, mismatch.values)
            cause = (
                f"{mismatch.path} is {found}, but {expected} for {redact(str(first.key))} "
                f"({first.file}) in the same batch. {mismatch.fix}"
            )
            raise SampleError(cause, file=other.file, kind=mismatch.kind, key=other.key, stage="collate") from None

    def _isolating(
        self, make: MakeBatch, picks: SampleIndices, allocate: Allocate, on_error: ErrorPolicy
    ) -> BatchResult:
        """Call `make`. A batch is a pure function, so if it fails, the bad samples are found by making each alone."""
        try:
            return BatchResult(make(picks, allocate))
        except Exception as error:
            if isinstance(error, MemoryError | PipeError) and not isinstance(error, SampleError):
                raise
            failure = error
        bad: list[SampleError] = []
        replaced, skipped, kept = 0, {}, []
        for place in range(len(picks)):
            found = self._error_of(make, picks.only([place]), failure if len(picks) == 1 else None)
            if found is None:
                kept.append(place)
            elif on_error == "replace":
                bad += self._replace(make, picks, place, found)
                kept.append(place)
                replaced += 1
            elif on_error == "skip":
                skipped[int(picks.positions[place])] = found
            else:
                raise found
        if not (replaced or skipped):
            raise failure  # the samples fail only together, or the failure was transient
        batch = self._isolating(make, picks.only(kept), allocate, "raise").batch if kept else None
        return BatchResult(batch, bad, replaced, skipped)

    def _error_of(self, make: MakeBatch, sample: SampleIndices, known: Exception | None = None) -> SampleError | None:
        """Make one sample alone, unless its error is `known`, and return its error if it is bad."""
        try:
            with blaming(self.sources[sample.sources[0]], sample):
                if known is not None:
                    raise known
                make(sample, allocate_unshared)
        except SampleError as error:
            return error
        return None

    def _replace(self, make: MakeBatch, picks: SampleIndices, place: int, error: SampleError) -> list[SampleError]:
        """Put a good sample of the same bucket at `place`. Return `error` and those of the bad candidates."""
        errors, tried = [error], {(picks.sources[place], picks.rows[place])}
        # Candidates come from the whole epoch, because a segment may hold only bad samples of this bucket.
        bucket = picks.bucket_at(place)
        position, source = int(picks.positions[place]), int(picks.sources[place])
        for sample in self.order.substitutes(picks.epoch, bucket, position, source, MAX_SUBSTITUTES):
            if sample not in tried:
                tried.add(sample)
                picks.sources[place], picks.rows[place] = sample
                if (other := self._error_of(make, picks.only([place]))) is None:
                    return errors
                errors.append(other)
        error.cause += f" It cannot be replaced: of {len(tried) - 1} other samples tried in its bucket, none is good."
        raise error
