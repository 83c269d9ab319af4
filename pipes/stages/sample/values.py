"""Stages that cast a sample's values or check them for NaN and Inf."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import numpy as np
import torch

from ...core.arguments import as_list
from ...core.casting import CastStage
from ...core.collation import has_path
from ...core.names import is_glob
from ...core.rows import WHOLE, Rows
from ...core.stage import Declaration, Fields, FiniteStage, RowsStage
from ...tensors import computed
from ...tensors.columns import ShardRowsColumn
from ...tensors.dtypes import Dtypes, cast_tensors, check_dtypes, is_small, rule_for
from ...tensors.finite import automatic_checks, check_field, to_checked
from ...tensors.lazy import Lazy, Tensorlike
from ...tensors.ref import Ref
from ...tensors.tree import TENSORS, as_tensors, from_numpy, leaves, map_tensors


@dataclass(frozen=True)
class Cast(CastStage):
    """Change the dtype of tensors.

        pipe.cast("bfloat16")
        pipe.cast({"*": "bfloat16", "pose": None, "sigma": "float32"})

    A sample with a value that overflows the new dtype, as 1e5 does float16, is a bad sample.

    Args:
        dtype: one dtype for latents and embeddings, or a mapping from names, dotted paths and globs. One dtype, or "*"
            in a mapping, casts all floating-point tensors except scalars and unpadded vectors of at most 8 values, such
            as timesteps and sizes. A named field is always cast, unless its dtype is null, and may also hold a number,
            a list of numbers, or a CSV's numeral.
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
                rows[name] = rows[name]  # adds a built-in field such as `__source__`, or raises
        seen: dict[object, tuple[Tensorlike, Any]] = {}
        small = self.batching.in_batch(rows.samples()[0]) if rows.collated else self.batching.in_samples(rows)
        for name, column in rows.columns.items():
            field = "" if name == WHOLE else name
            rule = rule_for(self.dtype, field)
            if isinstance(column, ShardRowsColumn) and rule.result(column.dtype) == column.dtype:
                continue
            if (
                isinstance(self.dtype, Mapping)
                and rule == (None, True, False)
                and not _has_inner_rules(self.dtype, field)
            ):
                continue
            values = (as_tensors(value, name) if rule.takes_numbers else from_numpy(value) for value in column)
            rows[name] = [cast_tensors(_converted, small, self.dtype, value, field, field, seen) for value in values]


def _has_inner_rules(dtypes: Mapping[str, Any], field: str) -> bool:
    return not field or any(name.startswith(f"{field}.") or (name != "*" and is_glob(name)) for name in dtypes)


def _converted(value: Tensorlike, dtype: torch.dtype) -> Tensorlike:
    if dtype == value.dtype:
        return value
    return computed.Converted(value, dtype) if isinstance(value, Lazy) or value.is_cpu else to_checked(value, dtype)


@dataclass(frozen=True)
class CheckFinite(FiniteStage):
    """Treat a sample as bad if it holds NaN or Inf. Values are tested as they are read, so unread ones cost nothing.

        pipe.check_finite("text")
        pipe.check_finite(False)

    Args:
        fields: the tensors to check, as names or globs. False turns off the automatic checks of the whole pipe:
            those of a recipe, of `sample_latent` and `normalize`, and for overflow in a cast.
        automatic: for recipes. The check is one that `check_finite(False)` turns off, and no part of `precompute`'s
            fingerprints. A glob may match nothing, and skips scalars, short vectors, masks and biases.
    """

    fields: Fields | bool = "*"
    _: KW_ONLY
    automatic: bool = False

    def opts_out(self) -> bool:
        return self.fields is False

    def declare(self) -> Declaration:
        if isinstance(self.fields, bool):
            return Declaration(["*"] * self.fields, closes=not self.fields)
        return Declaration(as_list(self.fields))

    def check_steps(self, rows: Rows) -> Iterator[RowsStage]:
        return iter(())  # a check tests every value anyway

    def run(self, rows: Rows) -> None:
        if self.automatic and not automatic_checks.get():
            return
        patterns = self.declare().reads or ()
        for name in rows.names(patterns) if self.automatic else rows.require_names(patterns):
            column, from_glob = rows[name], self.automatic and name not in patterns
            if not isinstance(column, ShardRowsColumn):
                rows[name] = [self._checked(value, name, from_glob) for value in column]
            elif column.dtype.is_floating_point and not (from_glob and _may_hold_inf(name, column.shape)):
                rows[name] = replace(column, finite_field=name)

    def _checked(self, value: Any, name: str, from_glob: bool) -> Any:
        """Return `value` with its unread tensors marked for the test. The others are tested now."""
        marked: dict[int, Lazy] = {}
        for path, item in [(name, value)] if isinstance(value, TENSORS) else leaves(value, name):
            if from_glob and _may_hold_inf(path, getattr(item, "shape", ())):
                continue
            if isinstance(item, Lazy):
                if item.dtype.is_floating_point:
                    marked[id(item)] = (
                        item.with_check(path) if isinstance(item, Ref) else computed.Checked(item, path, "check_finite")
                    )
            elif isinstance(tensor := from_numpy(np.float64(item) if isinstance(item, float) else item), torch.Tensor):
                check_field(tensor, path)
        if not marked or isinstance(value, Lazy):
            return marked.get(id(value), value)
        return map_tensors(lambda item: marked.get(id(item), item), value)


def _may_hold_inf(path: str, shape: Sequence[int]) -> bool:
    """Tell whether NaN or Inf may be intentional, as for a missing score or in an attention bias."""
    return is_small(shape) or "mask" in path or "bias" in path
