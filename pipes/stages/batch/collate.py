"""The stages that decide how samples become a batch."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Literal

from ...core.collation import Collation, Side
from ...core.names import is_glob
from ...core.rows import Rows
from ...core.stage import CollateStage, Declaration, RowsStage, Stage
from ...errors import RecipeError

CollateMode = Literal["stack", "cat", "pad", "list"]
CollateModes = CollateMode | Mapping[str, CollateMode]


@dataclass(frozen=True, kw_only=True)
class _PaddingArguments(Stage):
    pad_dim: int | Mapping[str, int] | None = 0
    pad_value: float | Mapping[str, float] | None = 0
    pad_to: int | Mapping[str, int] | None = None
    pad_multiple: int | Mapping[str, int] | None = None
    pad_side: Side | Mapping[str, Side] | None = None
    pad_cat: bool | Mapping[str, bool] | None = None
    truncate: bool | None = False

    def __post_init__(self) -> None:
        for given in (self.pad_to, self.pad_multiple):
            sizes = given.values() if isinstance(given, Mapping) else [1 if given is None else given]
            self.require(min(sizes, default=1) > 0, "pad_to and pad_multiple start at 1")
        self.require(self.pad_to or not self.truncate, "truncate needs pad_to")

    def _collation(self, mode: CollateModes | None) -> Collation:
        modes = mode if isinstance(mode, Mapping) else {"*": mode} if mode else {}
        sized = [path for given in (self.pad_to, self.pad_multiple) if isinstance(given, Mapping) for path in given]
        modes = {**modes, **{path: "pad" for path in sized if path not in modes}}
        pads = {"dim": self.pad_dim, "value": self.pad_value, "to": self.pad_to, "multiple": self.pad_multiple}
        given_pads = pads | {"side": self.pad_side, "cat": self.pad_cat, "truncate": self.truncate}
        return Collation(modes, {name: value for name, value in given_pads.items() if value is not None})


@dataclass(frozen=True)
class CollateAs(_PaddingArguments, RowsStage):
    """Set how fields are collated unless `collate` overrides it, so that a recipe can end with samples.

        pipe.collate_as({"text": "pad"}, pad_to=512)

    Args:
        mode, pad_dim, pad_value, pad_to, pad_multiple, pad_side, pad_cat, truncate: as for `collate`
        automatic: for recipes. It only pads what could not be stacked, so it is no part of `precompute`'s fingerprints.
    """

    mode: CollateModes
    _: KW_ONLY
    automatic: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        collation = self._collation(self.mode)
        paths = [*collation.modes, *collation.padded_paths()]
        try:
            collation.require_used([path for path in paths if collation.effective_mode(path, {}) == "pad"])
        except RecipeError as error:
            raise RecipeError(f"{self.describe()}: {error}") from None

    def declare(self) -> Declaration:
        return Declaration((), closes=True, automatic=self.automatic)

    def run(self, rows: Rows) -> None:
        collation = self._collation(self.mode)
        rows.require_paths(collation.padded_paths())
        modes = {path: "pad" for path in collation.padded_paths() if collation.effective_mode(path, {}) == "pad"}
        for pattern, mode in collation.modes.items():
            rows.require_paths([] if is_glob(pattern) else [pattern])
            modes |= dict.fromkeys(["*"] if pattern == "*" else rows.names([pattern]), mode)
        rows.modes |= {path: collation.padding(path, {}) if mode == "pad" else mode for path, mode in modes.items()}


@dataclass(frozen=True)
class Collate(_PaddingArguments, CollateStage):
    """Make the batch from its samples. A pipe without this stage gets the default one.

        pipe.batch(8).collate({"text": "pad"}, pad_multiple=64)

    Dicts, tuples and lists of tensors are collated item by item, numbers become tensors, and anything else a list.

    Args:
        mode: "stack" (the default), "cat" on the first dimension, "list", or "pad"; or a mapping from names, dotted
            paths and globs to those. "cat" joins samples of uneven length only for a field that is named. "pad" fills
            up to the batch's longest sample, and adds `<field>_mask`, true where there is data. A sample's own
            `<field>_mask` is kept instead, and padded with zeros along its last dimension.
        pad_dim: the dimension to pad; by default the first. Each `pad_` argument may be a mapping by field, overrides
            `collate_as`, and is an error where nothing is padded.
        pad_value: what to fill with; by default 0
        pad_to: always pad to this length; with `pad_multiple`, at most
        pad_multiple: round the length up to a multiple of this
        pad_side: where the padding goes, "right" (the default) or "left", as decoder-only text encoders have it
        pad_cat: join the padded samples on their first dimension, as for text that is stored as [1, L, D]
        truncate: keep the start of a sample that is longer than `pad_to`. Otherwise it is an error.
    """

    mode: CollateModes | None = None
    _: KW_ONLY
    pad_dim: int | Mapping[str, int] | None = None
    pad_value: float | Mapping[str, float] | None = None
    truncate: bool | None = None

    def collation(self) -> Collation:
        return self._collation(self.mode)
