"""Reads cells of Parquet and Arrow files by row and column."""

import io
import math
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, BinaryIO, NamedTuple

import pyarrow as pa
import torch

from ...core.cells import python_values
from ...errors import RecipeError, SampleError
from ...storage import ArchiveMember, File, MemoryFile, Storage, paths
from ...storage.threads import keyed_lock
from ...tensors.columns import RowSelection, ShardRowsColumn
from ...tensors.dtypes import name_of, to_dtype
from ...tensors.ref import Ref, Unreadable
from ...tensors.tree import TENSORS
from ..image import image_size
from ..mds import RawBytes
from ..rows import gather_rows
from .arrow import ArrowFile
from .cells import Array, Picture, Reading, together, values_of
from .file import ColumnFile

MAX_UNPACKING = 4  # row groups that a process decodes at a time, each of which takes memory


def read_cells(
    storage: Storage, files: Mapping[ColumnFile, RowSelection], batch_size: int, name: str, stage: str | None = None
) -> Sequence[Any]:
    """Return the column `name` for the selected rows of each file. Tensors, bytes and pictures stay unread."""
    parts = [(file, *item) for file, selection in files.items() for item in _by_part(file, selection).items()]
    sources = storage.each(lambda item: _in_place(storage, item[0], item[1], item[0].stored(name)), parts)
    selections: dict[tuple[Array, ...], RowSelection] = {}
    for (file, part, selection), source in zip(parts, sources, strict=True):
        batches = {part: selection} if source is file else _by_part(source, selection)
        for batch, selected in batches.items():
            selections[tuple(map(source.arrays(batch).__getitem__, file.stored(name)))] = selected
    tensors = {arrays: arrays[0].whole for arrays in selections}
    cells = gather_rows(selections, batch_size, lambda arrays, rows: [_cell(arrays, row) for row in rows], tensors)
    if isinstance(cells, ShardRowsColumn):
        cells.stage = stage
        return cells
    return together(storage, cells)


def _by_part(file: ColumnFile, selection: RowSelection) -> dict[int, RowSelection]:
    """Split a selection by row group or record batch, and count its rows from the start of each."""
    parts: dict[int, RowSelection] = {}
    for place, row in zip(*selection, strict=True):
        if type(row) is not int or not 0 <= row < file.edges[-1]:
            cause = f"it has {file.edges[-1]:,} rows, and no row {row!r}. Build the pipe again."
            raise SampleError(cause, file=file.file.path, kind="index")
        part = bisect_right(file.edges, row) - 1
        places, rows = parts.get(part) or parts.setdefault(part, ([], []))
        places.append(place)
        rows.append(row - file.edges[part])
    return parts


def _in_place(storage: Storage, file: ColumnFile, part: int, names: Sequence[str]) -> ArrowFile:
    """Return the file if it can be read in place, or else a copy of the part's columns, decoded once per machine."""
    if isinstance(file, ArrowFile) and file.in_place(part, names):
        return file
    source, key = file.file.parsed(_ReadInParts), (part, *names)
    if key not in source.copies:
        source.copies[key] = f"arrow-{pa.__version__}-{key}", file.unpacked_size(part, names)
    tag, size = source.copies[key]
    return storage.derived(source, tag, partial(_unpack, file, part, names), size).parsed(ArrowFile)


class _ReadInParts(File):
    """Wraps a file so that the cache does not read far ahead in it, as it would if all of it were needed."""

    def __init__(self, file: File) -> None:
        super().__init__(file.path, file.size, file.stamp)
        self._file = file
        self.copies: dict[object, tuple[str, int]] = {}  # the tag and the size of each

    @property
    def identity(self) -> str:
        return self._file.identity

    def read_into(self, offset: int, target: memoryview) -> None:
        self._file.read_into(offset, target)


def _unpack(file: ColumnFile, part: int, names: Sequence[str], out: BinaryIO) -> None:
    with keyed_lock((_unpack, hash((file.file.path, part)) % MAX_UNPACKING)):
        file.unpack(part, names, out)


def _cell(arrays: Sequence[Array], row: int) -> Reading[Any]:
    if arrays[0].whole is not None:
        return arrays[0].whole.row_getter()(row)
    value = yield from arrays[0].cell(row)
    if len(arrays) == 1:
        return value
    shape = yield from values_of((yield from arrays[1].cell(row)))
    dtype = yield from arrays[2].cell(row)
    shape, dtype = _declared(value.file, arrays[0].column, shape, dtype)
    if math.prod(shape) * dtype.itemsize != value.shape[0]:
        cause = f"the {value.shape[0]:,} bytes of {arrays[0].column!r} are not a {name_of(dtype)} tensor of shape"
        raise SampleError(f"{cause} {list(shape)}. Write the row again.", file=value.file.path, kind="shape")
    return Ref(value.file, value.offset, dtype, shape)


def _declared(file: File, name: str, shape: Any, dtype: Any) -> tuple[tuple[int, ...], torch.dtype]:
    if not shape and not dtype:  # how FastVideo writes a tensor that a sample does not have
        return (0,), torch.float32
    try:
        if isinstance(dtype, str) and isinstance(shape, list) and all(type(n) is int and n >= 0 for n in shape):
            return tuple(shape), to_dtype(dtype)
    except RecipeError:
        pass
    cause = f"{name!r} has the shape {shape!r:.60} and the dtype {dtype!r:.40}, which are not valid. Write it again."
    raise SampleError(cause, file=file.path, kind="dtype")


def open_picture(storage: Storage, file: ColumnFile, name: str, picture: Picture) -> File:
    """Open a picture's bytes, or else the file at its path, which may be relative to the folder of `file`."""
    if picture.data is not None:
        return ArchiveMember(picture.data.file, name, picture.data.offset, picture.data.shape[0])
    if not picture.path:
        raise SampleError(
            f"its {name!r} has neither bytes nor a path. Fill it in.", file=file.file.path, kind="missing"
        )
    return storage.open(paths.join(paths.parent(file.file.path), picture.path))


def read_column(storage: Storage, file: ColumnFile, name: str) -> list[Any]:
    """Return all rows of a column, for `probe`. Tensors and images may be placeholders that have only a shape."""

    def placeholder(shape: tuple[int, ...]) -> Ref:
        return Unreadable(file.file, shape, f"{name} does not fit the table. Load it, or probe its shape.")

    def without_pixels(value: Any) -> Any:
        if isinstance(value, Picture):
            return placeholder((3, *image_size(open_picture(storage, file, name, value))))
        return value

    if name not in file.large:
        return python_values(name, file.table(storage, [name])[name])
    if len(stored := file.large[name]) > 1:
        shapes, dtypes = file.table(storage, stored[1:]).to_pydict().values()
        return [placeholder(_declared(file.file, name, *pair)[0]) for pair in zip(shapes, dtypes, strict=True)]
    every_row = list(range(file.edges[-1]))
    return storage.each(without_pixels, list(read_cells(storage, {file: (every_row, every_row)}, len(every_row), name)))


class ColumnOutline(NamedTuple):
    """Describes what a column holds."""

    is_loaded: bool  # by `load_columns`; if not, it enters the table
    dtype: str  # a tensor's, or "image" or "bytes", or else Arrow's type
    shape: tuple[int, ...] | None = None  # of the first row's tensor or image


def outline(storage: Storage, file: ColumnFile) -> dict[str, ColumnOutline]:
    """Describe each column from the schema and the first row, without writing to the cache."""
    found = {name: _outline(storage, file, name) for name in file.large}
    return found | {name: ColumnOutline(False, str(file.fields[name].type)) for name in file.small}


def _outline(storage: Storage, file: ColumnFile, name: str) -> ColumnOutline:
    stored, part = file.large[name], bisect_right(file.edges, 0) - 1
    value = None
    if file.edges[-1] and len(stored) > 1:
        first_row = next(file.checked(part, stored[1:], 1)).slice(0, 1).to_pylist()[0]
        shape, dtype = _declared(file.file, name, *first_row.values())
        return ColumnOutline(True, name_of(dtype), shape)
    if file.edges[-1]:
        if isinstance(file, ArrowFile) and file.in_place(part, stored):
            array = file.arrays(part)[name]
        else:
            with pa.ipc.new_stream(copy := io.BytesIO(), file.plain_schema(stored)) as writer:
                writer.write_batch(next(file.checked(part, stored, 1)).slice(0, 1))
            array = ArrowFile(MemoryFile(file.file.path, copy.getvalue())).arrays(0)[name]
        (value,) = together(storage, [array.cell(0, False)])
    if isinstance(value, Picture) and file.may_hold_images(name):
        return ColumnOutline(True, "image", (3, *image_size(open_picture(storage, file, name, value))))
    if isinstance(value, RawBytes | Picture):
        return ColumnOutline(True, "bytes")
    if isinstance(value, TENSORS):
        return ColumnOutline(True, name_of(value.dtype), tuple(value.shape))
    return ColumnOutline(True, str(file.fields[stored[0]].type))
