"""Stages that convert or test a sample's values."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from ...core.arguments import as_list
from ...core.finite import require_finite
from ...core.rows import Rows, origin
from ...core.stage import Declaration, Fields, RowsStage
from ...tensors import computed
from ...tensors.columns import RowsOf
from ...tensors.dtypes import Dtypes, check_dtypes, target
from ...tensors.lazy import Lazy, Tensorlike
from ...tensors.tree import as_tensors, from_numpy, leaves, map_tensors


@dataclass(frozen=True)
class Cast(RowsStage):
    """Give every floating-point tensor the `dtype`, or give the fields of a mapping each their own.

    A named field may also hold a number, a list of numbers, or a numeral from a CSV.
    """

    dtype: Dtypes

    works_on_batches = True

    def __post_init__(self) -> None:
        check_dtypes(self.dtype)

    def declare(self) -> Declaration:
        return Declaration(casts_to=self.dtype, closes=True)

    def run(self, rows: Rows) -> None:
        if self.dtype is None:
            return
        named = self.dtype if isinstance(self.dtype, Mapping) else dict.fromkeys(rows.columns)
        seen: dict[Any, dict[int, Any]] = {}
        for name, dtype in named.items():
            column = rows[name]
            if isinstance(column, RowsOf) and target(self.dtype, name, column.dtype) == column.dtype:
                continue
            convert, memo = partial(self._convert, name), seen.setdefault(dtype, {})
            values = (from_numpy(value) if dtype is None else as_tensors(value, name) for value in column)
            rows[name] = [map_tensors(convert, value, memo) for value in values]

    def _convert(self, name: str, value: Tensorlike) -> Tensorlike:
        dtype = target(self.dtype, name, value.dtype)
        if dtype == value.dtype:
            return value
        return computed.Converted(value, dtype) if isinstance(value, Lazy) or value.is_cpu else value.to(dtype)


@dataclass(frozen=True)
class CheckFinite(RowsStage):
    """Treat a sample as bad if a tensor in `fields` (default: all) holds NaN or Inf."""

    fields: Fields = "*"

    def declare(self) -> Declaration:
        return Declaration(as_list(self.fields))

    def steps_for_check(self, rows: Rows, quick: bool, way: int) -> Iterator[RowsStage]:
        return iter(())  # a check tests every value anyway

    def run(self, rows: Rows) -> None:
        for name in rows.names(as_list(self.fields)):
            loaded = rows.loaded(rows[name])
            for unread, value in zip(rows[name], loaded, strict=True):
                for (path, item), (_, source) in zip(leaves(value, name), leaves(unread), strict=True):
                    tensor = from_numpy(np.float64(item) if isinstance(item, float) else item)
                    require_finite(tensor, path, origin(source))
            rows[name] = loaded
