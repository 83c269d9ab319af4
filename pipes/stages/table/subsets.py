"""Stages that keep a share of the table."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from typing_extensions import Self

from ...core.arguments import as_list
from ...core.context import TableContext
from ...core.stage import Declaration, TableStage
from ...core.table import NAME, Table
from ...errors import warn
from ...order.hashing import fractions, key_of, words
from ...order.quotas import apportion


@dataclass(frozen=True)
class Take(TableStage):
    """Keep only the first samples, as for a quick trial.

        pipe.take(100)

    Args:
        count: how many. The sources of a mix share it in proportion to their sizes, and its epoch draws at most so
            many.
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


@dataclass(frozen=True)
class Split(TableStage):
    """Set samples aside for validation.

        pipe.split("val", val_fraction=0.01)

    Args:
        side: which to keep, "train" or "val"
        val_fraction: the share of the val side
        by: the column whose hash decides; by default the sample's key

    A sample stays on its side as data is added or moved, and whatever the loader's seed is.
    """

    side: Literal["train", "val", "validation"]
    val_fraction: float = 0.05
    by: str | None = None

    is_repeatable = True

    def __post_init__(self) -> None:
        self.require(0 <= self.val_fraction <= 1, "val_fraction must be between 0 and 1")

    def declare(self) -> Declaration:
        return Declaration(as_list(self.by))

    def apply(self, table: Table, context: TableContext) -> Table:
        if table.identifying and self.by is None:
            warn(
                f"The samples of {table.where_from()} have no key but their place, so split moves them between train "
                "and val when a record is added, removed or moved. Give the source a `key`, or split a column to go "
                "`by` (for a recipe: `split_by`)."
            )
        codes, texts = table.codes(self.by or NAME)
        digests = b"".join(hashlib.blake2b((text or "").encode(), digest_size=8).digest() for text in texts)
        keys = np.frombuffer(digests, "<u8")[codes] ^ np.uint64(key_of("split"))
        rows = None if self.by else table.row_numbers()
        counters = np.zeros(len(table), np.int64) if rows is None else rows.astype(np.int64)
        is_val = fractions(words(keys, counters)) < self.val_fraction
        return table.keep(~is_val if self.side == "train" else is_val)
