"""Running the sample stages and `collate` for given positions. Timing, seeding and error context live here."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch

from ..core.rows import ABSENT, Rows, origin
from ..core.stage import Stage
from ..errors import PipeError, RecipeError, SampleError, add_note
from ..messages import redact
from ..order.hashing import Ints
from ..order.order import Order
from ..plan.tables import Stream
from ..stages.batch.collate import Collate
from ..tensors.dtypes import Dtypes
from ..tensors.lazy import Shape
from ..tensors.timing import timed
from .collator import Allocate, Mismatch, summary

T = TypeVar("T")

MAX_SUBSTITUTES = 32  # tried for one bad sample


def fresh(shape: Shape, dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device="cpu")


@dataclass
class Picks:
    """Samples, as rows of streams, at positions of one bucket's epoch. The positions key their noise."""

    epoch: int
    bucket: int
    positions: Ints
    streams: Ints
    rows: Ints

    def __len__(self) -> int:
        return len(self.positions)

    def only(self, places: Ints | list[int]) -> "Picks":
        return Picks(self.epoch, self.bucket, self.positions[places], self.streams[places], self.rows[places])


class running:
    """Times a stage, and makes the errors inside the block name it."""

    def __init__(self, stage: Stage) -> None:
        self._stage = stage
        self._timer = timed(stage.stage_label())

    def __enter__(self) -> None:
        self._timer.__enter__()

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self._timer.__exit__(None, None, None)
        if error is None or isinstance(error, Mismatch):
            return
        label = self._stage.stage_label()
        if isinstance(error, SampleError):
            error.stage = error.stage or label
        elif isinstance(error, RecipeError):
            if not str(error).startswith(self._stage.stage_name()):
                error.args = (f"{label}: {error}",)
        elif isinstance(error, StopIteration):  # it would end the epoch in silence
            raise RuntimeError(f"the stage {label} raised StopIteration") from error
        elif isinstance(error, Exception):
            add_note(error, f"Raised in the stage {label}.")


@dataclass(frozen=True)
class Runner:
    streams: Sequence[Stream]
    order: Order
    collate: Collate = Collate()  # noqa: RUF009  # frozen
    dtypes: Dtypes = None

    def pick(self, epoch: int, bucket: int, positions: Sequence[int] | Ints) -> Picks:
        positions = np.arange(positions.start, positions.stop) if isinstance(positions, range) else np.array(positions)
        with timed("order"):
            return Picks(epoch, bucket, positions, *self.order.locate(epoch, bucket, positions))

    def samples(self, picks: Picks) -> list[Any]:
        """With plain tensors."""

        def make(picks: Picks) -> list[Any]:
            rows = self.rows(picks)
            return rows.loaded(rows.samples())

        return self._guarded(make, picks, make, None)

    def batch(self, picks: Picks, allocate: Allocate = fresh, replaced: list[SampleError] | None = None) -> Any:
        """Given a list, bad samples are put in it and others take their place, also in `picks`."""
        return self._guarded(
            lambda own: self._batch(own, allocate), picks, lambda one: self._batch(one, fresh), replaced
        )

    def rows(self, picks: Picks, watch: Callable[[Stage, Rows], None] | None = None) -> Rows:
        """The samples after their stages, with tensors still unread. `watch` is called after each stage."""
        numbers = sorted(set(picks.streams.tolist())) if len(self.streams) > 1 else [0]
        if len(numbers) == 1:
            return self._stream_rows(self.streams[numbers[0]], picks, watch)
        columns: dict[str, list[Any]] = {}
        modes = []
        for number in numbers:
            places = np.flatnonzero(picks.streams == number)
            part = self._stream_rows(self.streams[number], picks.only(places), watch)
            modes.append(part.modes)
            for name, values in part.columns.items():
                column = columns.setdefault(name, [ABSENT] * len(picks))
                for place, value in zip(places.tolist(), values, strict=True):
                    column[place] = value
        if any(mode != modes[0] for mode in modes) and not self.collate._settles(modes, columns):
            raise RecipeError(f"the sources of the mix are collated differently ({modes}). Use batch(by='stream').")
        part.columns, part.positions = {**columns}, picks.positions
        return part

    def _stream_rows(self, stream: Stream, picks: Picks, watch: Callable[[Stage, Rows], None] | None) -> Rows:
        place = self.order.seed, picks.epoch, picks.bucket
        with timed("table"):
            rows = Rows(stream.table.fetch(picks.rows), picks.positions, place, stream.storage, stream.table)
        for stage, rows.identity in stream.stages:
            with running(stage):
                stage.run(rows)
                if watch is not None:
                    watch(stage, rows)
        return rows

    def _batch(self, picks: Picks, allocate: Allocate) -> Any:
        rows = self.rows(picks)
        try:
            with running(self.collate):
                return self.collate.run(rows, allocate, self.dtypes)
        except Mismatch as odd:
            ones = [
                self.name(SampleError("", file=origin(x)), picks.only([i]))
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
        make: Callable[[Picks], T],
        picks: Picks,
        trial: Callable[[Picks], Any],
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

    def _fault(self, trial: Callable[[Picks], Any], one: Picks, known: Exception | None = None) -> SampleError | None:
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
        self, trial: Callable[[Picks], Any], picks: Picks, place: int, fault: SampleError, replaced: list[SampleError]
    ) -> None:
        replaced.append(fault)
        position, tried = int(picks.positions[place]), {(picks.streams[place], picks.rows[place])}
        positions = self.order.substitutes(picks.epoch, picks.bucket, position, MAX_SUBSTITUTES)
        for sample in zip(*self.order.locate(picks.epoch, picks.bucket, positions), strict=True):
            if sample not in tried:
                tried.add(sample)
                picks.streams[place], picks.rows[place] = sample
                if (other := self._fault(trial, picks.only([place]))) is None:
                    return
                replaced.append(other)
        fault.cause += f" It cannot be replaced: of {len(tried) - 1} other samples tried in its bucket, none is good."
        raise fault

    def name(self, error: SampleError, one: Picks) -> SampleError:
        """Fill in whose error it is."""
        error.stream = int(one.streams[0])
        table, row = self.streams[error.stream].table, int(one.rows[0])
        error.key = table.keys(one.rows)[0]
        error.file = error.file or next(iter(table.files(row).values()), None) or table.where(row)
        return error
