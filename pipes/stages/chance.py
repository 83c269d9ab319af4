"""Stages that pick at random. What they pass over is never read."""

import bisect
import itertools
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

from ..errors import SampleError
from ..tensors.computed import Constant
from ..tensors.lazy import Tensorlike
from ..tensors.ref import Ref
from ..tensors.tree import map_tensors, materialize, tensors
from .arguments import as_list
from .base import Fields, RowsStage
from .rows import ABSENT, Rows, channel_dim, origin


@dataclass(frozen=True)
class Dropout(RowsStage):
    """Set `fields` together to `value` with probability `p`, as classifier-free guidance needs.

    Text becomes empty, unless `value` is text.
    """

    fields: Fields
    p: float
    value: float | str = 0

    def __post_init__(self) -> None:
        self.insist(0 <= self.p <= 1, "p must be between 0 and 1")

    def is_random(self) -> bool:
        return 0 < self.p < 1

    def fields_written(self) -> Sequence[str]:
        return as_list(self.fields)

    def run(self, rows: Rows) -> None:
        hits = [rng.uniform() < self.p for rng in rows.rngs()] if self.p else [False] * len(rows)
        for name in rows.names(as_list(self.fields)):
            rows[name] = [self._blank(x) if hit else x for x, hit in zip(rows[name], hits, strict=True)]

    def _blank(self, old: Any) -> Any:
        if next(tensors(old), None):
            return map_tensors(self._constant, old)
        if isinstance(old, int | float):
            return type(old)(self._number())
        if isinstance(self.value, str):
            return self.value
        return old if old is ABSENT or old is None else type(old)()

    def _number(self) -> float:
        self.insist(not isinstance(self.value, str), "a tensor or a number cannot be set to text")
        return self.value  # type: ignore[return-value]

    def _constant(self, old: Tensorlike) -> Constant:
        constant = Constant(self._number(), tuple(old.shape), old.dtype)
        fits = old.dtype.is_floating_point or constant.scalar().item() == self.value
        self.insist(fits, f"the value does not fit {old.dtype}. Cast the field first")
        return constant


@dataclass(frozen=True)
class Choose(RowsStage):
    """Put one of `fields`, drawn by `weights` (default: equal), in `to`, and remove the others."""

    fields: Sequence[str]
    to: str
    weights: Sequence[float] | None = None

    def __post_init__(self) -> None:
        self.insist(self.fields, "give the fields to choose from")
        if self.weights is not None:
            self.insist(len(self.weights) == len(self.fields), "give one weight for each field")
            self.insist(min(self.weights) >= 0 and sum(self.weights) > 0, "weights must be from 0 up, not all 0")

    def is_random(self) -> bool:
        return True

    def fields_written(self) -> Sequence[str]:
        return [self.to]

    def run(self, rows: Rows) -> None:
        options = [rows[name] for name in self.fields]
        edges = list(itertools.accumulate(self.weights or [1.0] * len(options)))
        for name in self.fields:
            rows.columns.pop(name, None)
        picks = [bisect.bisect_right(edges[:-1], rng.uniform(0, edges[-1])) for rng in rows.rngs()]
        rows[self.to] = [options[pick][index] for index, pick in enumerate(picks)]


@dataclass(frozen=True)
class Narrow(RowsStage):
    """Keep `length` entries of `fields` along `dim`, `step` apart, from `start` on. Only those are read.

    `start` is a number (negative: from the end), "center" or "random"; all fields get the same window.
    """

    fields: Fields
    _: KW_ONLY
    dim: int
    length: int
    start: int | Literal["random", "center"] = 0
    step: int = 1

    def __post_init__(self) -> None:
        self.insist(self.length > 0 and self.step > 0, "length and step must be at least 1")

    def is_random(self) -> bool:
        return self.start == "random"

    def fields_written(self) -> Sequence[str]:
        return as_list(self.fields)

    def run(self, rows: Rows) -> None:
        columns = {name: rows.tensors(name) for name in rows.names(as_list(self.fields))}
        self.insist(columns, "no field matches")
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
