"""The `explode` stage turns a row with a list into one row for each item."""

from dataclasses import KW_ONLY, dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...core.arguments import as_list
from ...core.columns import list_column
from ...core.context import Missing, TableContext
from ...core.identity import with_items
from ...core.stage import Declaration, Fields, TableStage
from ...core.table import HIDDEN, KEY, Table, rows_where
from ...errors import SampleError


@dataclass(frozen=True)
class Explode(TableStage):
    """Make one sample of each item of a list column.

        pipe.explode("captions", to="caption")
        pipe.explode(["starts", "ends"], to=["start", "end"])

    Args:
        fields: the column with the lists, or several whose lists have equal lengths. A single value counts as a list
            of one, and text such as "['a', 'b']" in a CSV as the list that it spells.
        to: the column for each field's items, which replaces the lists. Without it, a column keeps its name, and each
            key of a list of dicts becomes a column.
        missing: for a row without items, "error" or "drop"

    A new sample's key is its parent's, then "@" and the item's value or hash, so it does not depend on the other
    items. It inherits its parent's group, so `split` keeps siblings on one side, and excluding the parent excludes
    them all. For alternatives of which an epoch should see only one, use `variants`.
    """

    fields: Fields
    to: Fields | None = None
    _: KW_ONLY
    missing: Missing = "error"

    is_repeatable = True

    def __post_init__(self) -> None:
        self.require(self.fields, "name a column")
        self.require(len(as_list(self.to or self.fields)) == len(as_list(self.fields)), "give one `to` for each field")
        self.require(not {*HIDDEN, KEY} & set(as_list(self.to)), "that name is reserved")

    def declare(self) -> Declaration:
        return Declaration(as_list(self.fields), as_list(self.to or self.fields), writes_more=self.to is None)

    def apply(self, table: Table, context: TableContext) -> Table:
        names = as_list(self.fields)
        lists = [list_column(table, name) for name in names]
        counts = np.array([pc.list_value_length(column).fill_null(0) for column in lists], np.int64)
        errors = {
            row: SampleError(f"the lists {names} have {counts[:, row].tolist()} items. Make them equal.", kind="shape")
            for row in rows_where((counts != counts[0]).any(0))
        }
        table = context.reject_rows(table, errors, "samples have lists of unequal lengths")
        lists = [column.filter(~table.drop_mask()) for column in lists]
        table = table.settled()
        items: dict[str, pa.Array] = {}
        for to, column in zip(as_list(self.to or self.fields), lists, strict=True):
            values = column.flatten()
            is_spread = self.to is None and pa.types.is_struct(values.type)
            items |= dict(zip(values.type.names, values.flatten(), strict=True)) if is_spread else {to: values}
        for name in items:
            self.require(name in names or not table.has(name), f"the table has a column {name!r}. Give another `to`")
        has_value = np.any([np.asarray(values.is_valid()) for values in items.values()], axis=0)
        parents = np.asarray(pc.list_parent_indices(lists[0]))[has_value]
        is_empty = np.bincount(parents, minlength=len(table)) == 0
        table = context.handle_missing(table, is_empty, f"item of {names[0]!r}", self.missing, table.where)
        for name in names:
            table = table.without(name)
        return with_items(table, parents, {name: values.filter(has_value) for name, values in items.items()})
