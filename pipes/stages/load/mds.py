"""Columns of MDS rows."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch
from PIL import Image

from ...core.arguments import as_list
from ...core.content import Keys
from ...core.names import is_glob, matching
from ...core.rows import ABSENT, Rows
from ...core.stage import Declaration, RowsStage
from ...formats import mds
from ...formats.image import from_pillow
from ...formats.pixels import to_rgb
from ...tensors.dtypes import Dtype, to_dtype
from ...tensors.ref import Ref
from ...tensors.tree import Group
from .shard_rows import viewed


@dataclass(frozen=True)
class LoadMds(RowsStage):
    """Load the columns of each row of `mds_rows`. Arrays become tensors, and images uint8 RGB tensors.

        lp.mds_rows("data").load_mds(columns={"z": "latents"}, view={"z": "float16"}, shape={"z": [4, 64, 64]})

    Args:
        field: the field with the shard's path
        columns: names, globs, or a mapping from field to column; by default all
        view: for a field, the dtype that its bits really have, such as bfloat16 stored as uint16 or bytes
        shape: for such a field, its shape: a list in which one size may be -1, or the name of a loaded field
        verify: a hash in the index, to check each shard against
        allow_pickle: read pickled columns, which can run code
        icc, background: for images, as for `load_image`
    """

    field: str = "shard"
    columns: Keys = None
    _: KW_ONLY
    view: Mapping[str, Dtype] | None = None
    shape: Mapping[str, Sequence[int] | str] | None = None
    verify: str | None = None
    allow_pickle: bool = False
    icc: bool = True
    background: str | Sequence[int] | None = "white"

    def __post_init__(self) -> None:
        to_rgb(self.background)
        for dtype in (self.view or {}).values():
            to_dtype(dtype)
        self.require(set(self.shape or ()) <= set(self.view or ()), "shape is for fields that have a view")

    def declare(self) -> Declaration:
        names = list(self.columns) if isinstance(self.columns, Mapping) else as_list(self.columns)
        return Declaration([self.field], names, writes_more=self.columns is None, loads=True)

    def run(self, rows: Rows) -> None:
        self.require(rows.table.formats.get(self.field) == "mds", "the field must be the shard column of mds_rows")
        places: dict[str, list[int]] = {}
        for place, path in enumerate(rows[self.field]):
            places.setdefault(path, []).append(place)
        root, numbers = rows.table.roots[self.field], rows[rows.table.row_columns[self.field]]

        def read(path: str) -> dict[str, list[Any]]:
            shard = mds.find_shard(rows.storage, root, path.removeprefix(root).lstrip("/"))
            file = mds.open_shard(rows.storage, root, shard, verify=self.verify)
            wanted, own = self._wanted(shard), [numbers[place] for place in places[path]]
            columns = list(dict.fromkeys(wanted.values()))
            values = mds.read_rows(
                rows.storage, file, shard, own, columns, allow_pickle=self.allow_pickle, convert=self._to_pixels
            )
            return {name: values[column] for name, column in wanted.items()}

        loaded: dict[str, list[Any]] = {}
        for own, columns in zip(places.values(), rows.storage.each(read, list(places)), strict=True):
            for name, values in columns.items():
                column = loaded.setdefault(name, [ABSENT] * len(rows))
                for place, value in zip(own, values, strict=True):
                    column[place] = self._plain(value, name)
        rows.columns |= loaded
        for name, dtype in (self.view or {}).items():
            shape = (self.shape or {}).get(name)
            shapes = rows.loaded(rows[shape]) if isinstance(shape, str) else [shape] * len(rows)
            rows[name] = [viewed(name, x, dtype, s) for x, s in zip(rows[name], shapes, strict=True)]

    def _wanted(self, shard: mds.Shard) -> Mapping[str, str]:
        if isinstance(self.columns, Mapping):
            return self.columns
        patterns = as_list(self.columns or "*")
        found = {x: x for name in patterns for x in (matching(name, shard.columns) if is_glob(name) else [name])}
        return found or dict(zip(patterns, patterns, strict=True))  # some column must match

    def _to_pixels(self, image: Image.Image) -> torch.Tensor:
        return from_pillow(image, icc=self.icc, background=to_rgb(self.background))

    def _plain(self, value: Any, name: str) -> Any:
        if isinstance(value, Ref):
            if isinstance(value, mds.RawBytes) and name not in (self.view or ()):
                return value.file.read(value.offset, value.shape[0])
            value.stage = self.stage_label()
        elif isinstance(value, Image.Image):
            return self._to_pixels(value)
        elif isinstance(value, list) and value and all(isinstance(item, Image.Image) for item in value):
            return Group(map(self._to_pixels, value))
        return value
