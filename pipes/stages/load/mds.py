"""Defines the stage that loads rows of MDS shards."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch
from PIL import Image

from ...core.rows import Rows
from ...formats import mds
from ...formats.image import from_pillow
from ...formats.pixels import to_rgb
from ...formats.rows import RowValues
from ...tensors.ref import Ref
from ...tensors.tree import Group
from .rows import LoadNamedColumns


@dataclass(frozen=True)
class LoadMds(LoadNamedColumns):
    """Load the columns of each row of `mds_rows`. Arrays become tensors, and images uint8 RGB tensors.

        lp.mds_rows("data").load_mds(columns={"z": "latents"}, view={"z": "float16"}, shape={"z": [4, 64, 64]})

    Args:
        field: the field with the shard's path
        columns: names, globs, or a mapping from field to column; by default all
        view: for a field, the dtype that its bytes really have, such as bfloat16 stored as uint16 or bytes
        shape: for such a field, its shape: a list in which one size may be -1, or the name of a loaded field
        verify: a hash in the index, to check each shard against
        allow_pickle: read pickled columns, which can run code
        icc, background: for images, as for `load_image`
    """

    _: KW_ONLY
    verify: str | None = None
    allow_pickle: bool = False
    icc: bool = True
    background: str | Sequence[int] | None = "white"

    def __post_init__(self) -> None:
        super().__post_init__()
        to_rgb(self.background)
        self.require(set(self.shape or ()) <= set(self.view or ()), "shape is for fields that have a view")

    def run(self, rows: Rows) -> None:
        self.require(rows.table.formats.get(self.field) == "mds", "the field must be the shard column of mds_rows")
        super().run(rows)

    def _open_shard(self, rows: Rows, shard: str, numbers: list[int]) -> Mapping[str, RowValues]:
        storage, root = rows.storage, rows.table.roots[self.field]
        entry = mds.find_shard(storage, root, shard.removeprefix(root).lstrip("/"))
        file = mds.open_shard(storage, root, entry, verify=self.verify)
        wanted = self._wanted(entry.columns)
        columns = list(dict.fromkeys(wanted.values()))
        values = mds.read_rows(
            storage, file, entry, numbers, columns, allow_pickle=self.allow_pickle, convert=self._to_pixels
        )
        return {name: RowValues([self._plain(x, name) for x in values[column]]) for name, column in wanted.items()}

    def _to_pixels(self, image: Image.Image) -> torch.Tensor:
        return from_pillow(image, icc=self.icc, background=to_rgb(self.background))

    def _plain(self, value: Any, name: str) -> Any:
        """Read bytes that have no view, and convert the Pillow images that a pickled column may hold."""
        if isinstance(value, Ref):
            if isinstance(value, mds.RawBytes) and name not in (self.view or ()):
                return value.file.read(value.offset, value.shape[0])
            value.stage = self.stage_label()
        elif isinstance(value, Image.Image):
            return self._to_pixels(value)
        elif isinstance(value, list) and value and all(isinstance(item, Image.Image) for item in value):
            return Group(map(self._to_pixels, value))
        return value
