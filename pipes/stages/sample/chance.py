"""Stages that pick at random. What they pass over is never read."""

import bisect
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Literal

from ...core.arguments import as_list, conform
from ...core.rows import ABSENT, Rows, channel_dim, origin
from ...core.stage import Declaration, Fields, RowsStage
from ...errors import SampleError
from ...tensors.computed import Constant
from ...tensors.lazy import Tensorlike
from ...tensors.ref import Ref
from ...tensors.tree import from_numpy, map_tensors, materialize, tensors


@dataclass(frozen=True)
class Dropout(RowsStage):
    """Set `fields` together to `value` with probability `p`, as classifier-free guidance needs.

    Text becomes empty, unless `value` is text.
    """

    fields: Fields
    p: float
    value: float | str = 0

    def __post_init__(self) -> None:
        self.require(0 <= self.p <= 1, "p must be between 0 and 1")

    def is_random(self) -> bool:
        return 0 < self.p < 1

    def declare(self) -> Declaration:
        return Declaration(as_list(self.fields), as_list(self.fields))

    def noise_key(self) -> Sequence[str]:
        return [self.stage_name(), *as_list(self.fields)]

    def steps_for_check(self, rows: Rows, quick: bool, way: int) -> Iterator[RowsStage]:
        return iter(())

    def run(self, rows: Rows) -> None:
        hits = [rng.uniform() < self.p for rng in rows.rngs()] if self.p else [False] * len(rows)
        for name in rows.names(as_list(self.fields)):
            rows[name] = [self._blank(x) if hit else x for x, hit in zip(rows[name], hits, strict=True)]

    def _blank(self, old: Any) -> Any:
        old = from_numpy(old)
        if old is ABSENT:
            return old
        if next(tensors(old), None):
            return map_tensors(self._constant, old)
        if isinstance(old, int | float):
            number = self._number()
            self.require(isinstance(old, float) or number % 1 == 0, "the value must be a whole number, like the field")
            return type(old)(number)
        if isinstance(self.value, str):
            return self.value
        self.require(isinstance(old, str | bytes | list | dict | None), f"a {type(old).__name__} cannot be blanked")
        return old if old is None else type(old)()

    def _number(self) -> float:
        number: float = conform(self.value, float, "the value for a tensor or a number")
        return number

    def _constant(self, old: Tensorlike) -> Constant:
        constant = Constant(self._number(), tuple(old.shape), old.dtype)
        self.require(constant.fits(), f"the value does not fit {old.dtype}. Cast the field first")
        return constant


@dataclass(frozen=True)
class Choose(RowsStage):
    """Put one of `fields`, drawn by `weights` (default: equal), in `to`, and remove the others."""

    fields: Sequence[str]
    to: str
    weights: Sequence[float] | None = None

    def __post_init__(self) -> None:
        self.require(self.fields, "give the fields to choose from")
        if self.weights is not None:
            self.require(len(self.weights) == len(self.fields), "give one weight for each field")
            usable = min(self.weights) >= 0 and 0 < sum(self.weights) < math.inf
            self.require(usable, "weights must be finite, from 0 up, and not all 0")

    def is_random(self) -> bool:
        return True

    def declare(self) -> Declaration:
        return Declaration(self.fields, [self.to], ways=len(self._possible()))

    def noise_key(self) -> Sequence[str]:
        return [self.stage_name(), self.to]

    def steps_for_check(self, rows: Rows, quick: bool, way: int) -> Iterator[RowsStage]:
        taken = self._possible()[way % len(self._possible())]
        yield replace(self, weights=[float(place == taken) for place in range(len(self.fields))])

    def _possible(self) -> list[int]:
        return [place for place in range(len(self.fields)) if self.weights is None or self.weights[place]]

    def run(self, rows: Rows) -> None:
        options = [rows[name] for name in self.fields]
        edges = list(itertools.accumulate(self.weights or [1.0] * len(options)))
        for name in self.fields:
            rows.columns.pop(name, None)
        picks = [bisect.bisect_right(edges[:-1], rng.uniform(0, edges[-1])) for rng in rows.rngs()]
        for index, pick in enumerate(picks):
            if options[pick][index] is ABSENT:
                raise SampleError(f"it has no {self.fields[pick]!r}, unlike other samples.", kind="missing_key")
        rows[self.to] = [options[pick][index] for index, pick in enumerate(picks)]


@dataclass(frozen=True)
class Narrow(RowsStage):
    """Keep `length` entries of `fields` along `dim`, `step` apart, from `start` on.

    `start` is a number (negative: from the end), "center" or "random"; all fields get the same window. Only
    the window is read, unless a stage that computes comes first.
    """

    fields: Fields
    _: KW_ONLY
    dim: int
    length: int
    start: int | Literal["random", "center"] = 0
    step: int = 1

    def __post_init__(self) -> None:
        self.require(self.length > 0 and self.step > 0, "length and step must be at least 1")

    def is_random(self) -> bool:
        return self.start == "random"

    def declare(self) -> Declaration:
        return Declaration(as_list(self.fields), as_list(self.fields))

    def noise_key(self) -> Sequence[str]:
        return [self.stage_name(), *as_list(self.fields)]

    def run(self, rows: Rows) -> None:
        columns = {name: rows.tensors(name) for name in rows.names(as_list(self.fields))}
        self.require(columns, "no field matches")
        span = (self.length - 1) * self.step + 1
        starts = []
        for values, rng in zip(zip(*columns.values(), strict=True), rows.rngs(), strict=True):
            size = min(value.shape[channel_dim(value.shape, self.dim)] for value in values)
            if isinstance(self.start, int):
                starts.append(self.start + size * (self.start < 0))
            else:
                starts.append(rng.integers(max(size - span, 0) + 1) if self.is_random() else (size - span) // 2)
        for name, column in columns.items():
            rows[name] = [self._cut(name, x, start, span) for x, start in zip(column, starts, strict=True)]

    def _cut(self, name: str, value: Tensorlike, start: int, span: int) -> Tensorlike:
        dim = channel_dim(value.shape, self.dim)
        if start < 0 or start + span > value.shape[dim]:
            cause = (
                f"the slice is out of range: {name} is {list(value.shape)}, and {span} entries from {self.start} "
                f"are asked along dimension {dim}. Ask for less, or filter such samples out."
            )
            raise SampleError(cause, file=origin(value), kind="shape")
        if isinstance(value, Ref):
            return value.narrow(dim, start, self.length, self.step)
        part: Tensorlike = materialize(value)[(slice(None),) * dim + (slice(start, start + span, self.step),)]
        return part
