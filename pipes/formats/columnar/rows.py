"""Cells by file, row and column."""

import io
import math
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, BinaryIO, NamedTuple

import pyarrow as pa
import torch

from ...errors import RecipeError, SampleError
from ...storage import ArchiveMember, File, MemoryFile, Storage, paths
from ...storage.threads import keyed_lock
from ...tensors.columns import RowSelection, ShardRowsColumn
from ...tensors.dtypes import name_of, to_dtype
from ...tensors.ref import Ref, Unreadable
from ...tensors.tree import TENSORS
from ..image import image_size
from ..mds import RawBytes
from .arrow import ArrowFile
from .cells import Array, Picture, Reading, together, values_of
from .file import ColumnFile

MAX_UNPACKING = 4  # row groups that a process decodes at a time, each of which takes memory

RowGroup = tuple[ColumnFile, int]


def read_cells(
    storage: Storage, files: Sequence[ColumnFile], rows: Sequence[int], name: str, stage: str | None = None
) -> Sequence[Any]:
    """The column `name` in each of these rows of these files. Tensors, bytes and pictures stay unread."""
    parts = _by_part(files, rows)
    sources = storage.each(lambda part: _in_place(storage, *part, part[0].stored(name)), list(parts))
    picked: dict[tuple[Array, ...], RowSelection] = {}
    for (file, part), (places, own), source in zip(parts, parts.values(), sources, strict=True):
        inner = {(source, part): (places, own)} if source is file else _by_part([source] * len(own), own, places)
        for (_, batch), picks in inner.items():
            picked[tuple(map(source.arrays(batch).__getitem__, file.stored(name)))] = picks
    wholes = {arrays: arrays[0].whole for arrays in picked}
    if (alike := ShardRowsColumn.of(wholes, picked)) is not None:
        alike.stage = stage
        return alike
    readings: list[Any] = [None] * len(rows)
    for arrays, (places, own) in picked.items():
        for place, row in zip(places, own, strict=True):
            readings[place] = _cell(arrays, row)
    return together(storage, readings)


def _by_part(
    files: Sequence[ColumnFile], rows: Sequence[int], places: Sequence[int] | None = None
) -> dict[RowGroup, RowSelection]:
    parts: dict[RowGroup, RowSelection] = {}
    for place, file, row in zip(places or range(len(rows)), files, rows, strict=True):
        if type(row) is not int or not 0 <= row < file.edges[-1]:
            cause = f"it has {file.edges[-1]:,} rows, and no row {row!r}. Build the pipe again."
            raise SampleError(cause, file=file.file.path, kind="index")
        part = bisect_right(file.edges, row) - 1
        picks = parts.get((file, part)) or parts.setdefault((file, part), ([], []))
        picks[0].append(place)
        picks[1].append(row - file.edges[part])
    return parts


def _in_place(storage: Storage, file: ColumnFile, part: int, names: Sequence[str]) -> ArrowFile:
    """The file itself, or else these columns of the part, decoded once a machine."""
    if isinstance(file, ArrowFile) and file.in_place(part, names):
        return file
    source, key = file.file.parsed(_ReadInParts), (part, *names)
    if key not in source.copies:
        source.copies[key] = f"arrow-{pa.__version__}-{key}", file.unpacked_size(part, names)
    tag, size = source.copies[key]
    return storage.derived(source, tag, partial(_unpack, file, part, names), size).parsed(ArrowFile)


class _ReadInParts(File):
    """Stands for a file in the cache, which would read far ahead in the file itself, as if all of it were needed."""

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
        return arrays[0].whole.row_taker()(row)
    value = yield from arrays[0].cell(row)
    if len(arrays) == 1:
        return value
    shape = yield from values_of((yield from arrays[1].cell(row)))
    dtype = yield from arrays[2].cell(row)
    shape, dtype = _declared(value.file, arrays[0].column, shape, dtype)
    if math.prod(shape) * dtype.itemsize != value.shape[0]:
        cause = f"the {value.shape[0]:,} bytes of {arrays[0].column!r} are no {name_of(dtype)} tensor of shape"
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
    cause = f"{name!r} has the shape {shape!r:.60} and the dtype {dtype!r:.40}, which no tensor has. Write it again."
    raise SampleError(cause, file=file.path, kind="dtype")


def open_picture(storage: Storage, file: ColumnFile, name: str, picture: Picture) -> File:
    """Its bytes, or else the file at its path, which may be relative to the folder of `file`."""
    if picture.data is not None:
        return ArchiveMember(picture.data.file, name, picture.data.offset, picture.data.shape[0])
    if not picture.path:
        raise SampleError(
            f"its {name!r} has neither bytes nor a path. Fill it in.", file=file.file.path, kind="missing"
        )
    return storage.open(paths.join(paths.parent(file.file.path), picture.path))


class ColumnReader(Mapping[str, list[Any]]):
    """For `probe`: reads a column when it is asked for. Of tensors and images, only the shapes count."""

    def __init__(self, storage: Storage, file: ColumnFile) -> None:
        self._storage, self._file = storage, file

    def __getitem__(self, name: str) -> list[Any]:
        storage, file, count = self._storage, self._file, self._file.edges[-1]
        if name not in file.large:
            values: list[Any] = file.table(storage, [name])[name].to_pylist()
            return values
        if len(stored := file.large[name]) > 1:
            about = file.table(storage, stored[1:]).to_pydict().values()
            return [self._shaped(name, _declared(file.file, name, *own)[0]) for own in zip(*about, strict=True)]
        cells = read_cells(storage, [file] * count, range(count), name) if count else ()
        return storage.each(partial(self._plain, name), list(cells))

    def _plain(self, name: str, value: Any) -> Any:
        if isinstance(value, Picture):
            return self._shaped(name, (3, *image_size(open_picture(self._storage, self._file, name, value))))
        return value

    def _shaped(self, name: str, shape: tuple[int, ...]) -> Ref:
        return Unreadable(self._file.file, shape, f"{name} does not fit the table. Load it, or probe its shape.")

    def __iter__(self) -> Iterator[str]:
        return iter([*self._file.large, *self._file.small])

    def __len__(self) -> int:
        return len(self._file.large) + len(self._file.small)


class ColumnOutline(NamedTuple):
    """What a column holds."""

    is_loaded: bool  # by `load_columns`; if not, it enters the table
    dtype: str  # a tensor's, or "image" or "bytes", or else Arrow's type
    shape: tuple[int, ...] | None = None  # of the first row's tensor or image


def outline(storage: Storage, file: ColumnFile) -> dict[str, ColumnOutline]:
    """From the schema and the first row. Nothing is written to the cache."""
    found = {name: _outline(storage, file, name) for name in file.large}
    return found | {name: ColumnOutline(False, str(file.fields[name].type)) for name in file.small}


def _outline(storage: Storage, file: ColumnFile, name: str) -> ColumnOutline:
    stored, part = file.large[name], bisect_right(file.edges, 0) - 1
    value = None
    if file.edges[-1] and len(stored) > 1:
        about = next(file.checked(part, stored[1:], 1)).slice(0, 1).to_pylist()[0]
        shape, dtype = _declared(file.file, name, *about.values())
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
