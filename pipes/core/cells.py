"""Converts Arrow cells to Python values, including the ones that pyarrow stores and cannot convert."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import pyarrow as pa

from ..errors import SampleError

_LISTS = {
    pa.ListType: pa.list_,
    pa.LargeListType: pa.large_list,
    pa.ListViewType: pa.list_view,
    pa.LargeListViewType: pa.large_list_view,
}


def with_leaves(kind: pa.DataType, change: Callable[[pa.DataType], pa.DataType]) -> pa.DataType:
    """Return a type with the same nesting and no extension types, whose innermost types have gone through `change`."""
    if isinstance(kind, pa.BaseExtensionType):
        return with_leaves(kind.storage_type, change)
    if pa.types.is_dictionary(kind):
        return pa.dictionary(kind.index_type, with_leaves(kind.value_type, change))
    fields = [kind.field(index) for index in range(kind.num_fields)]
    return with_fields(kind, [x.with_type(with_leaves(x.type, change)) for x in fields]) if fields else change(kind)


def with_fields(kind: pa.DataType, fields: list[pa.Field]) -> pa.DataType:
    """Return a nested type like `kind` that has other children."""
    if pa.types.is_struct(kind):
        return pa.struct(fields)
    if pa.types.is_union(kind):
        return pa.union(fields, kind.mode, kind.type_codes)
    if pa.types.is_map(kind):
        return pa.map_(*fields[0].type)
    if pa.types.is_run_end_encoded(kind):
        return pa.run_end_encoded(*(field.type for field in fields))
    return pa.list_(fields[0], kind.list_size) if pa.types.is_fixed_size_list(kind) else _LISTS[type(kind)](fields[0])


def python_values(name: str, cells: pa.Array) -> list[Any]:
    """Return the cells of the column `name`, or raise a `SampleError` if Python has no value for one."""
    try:
        return list(cells.to_pylist())
    except (ValueError, OverflowError, LookupError, pa.ArrowException) as error:
        with suppress(ValueError, OverflowError, LookupError, pa.ArrowException):  # nanoseconds need pandas
            return list(cells.cast(with_leaves(cells.type, _in_microseconds), safe=False).to_pylist())
        cause = f"its {name!r} ({cells.type}) cannot be converted ({error}). Correct it, or leave that column out."
        raise SampleError(cause, kind="dtype") from None


def printed(cells: pa.Array) -> list[str]:
    """Return the cells as Python prints them, to identify rows. They are all empty if one cannot be converted."""
    try:
        return list(map(str, python_values("", cells)))
    except SampleError:
        return [""] * len(cells)


def _in_microseconds(kind: pa.DataType) -> pa.DataType:
    if getattr(kind, "unit", None) != "ns":
        return kind
    if pa.types.is_timestamp(kind):
        return pa.timestamp("us", kind.tz)
    return pa.duration("us") if pa.types.is_duration(kind) else pa.time64("us")
