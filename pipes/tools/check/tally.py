"""The findings of many samples, small enough to pass between workers and ranks."""

from array import array
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from ...core.table import Table
from ...errors import RecipeError
from .moments import Moments
from .report import ChannelStats, Problem, Report, ShapeCount, file_of, problem_of
from .sample import SampleFindings
from .schemas import Majority, Schema
from .tables import by_shard


class Likeness(NamedTuple):
    bucket: int
    source: int
    schemas: tuple[Schema, ...]


@dataclass
class AlikeSamples:
    """Samples that look alike. Whether they are the odd ones is known only at the end."""

    rows: "array[int]" = field(default_factory=lambda: array("q"))
    moments: dict[tuple[str, int], tuple[int, Moments]] = field(default_factory=dict)  # by field and channels

    def measured(self, name: str, samples: int, moments: Moments) -> None:
        key = name, len(moments.sums)
        if key in self.moments:
            samples, moments = samples + self.moments[key][0], self.moments[key][1] + moments
        self.moments[key] = samples, moments


@dataclass
class Tally:
    samples: int = 0
    problems: list[Problem] = field(default_factory=list)
    groups: dict[Likeness, AlikeSamples] = field(default_factory=lambda: defaultdict(AlikeSamples))
    unknown_fields: list[RecipeError] = field(default_factory=list)
    error: Exception | None = None  # that ends the check

    def note(self, bucket: int, source: int, row: int, key: str, found: SampleFindings) -> None:
        self.samples += 1
        self.problems += [replace(problem_of(error), key=key, source=source) for error in found.errors]
        self.unknown_fields += [found.unknown_field] if found.unknown_field else []
        if found.schemas:
            group = self.groups[Likeness(bucket, source, tuple(found.schemas))]
            group.rows.append(row)
            if found.moments is not None and not found.errors:
                group.measured(found.moments[0], 1, found.moments[1])

    def add(self, other: "Tally") -> None:
        self.samples += other.samples
        self.problems += other.problems
        self.unknown_fields += other.unknown_fields
        self.error = self.error or other.error
        for likeness, group in other.groups.items():
            self.groups[likeness].rows.extend(group.rows)
            for (name, _), (samples, moments) in group.moments.items():
                self.groups[likeness].measured(name, samples, moments)

    def report(self, tables: Sequence[Table]) -> Report:
        if self.error is not None:
            raise self.error
        if 0 < self.samples == len(self.unknown_fields):
            raise self.unknown_fields[0]
        votes: dict[int, list[tuple[int, Schema, int]]] = defaultdict(list)
        for (bucket, source, schemas), group in self.groups.items():
            votes[bucket] += [(source, schema, len(group.rows)) for schema in schemas]
        majorities = {bucket: Majority(own) for bucket, own in votes.items()}
        problems, good = list(self.problems), AlikeSamples()
        for (bucket, source, schemas), group in self.groups.items():
            odd = {each[:2]: each for schema in schemas for each in majorities[bucket].oddities(source, schema)}
            if odd:
                problems += [
                    Problem(kind, key, source, file_of(tables[source], row, column), "collate", text)
                    for row, key in zip(group.rows, tables[source].keys(np.array(group.rows)), strict=True)
                    for kind, column, text in odd.values()
                ]
            for (name, _), (samples, moments) in () if odd else group.moments.items():
                good.measured(name, samples, moments)
        stats = [ChannelStats(name, n, x.mean.tolist(), x.std.tolist()) for (name, _), (n, x) in good.moments.items()]
        return Report(self.samples, by_shard(problems, tables), shapes=self._shapes(), stats=stats)

    def _shapes(self) -> list[ShapeCount]:
        seen: dict[tuple[str, str, object], Counter[tuple[int, ...]]] = defaultdict(Counter)
        for likeness, group in self.groups.items():
            for entry in likeness.schemas[0]:
                if entry.shape is not None:
                    fixed = len(entry.shape) if entry.fixed is None else entry.fixed
                    seen[entry.path, entry.dtype, fixed][entry.shape] += len(group.rows)
        found = [
            ShapeCount(path, dtype, [_span(sizes) for sizes in zip(*shapes, strict=True)], shapes.total())
            for (path, dtype, _), shapes in seen.items()
        ]
        fields = [count.field for count in found]
        return sorted(found, key=lambda count: (fields.index(count.field), -count.samples))


def _span(sizes: Sequence[int]) -> int | list[int]:
    return sizes[0] if min(sizes) == max(sizes) else [min(sizes), max(sizes)]
