"""The `take` stage keeps the first samples."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from typing_extensions import Self

from ...core.context import TableContext
from ...core.stage import Declaration, TableStage
from ...core.table import Table
from ...order.quotas import apportion


@dataclass(frozen=True)
class Take(TableStage):
    """Keep only the first samples, as for a quick trial.

        pipe.take(100)

    Args:
        count: the number of samples. The sources of a mix share it in proportion to their sizes, and an epoch draws
            at most that many.
    """

    count: int

    is_repeatable = True

    def __post_init__(self) -> None:
        self.require(self.count >= 0, "the count cannot be negative")

    def declare(self) -> Declaration:
        return Declaration((), at_most=self.count)

    def for_sources(self, sizes: Sequence[int]) -> Sequence[Self]:
        return [replace(self, count=count) for count in apportion(min(self.count, sum(sizes)), sizes)]

    def apply(self, table: Table, context: TableContext) -> Table:
        return table.head(self.count)
