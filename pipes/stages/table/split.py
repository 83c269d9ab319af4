"""The `split` stage keeps the training or the held-out samples."""

from dataclasses import KW_ONLY, dataclass, replace
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...core.arguments import as_list
from ...core.context import TableContext
from ...core.identity import group_hashes, without_plain_groups
from ...core.named_splits import SIDES, named_splits
from ...core.stage import Declaration, TableStage
from ...core.table import GROUP, RECORD, TRAIN_ONLY, WEIGHT, AppliedSplit, Mask, Table
from ...order.hashing import fractions


@dataclass(frozen=True)
class Split(TableStage):
    """Keep the samples for training, or those for validation.

        pipe.split("val", val_fraction=0.01)
        pipe.split("test")

    Args:
        side: "train" or "val", or "test" for a dataset that has such a split
        val_fraction: the share to set aside, which both sides must give. Without it, `side` names one of the dataset's
            predefined splits, from its column `split` or from names such as `val/`, `test.csv` and `train-0001.tar`.
        by: the column whose hash decides. By default it is the sample's group, such as its source video.
            `__position__` is the file and row for a sample without a `key`, and otherwise that key.
        of: what `val_fraction` divides where the dataset has predefined splits: only "train", or "all" samples

    A group stays on its side as data is added or moved, and whatever the loader's seed is. A loader gives the val or
    test side the same order and noise in every pass.

    A boolean column `__train_only__` marks samples, such as regularisation images, that `val_fraction` never sets
    aside. They keep their share of the training epoch, and the val side of such a table has no weights.
    """

    side: Literal["train", "val", "validation", "test"]
    val_fraction: float | None = None
    by: str | None = None
    _: KW_ONLY
    of: Literal["train", "all"] | None = None

    is_repeatable = True

    def __post_init__(self) -> None:
        if self.val_fraction is None:
            self.require(self.by is None and self.of is None, "give val_fraction, and the same one for both sides")
        else:
            self.require(0 <= self.val_fraction <= 1, "val_fraction must be between 0 and 1")
            self.require(self.side != "test", "val_fraction makes the sides train and val. Leave it out for test")

    def declare(self) -> Declaration:
        return Declaration(as_list(self.by))

    def apply(self, table: Table, context: TableContext) -> Table:
        side = SIDES[self.side]
        is_by_position = self.by is not None or not {GROUP, RECORD} & set(without_plain_groups(table).data.column_names)
        as_in_0_2 = is_by_position and self.val_fraction is not None and self.of != "train"
        applied = AppliedSplit(side, self.val_fraction, self.by, self.of, as_in_0_2)
        table = replace(table, splits=[*table.splits, applied])
        if not len(table):
            return table
        if side != "train" and table.has(TRAIN_ONLY):
            table = table.without(WEIGHT)
        names = pa.nulls(len(table)) if self.of == "all" else named_splits(table)
        if self.val_fraction is None:
            return table.keep(self._named(table, names, side))
        found = set(pc.unique(names).to_pylist())
        if found & {"val", "test"} and len(found) > 1:
            self.require(
                self.of,
                f"{_described(table, names)}. Leave val_fraction out to use those splits. To divide the train split, "
                "give of='train' on both sides, or of='all' if the names mean something else (for a recipe: split_of)",
            )
            table = table.keep(self._named(table, names, "train"))
        hashes = group_hashes(table, self.by)
        is_val = fractions(hashes) < self.val_fraction
        if 0 < self.val_fraction < 1 and self.by is None and is_val.sum() in (0, len(table)):
            groups = len(np.unique(hashes))
            self.require(
                groups == len(table) or len(table) * min(self.val_fraction, 1 - self.val_fraction) < 10,
                f"the {len(table):,} samples of {table.origin_name()} come from only {groups:,} files or groups, which "
                "all fall on one side. Change val_fraction, or split them `by` another column (for a recipe: split_by)",
            )
        if table.has(TRAIN_ONLY):
            is_fixed = np.asarray(table.column(TRAIN_ONLY).fill_null(False))
            is_val &= ~is_fixed
            if table.has(WEIGHT):
                weights = np.asarray(table.stored(WEIGHT))
                share = 1 - weights[is_val].sum() / (weights[~is_fixed].sum() or 1)
                table = table.with_column(WEIGHT, pa.array(np.where(is_fixed, weights * share, weights)))
        return table.keep(~is_val if side == "train" else is_val)

    def _named(self, table: Table, names: pa.Array, side: str) -> Mask:
        found = set(pc.unique(names).to_pylist())
        self.require(
            found & {"val", "test"},
            f"{table.origin_name()} has no predefined val or test split. Give val_fraction, and the same one for both "
            "sides, or leave the split out to use all samples",
        )
        if side == "train":  # beside a test split, the samples without a name are the ones to train on
            self.require(
                not {"train", None} <= found,
                f"{_described(table, names)}. Move or filter out those without a split, or give val_fraction with "
                "of='all' if those names mean something else (for a recipe: split_of)",
            )
            names, found = names.fill_null("train"), {name or "train" for name in found}
        self.require(
            side in found,
            f"{_described(table, names)}. Name one of those splits, or give val_fraction with of='train' on both sides",
        )
        return np.asarray(pc.equal(names, side).fill_null(False))


def _described(table: Table, names: pa.Array) -> str:
    parts = []
    for name in pc.unique(names).to_pylist():
        rows = pc.indices_nonzero(names.is_null() if name is None else pc.equal(names, name))
        example = table.key(rows[0].as_py())
        parts.append(f"{len(rows):,} samples in {name or 'no split'} (such as {example})")
    return f"{table.origin_name()} has {' and '.join(parts)}"
