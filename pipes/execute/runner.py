"""Running the sample stages and `collate` for given positions. Timing, seeding and error context live here."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ..core.collation import Collation
from ..core.rows import ABSENT, Rows, SampleIndices, source_file
from ..core.stage import RowsStage
from ..errors import PipeError, RecipeError, SampleError, add_note
from ..messages import redact
from ..order.order import Order
from ..order.schedule import Cursor, Step
from ..plan import Plan
from ..plan.sources import PlannedSource, PlannedStage
from ..tensors.dtypes import Dtypes
from ..tensors.finite import finite_checks
from ..tensors.timing import timed
from .collator import Mismatch, collate, summary
from .overwrites import FieldColumns, protect_fields, protect_table_inputs
from .packer import Packer
from .shared_memory import Allocate, allocate_unshared

T = TypeVar("T")

MAX_SUBSTITUTES = 32  # tried for one bad sample


class Task(NamedTuple):
    """One rank's share of a step."""

    epoch: int
    step: Step
    more: Sequence[Step] = ()  # the other lengths in a pack
    padding: bool = False
    after: Cursor | None = None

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
    batch: Any
    bad: list[SampleError]
    replaced: int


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
        elif isinstance(error, StopIteration):  # it would end the epoch in silence
            raise RuntimeError(f"the stage {label} raised StopIteration") from error
        elif isinstance(error, Exception):
            add_note(error, f"Raised in the stage {label}.")


def run_stages(stages: Sequence[PlannedStage], rows: Rows, run: Callable[[RowsStage], Any] | None = None) -> Rows:
    """Run `stages` on `rows`.

    A check passes its own function to `run` each stage. That returns False once it has skipped a stage, because the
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
    """The samples as the table has them."""
    with timed("table"):
        return Rows(source.table.fetch(picks.rows), picks, source.storage, source.table)


@dataclass(frozen=True)
class Runner:
    """The part of a plan that workers need."""

    sources: Sequence[PlannedSource]
    order: Order
    collation: Collation
    dtypes: Dtypes
    replaces: bool  # a bad sample by another
    by_key: bool = False  # a sample's key decides its noise
    rest: Order | None = None  # of the epoch in which the data changed
    packer: Packer | None = None
    checks_finite: bool = True

    @classmethod
    def of(cls, plan: Plan, replaces: bool = False, by_key: bool = False, rest: Order | None = None) -> "Runner":
        collation, packing = plan.chain.collation or Collation(), plan.chain.order.packing
        packer = None if packing is None else Packer(packing, plan.lengths)
        dtypes, checks_finite = plan.after_collate[0], plan.chain.checks_finite
        return cls(plan.sources, plan.order, collation, dtypes, replaces, by_key, rest, packer, checks_finite)

    def __call__(self, task: Task, allocate: Allocate = allocate_unshared) -> BatchResult:
        picks, bad = self.pick(task), list[SampleError]()
        planned = picks.only(np.arange(len(picks))) if self.replaces else picks
        batch = self.batch(picks, allocate, bad)
        return BatchResult(
            batch, bad, int(((picks.rows != planned.rows) | (picks.sources != planned.sources)).sum()) if bad else 0
        )

    def pick(self, task: Task) -> SampleIndices:
        order, pieces, found = self._order(task.segment), (task.step, *task.more), []
        with timed("order"):
            for bucket, start, length in pieces:
                positions = np.arange(start, start + length)
                found.append((positions, *order.locate(task.epoch, bucket, positions)))
        positions, sources, rows = map(np.concatenate, zip(*found, strict=True)) if task.more else found[0]
        picks = SampleIndices(
            order.seed, task.epoch, task.step.bucket, positions, sources, rows, task.padding, self.by_key
        )
        picks.segment = task.segment
        if self.packer is not None:
            picks.buckets = np.repeat([piece.bucket for piece in pieces], [piece.length for piece in pieces])
        return picks

    def _order(self, segment: int) -> Order:
        return self.rest if segment and self.rest else self.order

    def samples(self, picks: SampleIndices) -> list[Any]:
        """With plain tensors."""

        def make(picks: SampleIndices) -> list[Any]:
            rows = self.rows(picks)
            return rows.loaded(rows.samples())

        with finite_checks(self.checks_finite):
            return self._guarded(make, picks, make, None)

    def batch(
        self, picks: SampleIndices, allocate: Allocate = allocate_unshared, bad: list[SampleError] | None = None
    ) -> Any:
        """If it `replaces`, bad samples are put in `bad`, and others take their place, also in `picks`."""
        replaced = ([] if bad is None else bad) if self.replaces else None
        with finite_checks(self.checks_finite):
            return self._guarded(
                lambda chosen: self._batch(chosen, allocate),
                picks,
                lambda one: self._batch(one, allocate_unshared),
                replaced,
            )

    def rows(self, picks: SampleIndices) -> Rows:
        """The samples after their stages, with tensors still unread."""
        numbers = sorted(set(picks.sources.tolist())) if len(self.sources) > 1 else [0]
        if len(numbers) == 1:
            return self._source_rows(numbers[0], picks)
        columns: dict[str, list[Any]] = {}
        modes = []
        for number in numbers:
            places = np.flatnonzero(picks.sources == number)
            part = self._source_rows(number, picks.only(places))
            modes.append(part.modes)
            for name, values in part.columns.items():
                column = columns.setdefault(name, [ABSENT] * len(picks))
                for place, value in zip(places.tolist(), values, strict=True):
                    column[place] = value
        if any(mode != modes[0] for mode in modes) and not self.collation.settles(modes, columns):
            raise RecipeError(f"the sources of the mix are collated differently ({modes}). Use batch(by='stream').")
        part.columns, part.picks = {**columns}, picks
        return part

    def _source_rows(self, number: int, picks: SampleIndices) -> Rows:
        return run_stages(self.sources[number].stages, first_rows(self.sources[number], picks))

    def _batch(self, picks: SampleIndices, allocate: Allocate) -> Any:
        rows = self.rows(picks)
        try:
            with running("collate"):
                return (self.packer or collate)(rows, self.collation, allocate, self.dtypes)
        except Mismatch as odd:
            ones = [
                self.name(SampleError("", file=source_file(x)), picks.only([i]))
                for i, x in zip(odd.places, odd.values, strict=True)
            ]
            cause = (
                f"{odd.path} is {summary(odd.values[1])}, but {summary(odd.values[0])} for {redact(str(ones[0].key))} "
                f"({ones[0].file}) in the same batch. {odd.fix}"
            )
            error = SampleError(cause, file=ones[1].file, kind=odd.kind, key=ones[1].key, stage="collate")
            raise error from None

    def _guarded(
        self,
        make: Callable[[SampleIndices], T],
        picks: SampleIndices,
        trial: Callable[[SampleIndices], Any],
        replaced: list[SampleError] | None,
    ) -> T:
        """A batch is a pure function, so the sample at fault is found by making each one alone."""
        try:
            return make(picks)
        except Exception as error:
            if isinstance(error, MemoryError | PipeError) and not isinstance(error, SampleError):
                raise
            failure = error
        bad = 0
        for place in range(len(picks)):
            fault = self._fault(trial, picks.only([place]), failure if len(picks) == 1 else None)
            if fault is not None:
                if replaced is None:
                    raise fault
                bad += 1
                self._substitute(trial, picks, place, fault, replaced)
        if not bad:
            raise failure  # of the samples together, or gone by now
        return self._guarded(make, picks, trial, None)

    def _fault(
        self, trial: Callable[[SampleIndices], Any], one: SampleIndices, known: Exception | None = None
    ) -> SampleError | None:
        try:
            if known is not None:
                raise known
            trial(one)
        except SampleError as error:
            return self.name(error, one)
        except Exception as error:
            named = self.name(SampleError(""), one)
            add_note(error, f"The sample is {redact(str(named.key))} ({named.file}).")
            raise
        return None

    def _substitute(
        self,
        trial: Callable[[SampleIndices], Any],
        picks: SampleIndices,
        place: int,
        fault: SampleError,
        replaced: list[SampleError],
    ) -> None:
        replaced.append(fault)
        position, tried = int(picks.positions[place]), {(picks.sources[place], picks.rows[place])}
        bucket = picks.bucket_at(place)  # of the whole epoch's order: a segment may hold only bad ones of it
        positions = self.order.substitutes(picks.epoch, bucket, position, MAX_SUBSTITUTES)
        for sample in zip(*self.order.locate(picks.epoch, bucket, positions), strict=True):
            if sample not in tried:
                tried.add(sample)
                picks.sources[place], picks.rows[place] = sample
                if (other := self._fault(trial, picks.only([place]))) is None:
                    return
                replaced.append(other)
        fault.cause += f" It cannot be replaced: of {len(tried) - 1} other samples tried in its bucket, none is good."
        raise fault

    def name(self, error: SampleError, one: SampleIndices) -> SampleError:
        """Fill in whose error it is."""
        error.source = int(one.sources[0])
        table, row = self.sources[error.source].table, int(one.rows[0])
        error.key = table.keys(one.rows)[0]
        error.file = error.file or next(iter(table.files(row).values()), None) or table.where(row)
        return error
