"""Classifies Arrow types as tensors, bytes, text or records."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from ...core.cells import with_fields, with_leaves

NUMBERS = {
    pa.from_numpy_dtype(name): getattr(torch, name)
    for name in "bool uint8 int8 uint16 int16 uint32 int32 uint64 int64 float16 float32 float64".split()  # noqa: SIM905
}
TEXTS = pa.string(), pa.large_string(), pa.string_view()

_LIST_VIEWS = pa.ListViewType, pa.LargeListViewType
_VIEWS = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}
_AS_BYTES = {pa.string(): pa.binary(), pa.large_string(): pa.large_binary(), pa.string_view(): pa.binary_view()}


def storage_of(kind: pa.DataType) -> pa.DataType:
    """Strip an extension type. Arrow knows one only while its package is imported, so nothing may depend on it."""
    return storage_of(kind.storage_type) if isinstance(kind, pa.BaseExtensionType) else kind


def fields_of(kind: pa.DataType) -> list[pa.Field]:
    kind = storage_of(kind)
    return [kind.field(index) for index in range(kind.num_fields)]


def leaves_of(kind: pa.DataType) -> Iterator[pa.DataType]:
    if not storage_of(kind).num_fields:
        yield storage_of(kind)
    for field in fields_of(kind):
        yield from leaves_of(field.type)


def is_list(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType) and not pa.types.is_map(kind)


def is_binary(kind: pa.DataType) -> bool:
    return kind in (pa.binary(), pa.large_binary(), pa.binary_view()) or pa.types.is_fixed_size_binary(kind)


def is_record_of(kind: pa.DataType, *names: str) -> bool:
    return pa.types.is_struct(kind) and sorted(field.name for field in kind) == sorted(names)


def tensor_dtype(kind: pa.DataType) -> torch.dtype | None:
    """Return the dtype of lists of numbers, nested to any depth, or None for any other type."""
    if not is_list(kind := storage_of(kind)):
        return None
    return NUMBERS.get(storage_of(kind.value_type)) or tensor_dtype(kind.value_type)


def is_large(kind: pa.DataType) -> bool:
    """Return whether the type holds bytes or tensors."""
    kind = storage_of(plain(kind))
    return is_binary(kind) or tensor_dtype(kind) is not None or any(is_large(x.type) for x in fields_of(kind))


def plain(kind: pa.DataType) -> pa.DataType:
    """Return the type without dictionaries, runs and views, whose values are not stored in row order."""
    stored = storage_of(kind)
    if pa.types.is_dictionary(stored) or pa.types.is_run_end_encoded(stored):
        return plain(stored.value_type)
    fields, is_view = [x.with_type(plain(x.type)) for x in fields_of(stored)], isinstance(stored, _LIST_VIEWS)
    if fields == fields_of(stored) and not is_view:
        return _VIEWS.get(stored, kind)
    return pa.large_list(fields[0]) if is_list(stored) or is_view else with_fields(stored, fields)


def as_plain(array: pa.Array) -> pa.Array:
    """Convert an array to its `plain` type. pyarrow's cast lacks some of these conversions, and gets views wrong."""
    if (target := plain(array.type)) == array.type:
        return array
    array = array.storage if isinstance(array, pa.ExtensionArray) else array
    if pa.types.is_dictionary(array.type):
        return as_plain(array.dictionary).take(array.indices)
    if pa.types.is_run_end_encoded(array.type):
        runs = np.searchsorted(array.run_ends, np.arange(len(array)) + array.offset, "right")
        return as_plain(array.values).take(runs)
    if pa.types.is_struct(target) or pa.types.is_union(target):
        children = [as_plain(array.field(index)) for index in range(target.num_fields)]
        if pa.types.is_union(target):
            return pa.Array.from_buffers(target, len(array), array.buffers()[: target.num_buffers], children=children)
        return pa.StructArray.from_arrays(children, fields=list(target), mask=array.is_null())
    if pa.types.is_large_list(target):
        offsets = np.append(0, np.cumsum(pc.list_value_length(array).fill_null(0), dtype=np.int64))
        return pa.LargeListArray.from_arrays(offsets, as_plain(array.flatten()), target, mask=array.is_null())
    if pa.types.is_map(target):
        entries = as_plain(array.view(pa.list_(array.type.field(0))))
        return entries.cast(pa.list_(target.field(0))).view(target)
    return array.cast(target)


def validate_layout(array: pa.Array) -> None:
    """Raise unless the array's offsets and indices are sound. Odd values, which pyarrow also reads, are no damage."""

    def raw(kind: pa.DataType) -> pa.DataType:
        has_rules = pa.types.is_temporal(kind) or pa.types.is_decimal(kind)
        return pa.binary(kind.byte_width) if has_rules else _AS_BYTES.get(kind, kind)

    try:
        array.validate(full=True)
    except pa.ArrowInvalid:
        array.validate()
        array.view(with_leaves(array.type, raw)).validate(full=True)


def without_extensions(kind: pa.DataType) -> pa.DataType:
    kind = storage_of(kind)
    fields = [pa.field(field.name, without_extensions(field.type)) for field in fields_of(kind)]
    if is_list(kind):
        return pa.large_list(fields[0].type)
    return pa.struct(fields) if pa.types.is_struct(kind) else kind


def declared_layout(field: pa.Field) -> tuple[list[int] | None, list[int] | None]:
    """Return the shape that a tensor extension type gives to a flat list, and the order of its dimensions."""
    text = (field.metadata or {}).get(b"ARROW:extension:metadata", b"").decode("latin-1")
    shape = getattr(field.type, "shape", None)
    with suppress(ValueError):
        shape = shape or json.loads(text)  # Ray's, while Ray is not imported
    is_shape = isinstance(shape, list | tuple) and shape and all(type(size) is int for size in shape)
    is_extension = isinstance(field.type, pa.BaseExtensionType)
    order = re.search(r'permutation"?[=:] ?\[([\d, ]+)\]', str(field.type) if is_extension else text)
    return list(shape or ()) if is_shape else None, order and list(map(int, re.findall(r"\d+", order[1])))
