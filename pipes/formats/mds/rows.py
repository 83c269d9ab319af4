"""Reads rows of an MDS shard.

A shard is a u32 count, count + 1 absolute u32 offsets, a JSON header, and the samples. A sample is a u32
size for each column whose size varies, and then the values.
"""

import struct
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from ...errors import PipeError, RecipeError, SampleError
from ...messages import suggest
from ...storage import File, Storage
from ..image import from_pillow
from .encodings import Decoder, ToPixels, decoder
from .index import Shard

ValueSpan = tuple[int, int]  # offset and length


def read_rows(
    storage: Storage,
    file: File,
    shard: Shard,
    rows: Sequence[int],
    columns: Sequence[str],
    *,
    allow_pickle: bool = False,
    convert: ToPixels = from_pillow,
) -> dict[str, list[Any]]:
    """Return the values of `columns` in these `rows` of an uncompressed shard. Arrays and bytes stay unread."""
    decoders = {name: _column_decoder(file.path, shard, name, allow_pickle, convert) for name in columns}
    rows = list(map(int, rows))
    bounds = _bounds(storage, file, shard, rows)
    order = list(shard.columns)
    cells, heads = [], []
    for name, (head, _) in decoders.items():
        place = order.index(name)
        for row, edges in zip(rows, bounds, strict=True):
            offset, size = edges[place], edges[place + 1] - edges[place]
            cells.append((name, row, offset, size))
            heads.append((offset, size if head is None else min(size, head)))
    values: dict[str, list[Any]] = {name: [] for name in decoders}
    for (name, row, offset, size), data in zip(cells, _read(storage, file, heads), strict=True):
        try:
            values[name].append(decoders[name].decode(data, file, offset, size))
        except (PipeError, MemoryError, ImportError):
            raise
        except Exception as error:  # pickle and Pillow can raise anything
            raise _damaged(file, row, f"{name!r} is not valid {shard.columns[name]} ({error})") from error
    return values


def _column_decoder(path: str, shard: Shard, name: str, allow_pickle: bool, convert: ToPixels) -> Decoder:
    if name not in shard.columns:
        cause = f"the shard has no column {name!r}. {suggest(name, shard.columns)}"
        raise SampleError(cause, file=path, kind="missing_key")
    encoding = shard.columns[name]
    if encoding == "pkl" and not allow_pickle:
        raise RecipeError(
            f"{path}: the column {name!r} is pickled, and reading it can run any code. "
            "Set `allow_pickle` if you trust this dataset, or leave the column out."
        )
    try:
        return decoder(encoding, convert)
    except ValueError:
        cause = f"index.json gives {name!r} the invalid encoding {encoding!r}. Write the index again."
        raise SampleError(cause, file=path, kind="index") from None


def _bounds(storage: Storage, file: File, shard: Shard, rows: Sequence[int]) -> list[list[int]]:
    """Return for each row the offsets at which its values start, and at which the last one ends."""
    for row in rows:
        if not 0 <= row < shard.samples:
            cause = f"the shard has {shard.samples:,} rows, and no row {row}. Build the pipe again."
            raise SampleError(cause, file=file.path, kind="index")
    table = struct.Struct(f"<{shard.sizes.count(None)}I")
    extents = [struct.unpack("<II", pair) for pair in _read(storage, file, [(4 + 4 * r, 8) for r in rows])]
    for row, (start, end) in zip(rows, extents, strict=True):
        if not 8 + 4 * shard.samples <= start <= end - table.size or end > file.size:
            raise _damaged(file, row, f"its offsets run from byte {start:,} to {end:,}")
    tables = _read(storage, file, [(start, table.size) for start, _ in extents])
    bounds = []
    for row, (start, end), data in zip(rows, extents, tables, strict=True):
        varying = iter(table.unpack(data))
        edges = list(accumulate((size or next(varying) for size in shard.sizes), initial=start + table.size))
        if edges[-1] != end:
            raise _damaged(file, row, f"it has {end - start:,} bytes, and its values {edges[-1] - start:,}")
        bounds.append(edges)
    return bounds


def _read(storage: Storage, file: File, spans: Sequence[ValueSpan]) -> list[bytes]:
    """Read all `spans` together, so that a remote file costs one wait."""
    with storage.prefetch([(file, offset, length) for offset, length in spans if length]):
        return [file.read(offset, length) if length else b"" for offset, length in spans]


def _damaged(file: File, row: int, why: str) -> SampleError:
    return file.bad(f"row {row} is damaged: {why}. Copy or write the shard again.")
