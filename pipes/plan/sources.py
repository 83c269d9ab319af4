"""Each source with its sample stages, ready to run."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..core.stage import RowsStage
from ..core.table import Table
from ..storage import Storage


class PlannedStage(NamedTuple):
    stage: RowsStage
    noise_key: object = None


@dataclass(frozen=True)
class PlannedSource:
    table: Table
    storage: Storage
    stages: Sequence[PlannedStage]


def keyed(stages: Sequence[RowsStage], level: str) -> list[PlannedStage]:
    """Noise is keyed by a stage's own key, and by how many random stages with the same key come before it."""
    counts: Counter[tuple[str, ...]] = Counter()
    found = []
    for stage in stages:
        key = (level, *stage.noise_key())
        found.append(PlannedStage(stage, [*key, counts[key]]))
        counts[key] += stage.is_random()
    return found
