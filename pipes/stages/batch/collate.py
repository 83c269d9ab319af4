"""The stages that say how samples become a batch."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Literal

from ...core.collation import Collation
from ...core.names import is_glob
from ...core.rows import Rows
from ...core.stage import CollateStage, Declaration, RowsStage

Mode = Literal["stack", "cat", "pad", "list"]
Modes = Mode | Mapping[str, Mode]


@dataclass(frozen=True)
class CollateAs(RowsStage):
    """Say how `collate` treats fields unless it is told otherwise, so that a recipe can end with samples."""

    mode: Modes

    def declare(self) -> Declaration:
        return Declaration((), closes=True)

    def run(self, rows: Rows) -> None:
        for pattern, mode in ({"*": self.mode} if isinstance(self.mode, str) else self.mode).items():
            rows.require_paths([] if is_glob(pattern) else [pattern])
            rows.modes |= dict.fromkeys(["*"] if pattern == "*" else rows.names([pattern]), mode)


@dataclass(frozen=True)
class Collate(CollateStage):
    """Make the batch. A pipe without this stage gets the default one.

    `mode` is for all fields, or maps names, dotted paths and globs to modes: "stack" (the default), "cat" on
    the first dimension, "list", or "pad" along `pad_dim` with `pad_value`, which adds `<field>_mask`, true
    where there is data; both may be mappings by field. Dicts, tuples and lists of tensors are collated item by
    item, numbers become tensors, and anything else a list.
    """

    mode: Modes | None = None
    _: KW_ONLY
    pad_dim: int | Mapping[str, int] = 0
    pad_value: float | Mapping[str, float] = 0

    def collation(self) -> Collation:
        modes = self.mode if isinstance(self.mode, Mapping) else {"*": self.mode} if self.mode else {}
        return Collation(modes, self.pad_dim, self.pad_value)
