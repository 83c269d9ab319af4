"""The `filter` stage keeps the rows that pass a test."""

import fnmatch
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...core.arguments import as_list, conform
from ...core.context import TableContext
from ...core.functions import as_function, seeded_for_table
from ...core.stage import Declaration, RowsStage, TableStage
from ...core.table import TEXT, Mask, Table
from ...errors import RecipeError
from ...formats.manifest.numbers import numerals
from ...messages import suggest
from ..sources.dataset import GetItem

_ORDERINGS = {"lt": pc.less, "le": pc.less_equal, "gt": pc.greater, "ge": pc.greater_equal}
_TESTS = ("eq", "ne", "in", "not_in", *_ORDERINGS, "glob", "matches", "present")
_NUMERAL = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")


@dataclass(frozen=True)
class Filter(TableStage):
    """Keep only some samples, by the table's columns. It does not see loaded tensors.

        pipe.filter({"label": 3, "seconds": {"ge": 2, "lt": 10}})

    Args:
        where: conditions that must all hold, or a function of a row, or its `module:name`

    The tests are eq, ne, in, not_in, lt, le, gt, ge, glob, matches (a regular expression) and present. An empty cell
    passes only ne, not_in and `present: false`. A test against a number also reads text such as 2.5 or 2,5, and raises
    for a cell that is not a number.
    """

    where: Callable[[dict[str, Any]], object] | str | Mapping[str, Any]

    is_repeatable = True

    def __post_init__(self) -> None:
        if isinstance(self.where, str):
            object.__setattr__(self, "where", as_function(self.where))
        for _, test, value in self._conditions():
            self.require(test in _TESTS, f"there is no test {test!r}. {suggest(test, _TESTS)[:-1]}")
            if test in (*_ORDERINGS, "glob", "matches"):
                self.require(value is not None and not isinstance(value, list | tuple | set), f"{test} takes one value")

    def declare(self) -> Declaration:
        return Declaration(list(self.where) if isinstance(self.where, Mapping) else None)

    def check_follows(self, earlier: Sequence[RowsStage]) -> None:
        """Raise after a stage with the user's code, since the filter would seem to test results that it never sees."""
        if any(isinstance(stage, GetItem) for stage in earlier):  # the table has no column to change
            if callable(self.where):
                raise RecipeError(
                    "filter runs on the table, at start, and cannot see a dataset's items. Give a condition on "
                    "the column 'index', or wrap the dataset in torch.utils.data.Subset."
                )
        else:
            for stage in earlier:
                if callable(self.where) or (stage.declare().needs_values and stage.declare().writes_more):
                    raise self.ordering_error(stage)
        super().check_follows(earlier)

    def apply(self, table: Table, context: TableContext) -> Table:
        if callable(self.where):
            with seeded_for_table("filter", len(table)):
                return table.keep(np.fromiter((bool(self.where(row)) for row in table.records()), bool, len(table)))

        @cache
        def numbers(name: str) -> pa.Array:
            nonlocal table
            table, column = numerals(table, name, context)
            return column

        mask = np.ones(len(table), bool)
        for name, test, value in self._conditions():
            try:
                mask &= _holds(table, name, test, value, numbers)
            except (pa.ArrowException, re.error) as error:
                raise RecipeError(f"{self.describe()}: {name} cannot be tested in this way: {error}") from None
        return table.keep(mask)

    def _conditions(self) -> list[tuple[str, str, Any]]:
        found = []
        for name, tests in self.where.items() if isinstance(self.where, Mapping) else ():
            if not isinstance(tests, Mapping):
                tests = {"in" if isinstance(tests, list | tuple) else "eq": tests}
            found += [(name, test, value) for test, value in tests.items()]
        return found


def _holds(table: Table, name: str, test: str, value: Any, numbers: Callable[[str], pa.Array]) -> Mask:
    column = table.column(name)
    if test in ("ne", "not_in"):
        return ~_holds(table, name, "in", value, numbers)
    if test == "present" or value is None:
        passed = column.is_valid() if conform(value or False, bool, f"filter: {name}") else column.is_null()
    elif test in ("glob", "matches"):
        search = re.compile(f"^{fnmatch.translate(str(value))}" if test == "glob" else str(value)).search
        codes, texts = table.codes(name)
        return np.array([text is not None and bool(search(text)) for text in texts], bool)[codes]
    else:
        wanted = list(value) if isinstance(value, set | frozenset) else as_list(value)
        is_numeric = pa.types.is_integer(column.type) or pa.types.is_floating(column.type)
        is_numeric |= test in _ORDERINGS and bool(_NUMERAL.fullmatch(str(value)))  # as text, 10 is below 2.50
        if pa.types.is_boolean(column.type) or any(isinstance(item, bool) for item in wanted):
            column, values = column.cast(pa.bool_()), pa.array(conform(wanted, list[bool], f"filter: {name}"))
        elif is_numeric or any(isinstance(item, int | float) for item in wanted):  # CSV holds numbers as text
            values = pa.array(conform(wanted, list[float], f"filter: {name}"))
            if column.type in (pa.string(), TEXT):
                column = numbers(name)
            if pa.types.is_integer(values.type) and not pa.types.is_primitive(column.type):
                with suppress(pa.ArrowInvalid):  # a long id has more digits than a float
                    column = column.cast(pa.int64())
            if not (pa.types.is_integer(column.type) and pa.types.is_integer(values.type)):
                kind = column.type if pa.types.is_float32(column.type) else pa.float64()
                column, values = column.cast(kind, safe=False), values.cast(kind, safe=False)
        else:
            column, values = table.text(name), pa.array(wanted, TEXT)
        passed = _ORDERINGS[test](column, values[0]) if test in _ORDERINGS else pc.is_in(column, values)
    return np.asarray(passed.fill_null(False))
