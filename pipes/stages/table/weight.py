"""Weights for each sample."""

from dataclasses import KW_ONLY, dataclass

import numpy as np
import pyarrow as pa

from ...core.context import TableContext
from ...core.stage import Declaration, TableStage
from ...core.table import CLASS, WEIGHT, Table
from ...errors import RecipeError
from ...formats.manifest.numbers import numerals


@dataclass(frozen=True)
class Weight(TableStage):
    """Draw some samples more often than others.

        pipe.weight("repeats")
        pipe.weight(balance="label")

    Args:
        column: how often an epoch draws each sample: 3 is three times, 0.25 is once in four epochs, and 0 is never
        balance: a column, each of whose values gets an equal share of the epoch. The epoch's size stays.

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
            if name is not None:
                self.require(hidden not in table.data.column_names, "an earlier weight stage has said this already")
                if hidden == WEIGHT:
                    table, values = self._numbers(table, name, context)
                else:
                    values = table.text(name).dictionary_encode()
                table = table.with_column(hidden, values)
        return table

    def _numbers(self, table: Table, name: str, context: TableContext) -> tuple[Table, pa.Array]:
        table, column = numerals(table, name, context)  # by way of text, so that a float32's 0.1 is a tenth
        numbers = column.cast(pa.float64()).to_numpy(zero_copy_only=False)
        is_valid = np.isfinite(numbers) & (numbers >= 0)
        for row in np.flatnonzero(~is_valid & ~table.gone())[:1].tolist():
            raise RecipeError(
                f"weight: {table.keys(np.array([row]))[0]} ({table.where(row)}) has the {name!r} "
                f"{table.column(name)[row].as_py()}. Give it a number from 0 up, or filter it out."
            )
        return table, pa.array(np.where(is_valid, numbers, 0))
