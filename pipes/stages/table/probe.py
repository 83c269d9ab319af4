"""Shapes from headers, for buckets and filters."""

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from ...core.arguments import as_list
from ...core.context import TableContext
from ...core.stage import Fields, TableStage
from ...core.table import Table
from ...errors import SampleError
from ...formats import mds
from ...formats.image import image_size
from ...formats.registry import format_of, read_any
from ...formats.video import video_info
from ...progress import progress
from ...storage import File, Storage, paths
from ...tensors.tree import from_numpy, tensors
from ..load.files import look_up
from ..load.pixels import Size, fit_for

THREADS = 16  # the work is mostly waiting for storage
_AT_ONCE = 1024


@dataclass(frozen=True)
class Probe(TableStage):
    """Add the column `to` with the shape of what `field` points at, read from headers and cached.

    That is the shape of the tensor `key` (needed where a file has several), an image's (height, width), or a
    clip's (frames, height, width). A list of names in `to` gives each size a column. With `size`, height and
    width become the nearest of those sizes, as `resize` picks it.
    """

    field: str
    key: str | None = None
    _: KW_ONLY
    to: Fields = "shape"
    size: Size | None = None
    allow_pickle: bool = False

    adds_columns_only = True

    def __post_init__(self) -> None:
        self.require(self.to, "name the column to add")
        fit_for(self.size, "cover")

    def apply(self, table: Table, context: TableContext) -> Table:
        codes, names = table.codes(self.field)
        wanted = np.unique(codes[~table.gone()]).tolist()
        found = self._cached(table, context.storage, [names[code] for code in wanted])
        row_column = table.row_columns.get(self.field)
        # One shape a file, or one a row where the rows of a shard may differ.
        shapes: list[Any] = []
        firsts, by_row = np.zeros(len(names), np.int64), np.zeros(len(names), bool)
        for code, result in zip(wanted, found, strict=True):
            firsts[code], by_row[code] = len(shapes), isinstance(result, list) and len(result) > 1
            shapes += [result] if isinstance(result, SampleError) else map(self._final, result)
        places = firsts[codes] + (by_row[codes] * table.column(row_column).to_numpy() if row_column else 0)
        failed = np.array([isinstance(shape, SampleError) for shape in shapes] or [False])[places] & ~table.gone()
        rows = np.flatnonzero(failed)
        errors = [
            SampleError(error.cause, file=error.file or table.where(row), kind=error.kind, key=key)
            for row, key in zip(rows.tolist(), table.keys(rows), strict=True)
            for error in [shapes[places[row]]]
        ]
        context.refuse(errors, "samples cannot be probed")
        known = [None if isinstance(shape, SampleError) else shape for shape in shapes] or [None]
        if isinstance(self.to, str):
            return table.with_column(self.to, pa.array(known, pa.list_(pa.int64())).take(places)).marked(failed)
        for dim, name in enumerate(self.to):
            table = table.with_column(name, pa.array([s and s[dim] for s in known], pa.int64()).take(places))
        return table.marked(failed)

    def _final(self, shape: list[int]) -> list[int] | SampleError:
        fit = fit_for(self.size, "cover")
        if (fit and len(shape) < 2) or not (isinstance(self.to, str) or len(shape) == len(self.to)):
            return SampleError(f"its shape {shape} does not fit {self.describe()}.", kind="shape")
        return [*shape[:-2], *fit.target(*shape[-2:])] if fit else shape

    def _cached(self, table: Table, storage: Storage, names: list[str | None]) -> list[Any]:
        """For each file its shapes, or an error."""
        root = table.roots.get(self.field) or paths.normalize(".")
        note = json.dumps(["probe", root, self.field, self.key, self.field in table.row_columns])
        if self.field in table.roots:
            storage.check_outside(root)
        is_mds = table.format == "mds" and self.field in table.row_columns
        known: dict[str, tuple[str, Any]] = json.loads(storage.remembered(note) or "{}")
        fresh: dict[str, tuple[str, Any]] = {}

        def probe(name: str | None) -> Any:
            try:
                if name is None:
                    raise SampleError(f"{self.field!r} is empty where a path is needed.", kind="missing")
                shard = mds.find_shard(storage, root, name) if is_mds else None
                file = mds.open_shard(storage, root, shard) if shard else storage.open(paths.join(root, name))
                if name in known and known[name][0] == file.stamp:
                    return known[name][1]
                shapes = self._of_rows(storage, file, shard) if shard else [self._of_file(file, table)]
                fresh[name] = file.stamp, shapes
                return shapes
            except SampleError as error:
                return error

        results: list[Any] = []
        try:
            with progress(f"Probing {self.field}", len(names)) as advance, ThreadPoolExecutor(THREADS) as pool:
                for start in range(0, len(names), _AT_ONCE):
                    for result in pool.map(probe, names[start : start + _AT_ONCE]):
                        results.append(result)
                        advance(1)
        finally:  # an interrupted start keeps its work
            if fresh:
                storage.remember(note, json.dumps(known | fresh).encode())
        return results

    def _of_rows(self, storage: Storage, file: File, shard: mds.Shard) -> list[list[int]]:
        self.require(self.key, "give the MDS column as `key`")
        [values] = mds.read_rows(storage, file, shard, range(shard.samples), as_list(self.key)).values()
        return [self._shape(value, file) for value in values]

    def _of_file(self, file: File, table: Table) -> list[int]:
        kind = format_of(file)
        if kind in ("image", "video"):
            return list(image_size(file) if kind == "image" else video_info(file))
        content = read_any(file, self.allow_pickle)
        shape = self._shape(content if self.key is None else look_up(content, self.key, file.path), file)
        return shape[1:] if self.field in table.row_columns else shape

    def _shape(self, content: Any, file: File) -> list[int]:
        found = dict(tensors(from_numpy(content)))
        if len(found) != 1:
            cause = f"probe needs one tensor, and there are {len(found)}: {list(found)}. Name it with `key`."
            raise SampleError(cause, file=file.path, kind="missing_key")
        return list(next(iter(found.values())).shape)
