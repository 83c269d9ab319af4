"""Stages that convert, test or hand over a sample's values."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from ...core.arguments import as_list
from ...core.importing import import_object
from ...core.rows import ABSENT, Rows, origin
from ...core.stage import Fields, RowsStage, apply_function, wants_rng
from ...errors import SampleError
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

    def run(self, rows: Rows) -> None:
        for name in rows.names(as_list(self.fields)):
            loaded = rows.loaded(rows[name])
            for unread, value in zip(rows[name], loaded, strict=True):
                for (path, item), (_, source) in zip(leaves(value, name), leaves(unread), strict=True):
                    tensor = from_numpy(np.float64(item) if isinstance(item, float) else item)
                    require_finite(tensor, path, origin(source))
            rows[name] = loaded


def require_finite(tensor: Any, name: str, file: str | None) -> None:
    if not isinstance(tensor, torch.Tensor) or not tensor.is_floating_point() or not tensor.numel():
        return
    tensor = tensor.float() if tensor.itemsize == 1 else tensor
    if not tensor.sum().isfinite() and not tensor.isfinite().all():  # the sum is quicker, but may overflow
        counts = f"{int(tensor.isnan().sum()):,} NaN and {int(tensor.isinf().sum()):,} Inf"
        cause = f"{name} holds {counts} among {tensor.numel():,} values. Encode it again, or leave it out."
        raise SampleError(cause, file=file, kind="not_finite")


@dataclass(frozen=True)
class Map(RowsStage):
    """Replace the sample (after `collate`: the batch), or only its `field`, by `fn` of it.

    `fn` is a function or its `module:name`. If it has a parameter `rng`, it gets the sample's own `Rng`. Naming
    a `field` keeps the others on the fast path.
    """

    fn: Callable[..., Any] | str
    field: str | None = None

    works_on_batches = True

    def __post_init__(self) -> None:
        if isinstance(self.fn, str):
            vars(self)["fn"] = import_object(self.fn)
        self.require(callable(self.fn), "fn must be a function")

    @property
    def _function(self) -> Callable[..., Any]:
        assert callable(self.fn)
        return self.fn

    def stage_label(self) -> str:
        return f"map({self._name()})"

    def _name(self) -> str:
        function = getattr(self.fn, "func", self.fn)  # of a partial
        return getattr(function, "__name__", type(function).__name__)

    def is_random(self) -> bool:
        return wants_rng(self._function)

    def fields_written(self) -> Sequence[str]:
        return as_list(self.field)

    def random_name(self) -> str:
        return self.stage_label()

    def run(self, rows: Rows) -> None:
        if self.field is None:
            rows.replace(apply_function(self._function, rows.samples(), rows))
        else:
            if any(value is ABSENT for value in rows[self.field]):
                raise SampleError(f"it has no {self.field!r}, unlike other samples.", kind="missing_key")
            rows[self.field] = apply_function(self._function, rows[self.field], rows)
