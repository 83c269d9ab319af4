"""Tracks which file each tensor of a sample comes from, through the stages."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from ...core.rows import WHOLE, Rows
from ...tensors.columns import FailedColumn
from ...tensors.computed import Affine, Converted, Gaussian
from ...tensors.dtypes import name_of
from ...tensors.lazy import Tensorlike
from ...tensors.ref import Ref
from ...tensors.tree import tensors


@dataclass(frozen=True)
class TensorOrigin:
    column: str | None = None  # the table column that names the file
    name: str = ""  # the field that it was loaded as
    stored: str = ""  # its dtype in the file
    sampled: bool = False
    is_pixels: bool = False  # it was decoded or stored as uint8
    raw: tuple[Tensorlike, int | None] | None = None  # what went into `normalize`, and the channels' dimension


def path_of(field: str) -> str:
    return "" if field == WHOLE else str(field)


def tensors_in(rows: Rows) -> dict[str, Tensorlike]:
    """Return the tensors of the only sample in `rows`, by dotted path."""
    values = {name: column[0] for name, column in rows.columns.items() if not isinstance(column, FailedColumn)}
    return {path: tensor for name, value in values.items() for path, tensor in tensors(value, path_of(name))}


class Provenance:
    def __init__(self) -> None:
        self._origins: dict[int, tuple[Any, TensorOrigin]] = {}  # holding the object keeps its id unique

    def knows(self, value: object) -> bool:
        return id(value) in self._origins

    def record(self, value: Tensorlike, origin: TensorOrigin) -> None:
        self._origins[id(value)] = value, origin
        if isinstance(value, Ref):  # for slices of it
            self._origins.setdefault(id(value.file), (value.file, origin))

    def loaded(self, value: Tensorlike, column: str | None, name: str) -> None:
        unscaled = value.source if isinstance(value, Affine) else value  # before `to_range`
        self.record(value, TensorOrigin(column, name, name_of(value.dtype), is_pixels=unscaled.dtype == torch.uint8))

    def of(self, value: Tensorlike, earlier: Tensorlike | None = None, dim: int | None = None) -> TensorOrigin:
        """Return the origin of `value`. A stage with the argument `dim` made it, in the place of `earlier`."""
        if self.knows(value):
            return self._origins[id(value)][1]
        if isinstance(value, Gaussian):
            mean, spread = self.of(value.mean), self.of(value.spread)
            stored = " and ".join(dict.fromkeys([mean.stored, spread.stored]))
            return replace(mean, stored=stored, sampled=True, raw=None)
        if isinstance(value, Affine):
            origin = self.of(value.source)
            return replace(origin, raw=origin.raw or (value.source, dim))
        if isinstance(value, Converted):
            return self.of(value.source)
        if earlier is not None:
            return self.of(earlier)
        if isinstance(value, Ref) and self.knows(value.file):
            return self._origins[id(value.file)][1]
        return TensorOrigin()
