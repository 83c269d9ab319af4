"""Defines the stage that loads each sample's row from shards of any format."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any

from ...core.arguments import as_list
from ...core.names import Keys, is_glob, matching
from ...core.rows import ABSENT, Rows
from ...core.stage import Declaration, RowsStage
from ...errors import SampleError
from ...formats.rows import gather_rows, select_rows, take_rows
from ...tensors.columns import RowSelection
from ...tensors.dtypes import Dtype, name_of, to_dtype
from ...tensors.ref import Ref

# Takes a shard and the row numbers needed from it. Returns each field's column: a tensor or list with all of the
# shard's rows, or `RowValues` with just those.
OpenShard = Callable[[Any, list[int]], Mapping[str, Any]]
ColumnsByField = Mapping[str, Mapping[Any, Any]]  # each field's column in each shard


class LoadRows(RowsStage):
    """Loads the rows of a batch, and opens each shard once. A subclass says how to open one."""

    def _load_rows(self, rows: Rows, shards: Sequence[Any], numbers: Sequence[Any], open_shard: OpenShard) -> list[str]:
        """Add the fields of each sample's shard and row number to `rows`, and return their names."""
        selections = select_rows(shards, numbers)
        opened = rows.storage.each(lambda shard: open_shard(shard, selections[shard][1]), list(selections))
        by_shard = dict(zip(selections, opened, strict=True))
        names = list(dict.fromkeys(name for fields in opened for name in fields))
        columns = {name: {shard: fields.get(name, ABSENT) for shard, fields in by_shard.items()} for name in names}
        rows.columns |= self._gather(rows, columns, selections, set(map(type, numbers)) == {int})
        return names

    def _gather(
        self, rows: Rows, columns: ColumnsByField, selections: Mapping[Any, RowSelection], are_integers: bool
    ) -> dict[str, Sequence[Any]]:
        """Return each field's values in batch order. Row numbers that are not integers are checked one by one."""
        return {
            name: gather_rows(selections, len(rows), partial(take_rows, name, column), column if are_integers else None)
            for name, column in columns.items()
        }


@dataclass(frozen=True)
class LoadNamedColumns(LoadRows):
    """Loads rows of formats with a schema, whose columns are chosen by name and may be viewed as another dtype."""

    field: str = "shard"
    columns: Keys = None
    _: KW_ONLY
    view: Mapping[str, Dtype] | None = None
    shape: Mapping[str, Sequence[int] | str] | None = None

    def __post_init__(self) -> None:
        for dtype in (self.view or {}).values():
            to_dtype(dtype)

    def declare(self) -> Declaration:
        names = list(self.columns) if isinstance(self.columns, Mapping) else as_list(self.columns)
        return Declaration([self.field], names, writes_more=self.columns is None, loads=True)

    def run(self, rows: Rows) -> None:
        numbers = rows[rows.table.row_columns[self.field]]
        self._load_rows(rows, rows[self.field], numbers, partial(self._open_shard, rows))
        for name in self._viewed_fields():
            dtype, shape = (self.view or {}).get(name), (self.shape or {}).get(name)
            shapes = rows.loaded(rows[shape]) if isinstance(shape, str) else [shape] * len(rows)
            rows[name] = [_view(name, value, dtype, sizes) for value, sizes in zip(rows[name], shapes, strict=True)]

    def _open_shard(self, rows: Rows, shard: str, numbers: list[int]) -> Mapping[str, Any]:
        raise NotImplementedError

    def _viewed_fields(self) -> list[str]:
        return list({**(self.view or {}), **(self.shape or {})})

    def _wanted(self, available: Collection[str]) -> Mapping[str, str]:
        """Map each field to its stored column. If no glob matches, return the globs, so that reading them raises."""
        if isinstance(self.columns, Mapping):
            return self.columns
        patterns = as_list(self.columns or "*")
        names = [name for glob in patterns for name in (matching(glob, available) if is_glob(glob) else [glob])]
        return {name: name for name in names or patterns}


def _view(name: str, value: Any, view: Dtype | None, shape: Any) -> Ref:
    """Reinterpret the bytes of `value` with the dtype `view` and `shape`. By default only the last size changes."""
    if not isinstance(value, Ref) or value.strides:
        raise SampleError(f"{name!r} is not an array or bytes column, so it has no view.", kind="dtype")
    size, dtype = math.prod(value.shape) * value.dtype.itemsize, value.dtype if view is None else to_dtype(view)
    sizes = [*value.shape[:-1], -1] if shape is None else [int(n) for n in shape]
    if sizes.count(-1) == 1 and (others := -math.prod(sizes)) > 0:
        sizes[sizes.index(-1)] = size // dtype.itemsize // others
    if min(sizes, default=0) < 0 or math.prod(sizes) * dtype.itemsize != size:
        cause = f"the {size:,} bytes of {name!r} are not a {name_of(dtype)} tensor of shape {sizes}. Correct `view`."
        raise SampleError(cause, file=value.file.path, kind="shape")
    return Ref(value.file, value.offset, dtype, tuple(sizes), None, value.stage)
