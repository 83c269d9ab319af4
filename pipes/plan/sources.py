"""Each source with its sample stages, ready to run."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..core.stage import RowsStage, TableStage
from ..core.table import Table
from ..storage import Storage
from ..stored.names import noise_key


class PlannedStage(NamedTuple):
    stage: RowsStage
    noise_key: object = None
    later: Sequence[TableStage] = ()  # written after it, though they ran before it
    occurrence: int = 0  # how many earlier stages have the same key, whether they are random or not


@dataclass(frozen=True)
class PlannedSource:
    table: Table
    storage: Storage
    stages: Sequence[PlannedStage]


def with_noise_keys(stages: Sequence[RowsStage], level: str) -> list[PlannedStage]:
    """Noise is keyed by a stage's own key, and by how many random stages with the same key come before it."""
    counts: Counter[tuple[str, ...]] = Counter()
    occurrences: Counter[tuple[str, ...]] = Counter()
    found = []
    for stage in stages:
        key = (level, *noise_key(stage))
        found.append(PlannedStage(stage, [*key, counts[key]], occurrence=occurrences[key]))
        counts[key] += stage.is_random()
        occurrences[key] += 1
    return found
