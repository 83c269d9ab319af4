"""Shapes and small values from files, for buckets and filters."""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any

import numpy as np

from ...core.arguments import as_list
from ...core.columns import typed_column
from ...core.content import Keys, look_up, pick
from ...core.context import TableContext
from ...core.stage import Declaration, Fields, TableStage
from ...core.table import Table
from ...errors import SampleError
from ...formats.registry import Format, UnknownFormat, format_named, in_its_format
from ...progress import progress
from ...storage import File, Storage, paths
from ...tensors.tree import TENSORS, from_numpy, materialize, tensors
from ..load.pixels import Size, fit_for

THREADS = 16  # the work is mostly waiting for storage
MAX_VALUES = 4096  # of one sample's tensor that becomes a cell
_AT_ONCE = 1024

Cells = dict[str, list[Any]]  # of one file, by column: one value for each of its rows, or one for all


@dataclass(frozen=True)
class Probe(TableStage):
    """Add the column `to` with the shape of what `field` points at, read from headers and cached.

    That is the shape of the tensor `key` (needed where a file has several), an image's (height, width), or a
    clip's (frames, height, width). A list of names in `to` gives each size a column. With `size`, height and
    width become the nearest of those sizes, as `resize` picks it.

    With `columns` it adds small stored values instead: `probe("json", columns=["score"])`. They are names, globs
    or a mapping, like the `keys` of `load_torch`; one name takes all of a file that has no keys, such as a
    caption. `format` and `encoding` are those of `load_file`; `format="video"` takes an animated image as a clip.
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

    adds_columns_only = True

    def __post_init__(self) -> None:
        self.require(self.to and (self.columns is None or self.columns), "name the column to add")
        for_shapes = self.key is not None or self.size is not None or self.to != "shape"
        self.require(self.columns is None or not for_shapes, "give columns alone, and probe again for a shape")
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
        found = self._cached(table, context.storage, [names[code] for code in wanted])
        # A file has one slot, or one a row where the rows of a shard may differ.
        counts = [1 if isinstance(own, SampleError) else max(1, *map(len, own.values())) for own in found]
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
        if self.columns is None and columns:
            columns = self._from_shapes(columns["shape"], faults)
        failed = np.isin(slots, list(faults)) & ~table.gone()
        rows = np.flatnonzero(failed)
        errors = [
            SampleError(error.cause, file=error.file or table.where(row), kind=error.kind, key=key)
            for row, key in zip(rows.tolist(), table.keys(rows), strict=True)
            for error in [faults[slots[row]]]
        ]
        context.refuse(errors, "samples cannot be probed")
        for name in columns or self.declare().writes:
            self.require(self.columns is None or name not in (self.field, row_column), f"it would replace {name!r}")
            values = typed_column(name, columns.get(name) or [None] * (sum(counts) + 1))
            table = table.with_column(name, values.take(slots).combine_chunks())
        return table.marked(failed)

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

    def _cached(self, table: Table, storage: Storage, names: list[str | None]) -> list[Cells | SampleError]:
        root = table.roots.get(self.field) or paths.normalize(".")
        is_shard, format = self.field in table.row_columns, self.format or table.formats.get(self.field)
        note = json.dumps(["probe", root, self.field, self.key, is_shard, self.columns, format, self.encoding])
        if self.field in table.roots:
            storage.check_outside(root)
        known: dict[str, tuple[str, Cells]] = json.loads(storage.remembered(note) or "{}")
        fresh: dict[str, tuple[str, Cells]] = {}
        opener = (format_named(format) if format else Format)()

        def probe(name: str | None) -> Cells | SampleError:
            try:
                if name is None:
                    raise SampleError(f"{self.field!r} is empty where a path is needed.", kind="missing")
                file = opener.open_shard(storage, root, name)
                if name in known and known[name][0] == file.stamp:
                    return known[name][1]
                shard = (storage, root, name) if is_shard else None
                fresh[name] = file.stamp, in_its_format(file, partial(self._cells, file, shard), format)
                return fresh[name][1]
            except UnknownFormat as error:
                return SampleError(str(error).removeprefix(f"{file.path}: "), file=file.path)
            except SampleError as error:
                return error

        try:
            return _each(probe, names, f"Probing {self.field}")
        finally:  # an interrupted start keeps its work
            if fresh:
                storage.remember(note, json.dumps(known | fresh).encode())

    def _cells(self, file: File, shard: tuple[Storage, str, str] | None, kind: type[Format]) -> Cells:
        format = kind(self.allow_pickle, self.encoding)
        if self.columns is None and not shard and (shape := format.shape(file)) is not None:
            return {"shape": [list(shape)]}
        content = format.rows(*shard) if shard else format.read(file)
        if self.columns is not None:
            has_keys = isinstance(content, Mapping | list | tuple) or len(self.declare().writes) > 1
            values = pick(content, self.columns, file.path) if has_keys else {self.declare().writes[0]: content}
            return {x: _cell(x, value, file, True) if shard else [_cell(x, value, file)] for x, value in values.items()}
        self.require(self.key or type(content) is dict or not isinstance(content, Mapping), "give the column as `key`")
        value = content if self.key is None else look_up(content, self.key, file.path)
        if shard and isinstance(value, list):
            return {"shape": [_shape(row, file) for row in value]}
        return {"shape": [_shape(value, file)[bool(shard) :]]}


def _each(function: Callable[[Any], Any], items: Sequence[Any], title: str) -> list[Any]:
    results = []
    with progress(title, len(items)) as advance, ThreadPoolExecutor(THREADS) as pool:
        for start in range(0, len(items), _AT_ONCE):
            for result in pool.map(function, items[start : start + _AT_ONCE]):
                results.append(result)
                advance(1)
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
