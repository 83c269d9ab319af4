"""Shapes and small values from files, for buckets and filters."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any

import numpy as np

from ...core.arguments import as_list
from ...core.columns import typed_column
from ...core.content import Keys, look_up, select_keys
from ...core.context import TableContext
from ...core.names import matching
from ...core.optional import is_optional
from ...core.stage import Declaration, Fields, TableStage
from ...core.table import Table
from ...errors import SampleError
from ...formats.built_in import Video
from ...formats.registry import Format, UnknownFormat, call_with_format, format_named, with_declared_size
from ...formats.signature import formats_signature
from ...formats.video import video_timing
from ...progress import progress
from ...storage import File, Storage, paths
from ...tensors.tree import TENSORS, from_numpy, materialize, tensors
from ..load.framing import Size, fit_for

MAX_VALUES = 4096  # of one sample's tensor that becomes a cell
_AT_ONCE = 1024

Cells = dict[str, list[Any]]  # of one file, by column: one value for each of its rows, or one for all


@dataclass(frozen=True)
class Probe(TableStage):
    """Bring each file's shape, or small values stored in it, into the table. They are read once and cached.

        pipe.probe("path", "latents").batch(4, by="shape")
        pipe.probe("path", columns=["frames", "seconds"], fps=16).filter({"seconds": {"ge": 2}})

    A shape is that of a tensor, an image's (height, width), or a clip's (frames, height, width). A file is read
    again when it changes, when this library is upgraded, and when the code of a registered format is edited.

    Args:
        field: the column with the file's path
        key: the tensor, where a file has several
        to: the column for the shape. A list of names gives each size a column.
        size: a list of (height, width), of which the nearest stands in for the file's own, as `resize` picks it
        allow_pickle: as for `load_torch`
        columns: stored values to add in place of the shape: names, globs or a mapping, like the `keys` of `load_torch`.
            One name takes all of a file that has no keys, such as a caption. A clip has frames, height, width, fps and
            seconds.
        format, encoding: as for `load_file`. `format="video"` takes an image, animated or not, as a clip.
        every: `key` is a glob that any number of tensors may match, and the column is the text of all their shapes,
            such as "4x8,4x16"
        fps: count a clip's frames at this rate, as `decode_frames` does
        square_pixels: as for `decode_frames`
    """

    field: str
    key: str | None = None
    _: KW_ONLY
    to: Fields = "shape"
    size: Size | None = None
    allow_pickle: bool = False
    columns: Keys = None
    format: str | None = None
    encoding: str | None = None
    every: bool = False
    fps: float | None = None
    square_pixels: bool = True

    adds_columns_only = True

    def __post_init__(self) -> None:
        self.require(self.to and (self.columns is None or self.columns), "name the column to add")
        sized = self.size is not None and not {"height", "width"} <= set(self.declare().writes)
        for_shapes = self.key is not None or sized or self.to != "shape"
        self.require(self.fps is None or 0 < self.fps < math.inf, "fps must be above 0")
        self.require(self.columns is None or not for_shapes, "give columns alone, and probe again for a shape")
        self.require(
            not self.every or (self.key and not self.size and isinstance(self.to, str)), "every takes key and one `to`"
        )
        fit_for(self.size, "cover")
        if self.format is not None:
            format_named(self.format)

    def declare(self) -> Declaration:
        # No `reads`: it has always been allowed after the stage that loads its field.
        return Declaration(
            writes=list(self.columns) if isinstance(self.columns, Mapping) else as_list(self.columns or self.to)
        )

    def apply(self, table: Table, context: TableContext) -> Table:
        codes, names = table.codes(self.field)
        wanted = np.unique(codes[~table.gone()]).tolist()
        found, stale = self._cached(table, context, [names[code] for code in wanted])
        # A file has one slot, or one a row where the rows of a shard may differ.
        counts = [1 if isinstance(own, SampleError) else max([1, *map(len, own.values())]) for own in found]
        firsts, by_row = np.zeros(len(names), np.int64), np.zeros(len(names), bool)
        firsts[wanted], by_row[wanted] = np.cumsum(counts) - counts, np.array(counts) > 1
        row_column = table.row_columns.get(self.field)
        slots = firsts[codes] + (by_row[codes] * table.column(row_column).to_numpy() if row_column else 0)
        faults = {
            int(firsts[code]): own for code, own in zip(wanted, found, strict=True) if isinstance(own, SampleError)
        }
        good = [{} if isinstance(own, SampleError) else own for own in found]
        columns = {
            name: [value for own, count in zip(good, counts, strict=True) for value in own.get(name) or [None] * count]
            for name in dict.fromkeys(name for own in good for name in own)
        }
        if self.columns is None and columns and not self.every:
            columns = self._from_shapes(columns["shape"], faults)
        elif columns and (fit := fit_for(self.size, "cover")):
            sizes = [h and w and fit.target(h, w) for h, w in zip(columns["height"], columns["width"], strict=True)]
            columns |= {name: [size and size[dim] for size in sizes] for dim, name in enumerate(["height", "width"])}
        doubts = {code: stale[names[code]] for code in wanted if names[code] in stale}
        rows = np.flatnonzero((np.isin(slots, list(faults)) | np.isin(codes, list(doubts))) & ~table.gone())
        errors = [
            SampleError(error.cause, file=error.file or table.where(row), kind=error.kind, key=key)
            for row, key in zip(rows.tolist(), table.keys(rows), strict=True)
            for error in [faults.get(slots[row]) or doubts[codes[row]]]
        ]
        stays = context.refuse(errors, "samples cannot be probed", [slot not in faults for slot in slots[rows]])
        for name in columns or self.declare().writes:
            self.require(self.columns is None or name not in (self.field, row_column), f"it would replace {name!r}")
            values = typed_column(name, columns.get(name) or [None] * (sum(counts) + 1))
            table = table.with_column(name, values.take(slots).combine_chunks())
        return table.marked(rows[~stays])

    def _from_shapes(self, shapes: list[Any], faults: dict[int, SampleError]) -> Cells:
        fit = fit_for(self.size, "cover")
        for slot, shape in enumerate(shapes):
            if shape is None:
                continue
            if (fit and len(shape) < 2) or not (isinstance(self.to, str) or len(shape) == len(self.to)):
                faults[slot] = SampleError(f"its shape {shape} does not fit {self.describe()}.", kind="shape")
                shapes[slot] = None
            elif fit:
                shapes[slot] = [*shape[:-2], *fit.target(*shape[-2:])]
        if isinstance(self.to, str):
            return {self.to: shapes}
        return {name: [shape and shape[dim] for shape in shapes] for dim, name in enumerate(self.to)}

    def _cached(
        self, table: Table, context: TableContext, names: list[str | None]
    ) -> tuple[list[Cells | SampleError], dict[str | None, SampleError]]:
        """For each file its cells or its fault, and the faults of the files whose cells are known all the same."""
        root, storage = table.roots.get(self.field) or paths.normalize("."), context.storage
        is_shard, format = self.field in table.row_columns, self.format or table.formats.get(self.field)
        if self.field in table.roots:
            storage.check_outside(root)
        opener = (format_named(format) if format else Format)()
        stale: dict[str | None, SampleError] = {}

        def read(name: str) -> Cells:
            file = opener.open_shard(storage, root, name)
            if name not in notes or notes[name][0] != file.stamp:
                try:
                    notes[name] = [file.stamp, call_with_format(file, partial(self._cells, file, shard(name)), format)]
                except UnknownFormat as error:
                    raise file.bad(str(error).removeprefix(f"{file.path}: ")) from None
            cells: Cells = notes[name][1]
            return cells

        def shard(name: str) -> tuple[Storage, str, str] | None:
            return (storage, root, name) if is_shard else None

        def recall(name: str) -> Cells | None:
            with suppress(SampleError, UnknownFormat):
                if name in notes:
                    return dict(notes[name][1])
                if self.columns is None:
                    file = with_declared_size(storage.open(paths.join(root, name)), format)
                    return call_with_format(file, partial(self._cells, file, None, first=is_shard), format)
            return None

        def probe(name: str | None) -> Cells | SampleError:
            if name is None and is_optional(table, self.field):
                return {}
            if name is None:
                return SampleError(f"{self.field!r} is empty where a path is needed.", kind="missing")
            cells, error = context.bad_files.read_or_recall(name, read, recall)
            if error is not None and cells is not None:
                stale[name] = error
            return error if cells is None else cells

        subject = (
            self.key,
            is_shard,
            self.columns,
            format,
            self.encoding,
            self.every and self.to,
            self.fps,
            self.square_pixels,
        )
        with context.notes(root, "probe", formats_signature(), self.field, *subject) as notes:
            return _each(storage, probe, names, f"Probing {self.field}"), stale

    def _cells(self, file: File, shard: tuple[Storage, str, str] | None, kind: type[Format], first: int = 0) -> Cells:
        """`first` is the first dimension that counts."""
        first = first or bool(shard)
        format = kind(self.allow_pickle, self.encoding)
        if isinstance(format, Video) and not shard:
            return self._clip_cells(file)
        if self.columns is None and not shard and (shape := format.shape(file)) is not None:
            return {"shape": [list(shape)]}
        content = format.rows(*shard) if shard else format.read(file)
        if self.columns is not None:
            has_keys = isinstance(content, Mapping | list | tuple) or len(self.declare().writes) > 1
            values = select_keys(content, self.columns, file.path) if has_keys else {self.declare().writes[0]: content}
            return {x: _cell(x, value, file, True) if shard else [_cell(x, value, file)] for x, value in values.items()}
        self.require(self.key or type(content) is dict or not isinstance(content, Mapping), "give the column as `key`")
        if self.every:
            keys = matching(str(self.key), map(str, content if isinstance(content, Mapping) else ()))
            shapes = [_shape(look_up(content, key, file.path), file)[first:] for key in keys]
            return {str(self.to): [",".join("x".join(map(str, shape)) for shape in shapes)]}
        value = content if self.key is None else look_up(content, self.key, file.path)
        if shard and isinstance(value, list):
            return {"shape": [_shape(row, file) for row in value]}
        return {"shape": [_shape(value, file)[first:]]}

    def _clip_cells(self, file: File) -> Cells:
        timing, (height, width) = video_timing(file, square_pixels=self.square_pixels)
        shape = {"frames": timing.count_at(self.fps), "height": height, "width": width}
        if self.columns is None:
            return {"shape": [list(shape.values())]}
        facts = select_keys(shape | {"fps": timing.fps, "seconds": timing.seconds}, self.columns, file.path)
        return {name: [value] for name, value in facts.items()}


def _each(storage: Storage, function: Callable[[Any], Any], items: Sequence[Any], title: str) -> list[Any]:
    results = []
    with progress(title, len(items)) as advance:
        for start in range(0, len(items), _AT_ONCE):
            results += storage.each(function, items[start : start + _AT_ONCE])
            advance(len(results) - start)
    return results


def _shape(content: Any, file: File) -> list[int]:
    found = dict(tensors(from_numpy(content)))
    if len(found) != 1:
        cause = f"probe needs one tensor, and there are {len(found)}: {list(found)}. Name it with `key`."
        raise SampleError(cause, file=file.path, kind="missing_key")
    return list(next(iter(found.values())).shape)


def _cell(name: str, value: Any, file: File, has_rows: bool = False) -> Any:
    """As JSON holds it."""
    value = from_numpy(value)
    if isinstance(value, TENSORS):
        if math.prod(value.shape[has_rows:]) > MAX_VALUES:
            cause = f"{name} is {list(value.shape)}, too large for the table. Load it instead, or probe its shape."
            raise SampleError(cause, file=file.path, kind="shape")
        value = materialize(value).tolist()
    elif isinstance(value, Mapping):
        value = {str(key): _cell(name, item, file) for key, item in value.items()}
    elif isinstance(value, list | tuple):
        value = [_cell(name, item, file) for item in value]
    if not isinstance(value, list if has_rows else list | dict | str | int | float | None):
        cause = f"{name} is a {type(value).__name__}, which the table cannot hold. Load it instead."
        raise SampleError(cause, file=file.path, kind="dtype")
    return value
