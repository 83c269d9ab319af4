"""Stages that convert or test a sample's values."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ...core.arguments import as_list
from ...core.collation import has_path
from ...core.finite import require_finite
from ...core.names import is_glob
from ...core.rows import WHOLE, Rows, origin
from ...core.stage import Declaration, Fields, RowsStage
from ...tensors import computed
from ...tensors.columns import RowsOf
from ...tensors.dtypes import Dtypes, cast_tensors, check_dtypes, rule_for
from ...tensors.lazy import Lazy, Tensorlike
from ...tensors.tree import as_tensors, from_numpy, leaves


@dataclass(frozen=True)
class Cast(RowsStage):
    """Change the dtype of tensors.

        pipe.cast("bfloat16")
        pipe.cast({"*": "bfloat16", "sigma": None})

    Args:
        dtype: one for every floating-point tensor, or a mapping from names, dotted paths and globs. There "*" is all
            other floats, and null is no cast. A named field may also hold a number, a list of numbers, or a CSV's
            numeral.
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
        for name in self.dtype if isinstance(self.dtype, Mapping) else ():
            if not (is_glob(name) or has_path(rows, name)):
                rows[name] = rows[name]  # such as `__source__`; refuses an unknown one
        seen: dict[object, dict[int, Any]] = {}
        for name, column in rows.columns.items():
            field = "" if name == WHOLE else name
            rule = rule_for(self.dtype, field)
            if isinstance(column, RowsOf) and rule.result(column.dtype) == column.dtype:
                continue
            if isinstance(self.dtype, Mapping) and rule == (None, True, False) and not _reaches(self.dtype, field):
                continue
            values = (as_tensors(value, name) if rule.takes_numbers else from_numpy(value) for value in column)
            rows[name] = [cast_tensors(_converted, self.dtype, value, field, field, seen) for value in values]


def _reaches(dtypes: Mapping[str, Any], field: str) -> bool:
    return not field or any(name.startswith(f"{field}.") for name in dtypes)


def _converted(value: Tensorlike, dtype: torch.dtype) -> Tensorlike:
    if dtype == value.dtype:
        return value
    return computed.Converted(value, dtype) if isinstance(value, Lazy) or value.is_cpu else value.to(dtype)


@dataclass(frozen=True)
class CheckFinite(RowsStage):
    """Treat a sample as bad if it holds NaN or Inf.

        pipe.check_finite("latents")

    Args:
        fields: the tensors to look at, as names or globs
    """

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
