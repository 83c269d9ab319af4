"""Defines the stage that loads rows of Parquet and Arrow files."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any

from ...core.arguments import as_list
from ...core.names import is_glob, matching
from ...core.rows import ABSENT, Rows
from ...core.stage import Fields
from ...errors import SampleError
from ...formats.built_in import Columnar
from ...formats.columnar.cells import Picture
from ...formats.columnar.file import ColumnFile
from ...formats.columnar.rows import open_picture, read_cells
from ...formats.image import read_image
from ...formats.mds import RawBytes
from ...formats.registry import FORMATS
from ...storage import File
from ...tensors.columns import Column, FailedColumn, RowSelection
from ...tensors.ref import Ref
from ...tensors.tree import tensors
from .rows import ColumnsByField, LoadNamedColumns


@dataclass(frozen=True)
class LoadColumns(LoadNamedColumns):
    """Load the tensors and images of each row of `parquet_rows` or `arrow_rows`.

        lp.parquet_rows("data").load_columns(columns={"z": "vae_latent", "pixels": "image"})

    Nested lists of numbers and tensor extension types become tensors, and so do the columns `<name>_bytes`,
    `<name>_shape` and `<name>_dtype`, as `<name>`. Images become uint8 RGB tensors.

    Args:
        field: the field with the file's path
        columns: names, globs, or a mapping from field to column; by default all that hold tensors, images or bytes
        view: for a field, the dtype that its bytes really have, such as float16 stored as bytes
        shape: for a field, its shape: a list in which one size may be -1, or the name of another field
        raw: images to give as bytes, as `load_image` takes them
    """

    _: KW_ONLY
    raw: Fields = ()

    def run(self, rows: Rows) -> None:
        format = FORMATS.get(rows.table.formats.get(self.field, ""), object)
        self.require(issubclass(format, Columnar), "the field must be the shard column of parquet_rows or arrow_rows")
        super().run(rows)

    def _open_shard(self, rows: Rows, shard: str, numbers: list[int]) -> Mapping[str, ColumnFile]:
        """Return the file for each field. Cells are read in `_gather`, for all files together, to save round trips."""
        format: Any = FORMATS[rows.table.formats[self.field]]
        file = rows.open(self.field, shard).parsed(format.reader)
        return dict.fromkeys(self._wanted(file.large), file)

    def _gather(
        self, rows: Rows, columns: ColumnsByField, selections: Mapping[Any, RowSelection], are_integers: bool
    ) -> dict[str, Sequence[Any]]:
        for name in as_list(self.raw):
            self.require(is_glob(name) or name in columns, f"raw names {name!r}, but it loads {list(columns)}")

        def read(name: str) -> Sequence[Any]:
            try:
                return self._read(rows, name, columns[name], selections)
            except SampleError as error:
                if name in self.declare().writes:  # it was asked for by name
                    raise
                error.stage = self.stage_label()
                return FailedColumn(error, len(rows))

        return dict(zip(columns, rows.storage.each(read, list(columns)), strict=True))

    def _read(
        self, rows: Rows, name: str, files: Mapping[str, ColumnFile], selections: Mapping[str, RowSelection]
    ) -> Sequence[Any]:
        label, column = self.stage_label(), self.columns[name] if isinstance(self.columns, Mapping) else name
        by_file = {file: selections[path] for path, file in files.items() if file is not ABSENT}
        cells = read_cells(rows.storage, by_file, len(rows), column, label)
        if isinstance(cells, Column):
            return cells
        is_raw = any(matching(pattern, [name]) for pattern in as_list(self.raw))
        keeps_bytes = name in self._viewed_fields()
        paths = rows[self.field]

        def finish(file: ColumnFile, value: Any) -> Any:
            if isinstance(value, RawBytes) and not keeps_bytes:
                return value.file.read(value.offset, value.shape[0])
            if isinstance(value, Ref):
                value.stage = label
            elif isinstance(value, Picture):
                picture = open_picture(rows.storage, file, column, value)
                return picture.read() if is_raw or not file.may_hold_images(column) else read_image(picture)
            return value

        with rows.storage.prefetch(() if keeps_bytes else _bytes_in(cells)):
            return rows.storage.each(
                lambda x: _map_leaves(partial(finish, files[paths[x]]), cells[x]), range(len(cells))
            )


def _map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _map_leaves(function, item) for key, item in value.items()}
    return [_map_leaves(function, item) for item in value] if isinstance(value, list) else function(value)


def _bytes_in(cells: Sequence[Any]) -> Iterator[tuple[File, int, int]]:
    return (span for cell in cells for _, x in tensors(cell) if isinstance(x, RawBytes) for span in x.ranges())
