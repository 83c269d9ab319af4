"""The `weight` stage sets how often each sample is drawn."""

from dataclasses import KW_ONLY, dataclass

import numpy as np
import pyarrow as pa

from ...core.context import TableContext
from ...core.stage import Declaration, TableStage
from ...core.table import CLASS, WEIGHT, Table, rows_where
from ...errors import RecipeError
from ...formats.manifest.numbers import numerals

_INHERITED = b"inherited"


def as_inherited(table: Table) -> Table:
    """Mark the weights that a precomputed folder has from its input. A `weight` stage replaces those."""
    for name in filter(table.has, (WEIGHT, CLASS)):
        table = table.with_metadata(name, {_INHERITED: ""})
    return table


@dataclass(frozen=True)
class Weight(TableStage):
    """Draw some samples more often than others.

        pipe.weight("repeats")
        pipe.weight(balance="label")

    Args:
        column: how often an epoch draws each sample: 3 is three times, 0.25 is once in four epochs, and 0 is never
        balance: a column, each of whose values gets an equal share of the epoch. The epoch's size is unchanged.

    In a mix, both hold within each source, and the mix's weights count the result.
    """

    column: str | None = None
    _: KW_ONLY
    balance: str | None = None

    is_repeatable = True

    def __post_init__(self) -> None:
        self.require(self.column or self.balance, "give a column of weights, or one to balance by")

    def declare(self) -> Declaration:
        return Declaration(reads=[name for name in (self.column, self.balance) if name])

    def apply(self, table: Table, context: TableContext) -> Table:
        for hidden, name in {WEIGHT: self.column, CLASS: self.balance}.items():
            is_set = table.has(hidden) and _INHERITED not in (table.data.field(hidden).metadata or ())
            self.require(name is None or not is_set, "an earlier weight stage has set this already")
        if self.column is not None:
            table = self._with_weights(table, self.column, context)
        if self.balance is not None:
            table = table.with_column(CLASS, table.text(self.balance).dictionary_encode())
        return table

    def _with_weights(self, table: Table, name: str, context: TableContext) -> Table:
        table, column = numerals(table, name, context)  # parsed from text, so that a float32's 0.1 is exactly 0.1
        numbers = column.cast(pa.float64()).to_numpy(zero_copy_only=False)
        is_valid = np.isfinite(numbers) & (numbers >= 0)
        if rows := rows_where(~is_valid & ~table.drop_mask()):
            row = rows[0]
            raise RecipeError(
                f"weight: {table.key(row)} ({table.where(row)}) has the {name!r} "
                f"{table.column(name)[row].as_py()}. Give it a number from 0 up, or filter it out."
            )
        return table.with_column(WEIGHT, pa.array(np.where(is_valid, numbers, 0)))
