"""Columns of Parquet and Arrow rows."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any

from ...core.arguments import as_list
from ...core.content import Keys
from ...core.names import is_glob, matching
from ...core.rows import ABSENT, Rows
from ...core.stage import Declaration, Fields, RowsStage
from ...formats import columnar
from ...formats.built_in import Columnar
from ...formats.image import read_image
from ...formats.mds import RawBytes
from ...formats.registry import FORMATS
from ...storage import File
from ...tensors.columns import Column
from ...tensors.dtypes import Dtype, to_dtype
from ...tensors.ref import Ref
from ...tensors.tree import tensors
from .shard_rows import viewed


@dataclass(frozen=True)
class LoadColumns(RowsStage):
    """Load the tensors and images of each row of `parquet_rows` or `arrow_rows`.

        lp.parquet_rows("data").load_columns(columns={"z": "vae_latent", "pixels": "image"})

    Nested lists of numbers and tensor extension types become tensors, and so do the columns `<name>_bytes`,
    `<name>_shape` and `<name>_dtype`, as `<name>`. Images become uint8 RGB tensors.

    Args:
        field: the field with the file's path
        columns: names, globs, or a mapping from field to column; by default all that hold tensors, images or bytes
        view: for a field, the dtype that its bits really have, such as float16 stored as bytes
        shape: for a field, its shape: a list in which one size may be -1, or the name of another field
        raw: images to give as bytes, as `load_image` takes them
    """

    field: str = "shard"
    columns: Keys = None
    _: KW_ONLY
    view: Mapping[str, Dtype] | None = None
    shape: Mapping[str, Sequence[int] | str] | None = None
    raw: Fields = ()

    def __post_init__(self) -> None:
        for dtype in (self.view or {}).values():
            to_dtype(dtype)

    def declare(self) -> Declaration:
        names = list(self.columns) if isinstance(self.columns, Mapping) else as_list(self.columns)
        return Declaration([self.field], names, writes_more=self.columns is None, loads=True)

    def run(self, rows: Rows) -> None:
        format = FORMATS.get(rows.table.formats.get(self.field, ""))
        if format is None or not issubclass(format, Columnar):
            return self.require(False, "the field must be the shard column of parquet_rows or arrow_rows")
        opened = rows.read(self.field, format().open)
        files, numbers = [opened[path] for path in rows[self.field]], rows[rows.table.row_columns[self.field]]
        wanted = {file: self._wanted(file) for file in opened.values()}
        columns = {name: column for own in wanted.values() for name, column in own.items()}
        for name in as_list(self.raw):
            self.require(is_glob(name) or name in columns, f"raw names {name!r}, but it loads {list(columns)}")

        def read(name: str) -> Sequence[Any]:
            if all(name in own for own in wanted.values()):
                return self._column(rows, files, numbers, name, columns[name])
            places = [place for place, file in enumerate(files) if name in wanted[file]]
            own = self._column(rows, [files[x] for x in places], [numbers[x] for x in places], name, columns[name])
            found = dict(zip(places, own, strict=True))
            return [found.get(place, ABSENT) for place in range(len(rows))]

        rows.columns |= dict(zip(columns, rows.storage.each(read, list(columns)), strict=True))
        for name in self._viewed():
            dtype, shape = (self.view or {}).get(name), (self.shape or {}).get(name)
            shapes = rows.loaded(rows[shape]) if isinstance(shape, str) else [shape] * len(rows)
            rows[name] = [viewed(name, x, dtype, y) for x, y in zip(rows[name], shapes, strict=True)]

    def _viewed(self) -> list[str]:
        return list({**(self.view or {}), **(self.shape or {})})

    def _wanted(self, file: columnar.ColumnFile) -> Mapping[str, str]:
        if isinstance(self.columns, Mapping):
            return self.columns
        patterns = as_list(self.columns or "*")
        found = {x: x for name in patterns for x in (matching(name, file.large) if is_glob(name) else [name])}
        return found or dict(zip(patterns, patterns, strict=True))  # some column must match

    def _column(
        self, rows: Rows, files: Sequence[columnar.ColumnFile], numbers: Sequence[int], name: str, column: str
    ) -> Sequence[Any]:
        label = self.stage_label()
        cells = columnar.read_cells(rows.storage, files, numbers, column, label)
        if isinstance(cells, Column):
            return cells
        is_raw = any(matching(pattern, [name]) for pattern in as_list(self.raw))
        keeps_bytes = name in self._viewed()

        def plain(file: columnar.ColumnFile, value: Any) -> Any:
            if isinstance(value, RawBytes) and not keeps_bytes:
                return value.file.read(value.offset, value.shape[0])
            if isinstance(value, Ref):
                value.stage = label
            elif isinstance(value, columnar.Picture):
                picture = columnar.open_picture(rows.storage, file, column, value)
                return picture.read() if is_raw or not file.may_hold_images(column) else read_image(picture)
            return value

        with rows.storage.prefetch(() if keeps_bytes else _bytes_in(cells)):
            return rows.storage.each(lambda row: _mapped(partial(plain, files[row]), cells[row]), range(len(cells)))


def _mapped(function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _mapped(function, item) for key, item in value.items()}
    return [_mapped(function, item) for item in value] if isinstance(value, list) else function(value)


def _bytes_in(cells: Sequence[Any]) -> Iterator[tuple[File, int, int]]:
    return (span for cell in cells for _, x in tensors(cell) if isinstance(x, RawBytes) for span in x.ranges())
