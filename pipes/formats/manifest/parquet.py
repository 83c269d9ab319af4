"""Converts a Parquet file to a manifest table."""

from contextlib import suppress
from typing import Any

import pyarrow as pa

from ...storage import File, MemoryFile
from ..columnar.parquet import ParquetFile
from ..columnar.types import TEXTS
from .columns import MAX_BYTES, ColumnSelection, json_array, make_table

SMALL = 8 << 20  # bytes; up to this size, one read of the whole file is faster than one for each column chunk
_BATCH_ROWS = 1 << 16  # decoded at a time, so that memory follows the actual data and not the declared counts


def read_parquet(file: File, wanted: ColumnSelection) -> pa.Table:
    parquet = ParquetFile(MemoryFile(file.path, file.read()) if file.size <= SMALL else file)
    header = parquet.schema.names
    places = wanted.places(file, header, "the file")
    stored = {name: header[place] for name, place in places.items() if place is not None}
    pieces: dict[str, list[pa.Array]] = {name: [] for name in places}
    size = 0
    with parquet.parsing():
        for batch in parquet.checked(None, list(dict.fromkeys(stored.values())), _BATCH_ROWS):
            size += batch.nbytes
            if size > MAX_BYTES:
                raise file.bad(f"its columns unpack to over {MAX_BYTES:,} bytes. Ask for fewer, or split it.")
            for name, column in stored.items():
                if name in (*wanted.expected, *(wanted.columns or ())):
                    parquet.require_text(column, batch[column])
                pieces[name].append(batch[column])
        for name in pieces:
            with suppress(UnicodeError):  # only a sample that uses such a cell is bad
                pieces[name] = list(map(_plain, pieces[name]))
        return make_table(pieces, [range(1, parquet.edges[-1] + 1)])


def _plain(array: pa.Array) -> pa.Array:
    """Convert an array to the type that its values would have in a JSON manifest, if there is one."""
    if array.type in (*TEXTS, pa.null()):
        return array.cast(pa.string())
    if pa.types.is_nested(array.type) and _fits_json(array.type):
        values, kind = array.to_pylist(), array.type
        return json_array([_with_dicts(value, kind) for value in values] if "map<" in str(kind) else values)
    return array


def _with_dicts(value: Any, kind: pa.DataType) -> Any:
    """Turn maps, which Arrow returns as lists of pairs, into dicts."""
    if value is None or not pa.types.is_nested(kind):
        return value
    if pa.types.is_struct(kind):
        return {field.name: _with_dicts(value[field.name], field.type) for field in kind}
    if not pa.types.is_map(kind):
        return [_with_dicts(item, kind.value_type) for item in value]
    if len(items := dict(value)) < len(value):
        raise ValueError("a map has the same key twice")
    return {key: _with_dicts(item, kind.item_type) for key, item in items.items()}


def _fits_json(kind: pa.DataType) -> bool:
    if pa.types.is_map(kind) and kind.key_type not in TEXTS:
        return False
    if pa.types.is_nested(kind):
        return all(_fits_json(kind.field(index).type) for index in range(kind.num_fields))
    return bool(kind in (*TEXTS, pa.null(), pa.bool_()) or pa.types.is_integer(kind) or pa.types.is_floating(kind))
