"""Stages that keep some rows of the table."""

import fnmatch
import hashlib
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from typing_extensions import Self

from ...core.arguments import as_list, conform
from ...core.context import TableContext
from ...core.importing import import_object
from ...core.stage import TableStage
from ...core.table import NAME, TEXT, Mask, Table
from ...errors import RecipeError
from ...messages import suggest
from ...order.hashing import fractions, key_of, words
from ...order.quotas import apportion

_ORDERINGS = {"lt": pc.less, "le": pc.less_equal, "gt": pc.greater, "ge": pc.greater_equal}
_TESTS = ("eq", "ne", "in", "not_in", *_ORDERINGS, "glob", "matches", "present")
_NUMERAL = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")


@dataclass(frozen=True)
class Filter(TableStage):
    """Keep the samples for which `where` holds. It sees the table's columns, not loaded tensors.

    `where` is a function of a row (or its `module:name`), or conditions that must all hold:
    `{"label": 3, "seconds": {"ge": 2, "lt": 10}}`. The tests are eq, ne, in, not_in, lt, le, gt, ge, glob,
    matches (a regular expression) and present. An empty cell passes only ne, not_in and `present: false`.
    """

    where: Callable[[dict[str, Any]], object] | str | Mapping[str, Any]

    def __post_init__(self) -> None:
        if isinstance(self.where, str):
            vars(self)["where"] = import_object(self.where)
            self.require(callable(self.where), "it must name a function")
        for _, test, value in self._conditions():
            self.require(test in _TESTS, f"there is no test {test!r}. {suggest(test, _TESTS)[:-1]}")
            if test in (*_ORDERINGS, "glob", "matches"):
                self.require(value is not None and not isinstance(value, list | tuple | set), f"{test} takes one value")

    def columns_read(self) -> Sequence[str] | None:
        return list(self.where) if isinstance(self.where, Mapping) else None

    def apply(self, table: Table, context: TableContext) -> Table:
        if callable(self.where):
            return table.keep(np.fromiter((bool(self.where(row)) for row in table.records()), bool, len(table)))
        mask = np.ones(len(table), bool)
        for name, test, value in self._conditions():
            try:
                mask &= _holds(table, name, test, value)
            except (pa.ArrowException, re.error) as error:
                raise RecipeError(f"{self.describe()}: {name} cannot be tested so: {error}") from None
        return table.keep(mask)

    def _conditions(self) -> list[tuple[str, str, Any]]:
        found = []
        for name, tests in self.where.items() if isinstance(self.where, Mapping) else ():
            if not isinstance(tests, Mapping):
                tests = {"in" if isinstance(tests, list | tuple) else "eq": tests}
            found += [(name, test, value) for test, value in tests.items()]
        return found


def _holds(table: Table, name: str, test: str, value: Any) -> Mask:
    column = table.column(name)
    if test in ("ne", "not_in"):
        return ~_holds(table, name, "in", value)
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
            if pa.types.is_integer(values.type) and not pa.types.is_primitive(column.type):
                with suppress(pa.ArrowInvalid):  # a long id has more digits than a float
                    column = column.cast(pa.int64())
            if not (pa.types.is_integer(column.type) and pa.types.is_integer(values.type)):
                kind = column.type if pa.types.is_float32(column.type) else pa.float64()
                column, values = column.cast(kind, safe=False), values.cast(kind, safe=False)
        else:
            column, values = table.text(name), pa.array(wanted, TEXT)
        passed = _ORDERINGS[test](column, values[0]) if test in _ORDERINGS else pc.is_in(column, values)
    mask: Mask = passed.fill_null(False).to_numpy(zero_copy_only=False)
    return mask


@dataclass(frozen=True)
class Take(TableStage):
    """Keep the first `count` samples. The sources of a mix share the count in proportion to their sizes."""

    count: int

    def __post_init__(self) -> None:
        self.require(self.count >= 0, "the count cannot be negative")

    def for_streams(self, sizes: Sequence[int]) -> Sequence[Self]:
        return [replace(self, count=count) for count in apportion(min(self.count, sum(sizes)), sizes)]

    def apply(self, table: Table, context: TableContext) -> Table:
        return table.keep(np.arange(len(table)) < self.count)


@dataclass(frozen=True)
class Split(TableStage):
    """Keep the "train" or the "val" side, by a hash of each sample's key or of its column `by`.

    A sample stays on its side as data is added or moved, and whatever the loader's seed is.
    """

    side: Literal["train", "val", "validation"]
    val_fraction: float = 0.05
    by: str | None = None

    def __post_init__(self) -> None:
        self.require(0 <= self.val_fraction <= 1, "val_fraction must be between 0 and 1")

    def columns_read(self) -> Sequence[str]:
        return as_list(self.by)

    def apply(self, table: Table, context: TableContext) -> Table:
        codes, texts = table.codes(self.by or NAME)
        digests = b"".join(hashlib.blake2b((text or "").encode(), digest_size=8).digest() for text in texts)
        keys = np.frombuffer(digests, "<u8")[codes] ^ np.uint64(key_of("split"))
        rows = None if self.by else table.row_numbers()
        counters = np.zeros(len(table), np.int64) if rows is None else rows.astype(np.int64)
        is_val = fractions(words(keys, counters)) < self.val_fraction
        return table.keep(~is_val if self.side == "train" else is_val)
