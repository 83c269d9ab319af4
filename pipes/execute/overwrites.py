"""Keeps a stage from silently replacing a value that something else supplied."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ..core.names import matching
from ..core.rows import ABSENT, Rows, source_file
from ..core.stage import RowsStage, TableStage
from ..errors import RecipeError
from ..messages import redact
from ..tensors.tree import TENSORS, from_numpy, materialize

FieldColumns = Mapping[str, Sequence[Any]]
History = Sequence[tuple[RowsStage, FieldColumns]]  # the stages that have run, each with the columns that it was given


def protect_fields(history: History, rows: Rows) -> None:
    """Raise if the last stage, a load, changed a field other than the ones that name what it reads.

    A load may fill a field that is empty. Where it has no value for a sample, the earlier value is put back.
    """
    stage, before = history[-1]
    changed = _changed(before, rows)
    if not changed:
        return
    inputs = [name for pattern in stage.declare().reads or () for name in matching(pattern, before)]
    inputs += [rows.table.row_columns[name] for name in inputs if name in rows.table.row_columns]
    for name in changed:
        if name in inputs:
            continue
        pairs = list(zip(before[name], rows[name], strict=True))
        for old, new in pairs:
            if not (_is_empty(old) or _is_empty(new) or _same(old, new)):
                raise RecipeError(
                    f"it would overwrite the field {name!r}, which {_supplier(history, name, rows)} supplied: "
                    f"{_summary(old)} would become {_summary(new)}. Load it under another name, with `to` or with a "
                    f"mapping such as {{'other_{name}': '{name}'}} for `keys` or `columns`, or leave it out of those. "
                    f"To replace it on purpose, put drop({name!r}) before this stage."
                )
        rows[name] = [old if _is_empty(new) and old is not ABSENT else new for old, new in pairs]


def protect_table_inputs(history: History, rows: Rows, later: Sequence[TableStage]) -> None:
    """Raise if the last stage changed a column that a table stage, written after it, has already read."""
    stage, before = history[-1]
    for name in _changed(before, rows):
        for reader in later:
            is_read = name in rows.table.names and name in (reader.declare().reads or ())
            if is_read and not all(map(_same, before[name], rows[name])):
                raise RecipeError(f"it overwrites the column {name!r}, but {reader.ordering_error(stage)}")


def _changed(before: FieldColumns, rows: Rows) -> list[str]:
    return [name for name, column in before.items() if rows.columns.get(name, column) is not column]


def _is_empty(value: Any) -> bool:
    return value is None or value is ABSENT


def _same(old: Any, new: Any) -> bool:
    """Compare two values regardless of how they are stored, so that 1, "1" and a tensor that holds 1 are the same."""
    if old is new:
        return True
    old, new = from_numpy(old), from_numpy(new)
    if isinstance(old, Mapping) and isinstance(new, Mapping):
        return all(_same(old.get(key), new.get(key)) for key in {*old, *new})
    if isinstance(old, list | tuple) and isinstance(new, list | tuple):
        return len(old) == len(new) and all(map(_same, old, new))
    if isinstance(old, str | bytes) and isinstance(new, str | bytes):
        return old == new
    if isinstance(old, TENSORS) and not isinstance(new, TENSORS):
        old, new = new, old
    try:
        first, second = _as_tensor(old), _as_tensor(new)
    except (TypeError, ValueError, RuntimeError):  # one of them is not numeric
        return not isinstance(new, TENSORS) and bool(old == new)
    if first.squeeze().shape != second.squeeze().shape:
        return False
    dtype = torch.promote_types(first.dtype, second.dtype)
    if second.is_floating_point() and not isinstance(old, TENSORS):
        dtype = second.dtype  # a manifest's 0.1 equals a float32's 0.1
    return torch.allclose(first.squeeze().to(dtype), second.squeeze().to(dtype), rtol=0, atol=0, equal_nan=True)


def _as_tensor(value: Any) -> torch.Tensor:
    if isinstance(value, TENSORS):
        tensor: torch.Tensor = materialize(value)
        return tensor
    if isinstance(value, str):
        value = int(value) if value.isdecimal() else float(value)
    return torch.tensor(value, dtype=torch.int64 if isinstance(value, int) else torch.float64, device="cpu")


def _supplier(history: History, name: str, rows: Rows) -> str:
    """Name the stage that gave a field the value that it had before the last stage."""
    column = history[-1][1][name]
    for stage, before in reversed(history[:-1]):
        if before.get(name) is not column:
            return stage.stage_label()
    return f"the table of {rows.table.origin_name()}" if name in rows.table.names else "an earlier stage"


def _summary(value: Any) -> str:
    if isinstance(value, TENSORS):
        shown = repr(materialize(value).item()) if math.prod(value.shape) == 1 else f"a tensor {list(value.shape)}"
        return f"{shown} from {redact(file)}" if (file := source_file(value)) else shown
    return redact(repr(value))[:80]
