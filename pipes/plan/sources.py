"""Holds each source together with its sample stages and their noise keys."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..core.stage import RowsStage, TableStage, VariantsStage
from ..core.table import Table
from ..core.variants import Axis
from ..order.hashing import Ints
from ..storage import Storage
from ..stored.names import noise_key


class PlannedStage(NamedTuple):
    stage: RowsStage
    noise_key: object = None
    later: Sequence[TableStage] = ()  # the table stages that are written after it, although they run first
    occurrence: int = 0  # how many earlier stages have the same key, whether they are random or not

    @property
    def axes(self) -> list[Axis]:
        """The axes of variants that the stage adds."""
        return self.stage.axes(self.occurrence) if isinstance(self.stage, VariantsStage) else []


@dataclass(frozen=True)
class PlannedSource:
    table: Table
    storage: Storage
    stages: Sequence[PlannedStage]

    def variant_counts(self, rows: Ints) -> dict[str, Ints]:
        """Return, for each axis of variants in the stages' order, how many alternatives each of `rows` has."""
        return {
            axis.name: planned.stage.counts(axis.name, self.table, rows)
            for planned in self.stages
            if isinstance(planned.stage, VariantsStage)
            for axis in planned.axes
        }


def with_noise_keys(stages: Sequence[RowsStage], level: str) -> list[PlannedStage]:
    """Key each stage's noise by its `noise_key`, and by the number of earlier random stages with the same key."""
    counts: Counter[tuple[str, ...]] = Counter()
    occurrences: Counter[tuple[str, ...]] = Counter()
    found = []
    for stage in stages:
        key = (level, *noise_key(stage))
        found.append(PlannedStage(stage, [*key, counts[key]], occurrence=occurrences[key]))
        counts[key] += stage.is_random()
        occurrences[key] += 1
    return found
