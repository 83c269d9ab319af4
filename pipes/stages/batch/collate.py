"""The stages that say how samples become a batch."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from ...core.collation import Collation
from ...core.names import is_glob
from ...core.rows import Rows
from ...core.stage import CollateStage, Declaration, RowsStage, Stage

Mode = Literal["stack", "cat", "pad", "list"]
Modes = Mode | Mapping[str, Mode]


@dataclass(frozen=True, kw_only=True)
class _Pads(Stage):
    pad_dim: int | Mapping[str, int] = 0
    pad_value: float | Mapping[str, float] = 0
    pad_to: int | Mapping[str, int] | None = None
    pad_multiple: int | Mapping[str, int] | None = None
    truncate: bool = False

    def __post_init__(self) -> None:
        for given in (self.pad_to, self.pad_multiple):
            sizes = given.values() if isinstance(given, Mapping) else [1 if given is None else given]
            self.require(min(sizes, default=1) > 0, "pad_to and pad_multiple start at 1")
        self.require(self.pad_to or not self.truncate, "truncate needs pad_to")

    def _collation(self, mode: Modes | None) -> Collation:
        modes = mode if isinstance(mode, Mapping) else {"*": mode} if mode else {}
        sized = [path for given in (self.pad_to, self.pad_multiple) if isinstance(given, Mapping) for path in given]
        modes = {**modes, **{path: "pad" for path in sized if path not in modes}}
        pads = {"dim": self.pad_dim, "value": self.pad_value, "to": self.pad_to, "multiple": self.pad_multiple}
        return Collation(modes, {name: x for name, x in (pads | {"truncate": self.truncate}).items() if x})


@dataclass(frozen=True)
class CollateAs(_Pads, RowsStage):
    """Say how `collate` treats fields unless it is told otherwise, so that a recipe can end with samples.

    `collate_as({"text": "pad"}, pad_to=512)`. The arguments are those of `collate`.
    """

    mode: Modes

    def declare(self) -> Declaration:
        return Declaration((), closes=True)

    def run(self, rows: Rows) -> None:
        told = self._collation(self.mode)
        rows.require_paths(told.padded_paths())
        hints: dict[str, Any] = {}
        for pattern, mode in told.modes.items():
            rows.require_paths([] if is_glob(pattern) else [pattern])
            hints |= dict.fromkeys(["*"] if pattern == "*" else rows.names([pattern]), mode)
        hints = {path: "pad" for path in told.padded_paths() if told.mode(path, {}) == "pad"} | hints
        rows.modes |= {path: told.padding(path) if mode == "pad" else mode for path, mode in hints.items()}


@dataclass(frozen=True)
class Collate(_Pads, CollateStage):
    """Make the batch: `collate({"text": "pad"}, pad_multiple=64)`. A pipe without this stage gets the default one.

    `mode` is for all fields, or maps names, dotted paths and globs to modes: "stack" (the default), "cat" on
    the first dimension, "list", or "pad". Dicts, tuples and lists of tensors are collated item by item, numbers
    become tensors, and anything else a list.

    "pad" fills up along `pad_dim` with `pad_value`, and adds `<field>_mask`, true where there is data. The length
    is that of the batch's longest sample, rounded up to a `pad_multiple`, or else always `pad_to`. With both,
    `pad_to` is the most. A longer sample is an error, unless `truncate` keeps its start. Each `pad_` argument may be a
    mapping by field.
    """

    mode: Modes | None = None

    def collation(self) -> Collation:
        return self._collation(self.mode)
