"""Aggregates the findings of many samples, compactly enough to send between workers and ranks."""

from array import array
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from ...core.table import Table
from ...errors import RecipeError
from ...stored.report import Problem, problem_of
from .moments import Moments
from .report import ChannelStats, Report, ShapeCount, file_of
from .sample import SampleFindings
from .schemas import Majority, Schema
from .tables import by_shard


class GroupKey(NamedTuple):
    bucket: int
    source: int
    schemas: tuple[Schema, ...]


@dataclass
class SampleGroup:
    """A group holds samples with equal schemas. Whether they are outliers is known only at the end."""

    rows: "array[int]" = field(default_factory=lambda: array("q"))
    moments: dict[tuple[str, int], Moments] = field(default_factory=dict)  # by field and channels

    def add_moments(self, other: Mapping[tuple[str, int], Moments]) -> None:
        for key, moments in other.items():
            self.moments[key] = self.moments[key] + moments if key in self.moments else moments


@dataclass
class Tally:
    samples: int = 0
    problems: list[Problem] = field(default_factory=list)
    groups: dict[GroupKey, SampleGroup] = field(default_factory=lambda: defaultdict(SampleGroup))
    unknown_fields: list[RecipeError] = field(default_factory=list)
    error: Exception | None = None  # an error that aborts the check

    def record(self, bucket: int, source: int, row: int, key: str, found: SampleFindings) -> None:
        self.samples += 1
        self.problems += [replace(problem_of(error), key=key, source=source) for error in found.errors]
        self.unknown_fields += [found.unknown_field] if found.unknown_field else []
        if found.schemas:
            group = self.groups[GroupKey(bucket, source, tuple(found.schemas))]
            group.rows.append(row)
            if not found.errors:
                group.add_moments(found.moments)

    def add(self, other: "Tally") -> None:
        self.samples += other.samples
        self.problems += other.problems
        self.unknown_fields += other.unknown_fields
        self.error = self.error or other.error
        for group_key, group in other.groups.items():
            self.groups[group_key].rows.extend(group.rows)
            self.groups[group_key].add_moments(group.moments)

    def report(self, tables: Sequence[Table]) -> Report:
        if self.error is not None:
            raise self.error
        if 0 < self.samples == len(self.unknown_fields):
            raise self.unknown_fields[0]
        votes: dict[int, list[tuple[int, Schema, int]]] = defaultdict(list)
        for (bucket, source, schemas), group in self.groups.items():
            votes[bucket] += [(source, schema, len(group.rows)) for schema in schemas]
        majorities = {bucket: Majority(groups) for bucket, groups in votes.items()}
        problems, good = list(self.problems), SampleGroup()
        for (bucket, source, schemas), group in self.groups.items():
            outliers = {each[:2]: each for schema in schemas for each in majorities[bucket].deviations(source, schema)}
            if outliers:
                problems += [
                    Problem(kind, key, source, file_of(tables[source], row, column), "collate", text)
                    for row, key in zip(group.rows, tables[source].keys(np.array(group.rows)), strict=True)
                    for kind, column, text in outliers.values()
                ]
            else:
                good.add_moments(group.moments)
        stats = [
            ChannelStats(name, moments.samples, moments.mean.tolist(), moments.std.tolist())
            for (name, _), moments in good.moments.items()
        ]
        return Report(self.samples, by_shard(problems, tables), shapes=self._shapes(), stats=stats)

    def _shapes(self) -> list[ShapeCount]:
        seen: dict[tuple[str, str, object], Counter[tuple[int, ...]]] = defaultdict(Counter)
        for group_key, group in self.groups.items():
            for entry in group_key.schemas[0]:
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
