"""Parquet manifests."""

from typing import Any

import pyarrow as pa

from ...storage import File
from .columns import MAX_BYTES, ColumnSelection, json_array, make_table

MAX_ROWS = 2**31 - 1
SMALL = 8 << 20  # bytes; up to here one read of everything beats a read for each piece of a column

_CHECKSUMS = {"page_checksum_verification": True} if int(pa.__version__.partition(".")[0]) >= 15 else {}
_TEXT = ("string", "large_string", "string_view", "null")  # by name, since older Arrow has no string_view


def read_parquet(file: File, wanted: ColumnSelection) -> pa.Table:
    import pyarrow.parquet as pq

    source = pa.BufferReader(file.read()) if file.size <= SMALL else file.stream()
    try:
        # No threads: the process forks later, and they would call back into Python to read.
        reader = pq.ParquetFile(source, pre_buffer=False, **_CHECKSUMS)
        header, metadata = reader.schema_arrow.names, reader.metadata
        places = wanted.places(file, header, "the file")
        stored = {name: header[place] for name, place in places.items() if place is not None}
        groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
        count = sum(group.num_rows for group in groups)
        if count != metadata.num_rows or not 0 <= count <= MAX_ROWS:
            raise ValueError(f"it claims {metadata.num_rows:,} rows, and its parts {count:,}")
        pieces: dict[str, list[pa.Array]] = {name: [] for name in places}
        rows = size = 0
        # In batches, so that memory follows the data that is there and not the counts that are claimed.
        for batch in reader.iter_batches(columns=list(dict.fromkeys(stored.values())), use_threads=False):
            batch.validate(full=True)
            rows, size = rows + len(batch), size + batch.nbytes
            if size > MAX_BYTES:
                raise file.bad(f"its columns unpack to over {MAX_BYTES:,} bytes. Ask for fewer, or split it.")
            for name, original in stored.items():
                pieces[name].append(_plain(batch[original]))
        if rows != count:
            raise ValueError(f"it claims {count:,} rows and holds {rows:,}")
        return make_table(pieces, [range(1, count + 1)])
    except MemoryError:  # Arrow's own is also an ArrowException
        raise
    except (pa.ArrowException, OSError, ValueError, KeyError) as error:
        file.check_content("a Parquet file")
        raise file.bad(f"cannot be read as Parquet: {str(error).strip()}. Copy or write it again.") from None


def _plain(array: pa.Array) -> pa.Array:
    """In the type that the same values have in a JSON manifest, where there is one."""
    if pa.types.is_dictionary(array.type):
        array = array.dictionary_decode()
    if str(array.type) in _TEXT:
        return array.cast(pa.string())
    if pa.types.is_nested(array.type) and _fits_json(array.type):
        values, kind = array.to_pylist(), array.type
        return json_array([_with_dicts(value, kind) for value in values] if "map<" in str(kind) else values)
    return array


def _with_dicts(value: Any, kind: pa.DataType) -> Any:
    """Arrow gives a map as a list of pairs."""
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
    if pa.types.is_map(kind) and kind.key_type != pa.string():
        return False
    if pa.types.is_nested(kind):
        return all(_fits_json(kind.field(index).type) for index in range(kind.num_fields))
    return bool(str(kind) in (*_TEXT, "bool") or pa.types.is_integer(kind) or pa.types.is_floating(kind))
