"""The stage that gives a sample alternatives, which a loader picks from and `precompute` encodes."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ...core.columns import items_in
from ...core.rows import WHOLE, Rows
from ...core.stage import Declaration, VariantsStage
from ...core.table import CHUNK, Table
from ...core.variants import Axis, pick_variants
from ...errors import SampleError
from ...order.hashing import Ints


@dataclass(frozen=True)
class Variants(VariantsStage):
    """Give each sample alternatives. A loader picks one at each visit, and `precompute` encodes them all.

        pipe.variants({"flip": [False, True]}).load_image("path", flip="flip")
        pipe.variants("captions", to="caption")
        pipe.variants(4).load_image("path", size=512, crop="random")

    Args:
        options: a mapping from new columns to their values; the name of a table column that holds lists, whose items
            other than None are the alternatives; or a number of draws of the random stages that follow
        to: the field for a list's item, which replaces the list, or for the number of a draw, from 0

    Several columns and several stages multiply. Variants do not lengthen an epoch, and they share their sample's
    bucket, so table stages and `batch(by=...)` cannot read their columns. After `variants(4)` a sample has the same
    four draws in every epoch, live or cached. `dropout`, `sample_latent`, `stratified` and your own functions still
    draw at each visit of a loader, and `precompute` stores four draws of such a function.
    """

    options: Mapping[str, Sequence[Any]] | int | str
    to: str | None = None

    def __post_init__(self) -> None:
        if isinstance(self.options, str) and self.options.isdecimal():  # from a command line
            object.__setattr__(self, "options", int(self.options))
        if isinstance(self.options, Mapping):
            self.require(self.options and all(self.options.values()), "give each column a list of at least one value")
            self.require(self.to is None, "a mapping names its columns itself, so leave `to` out")
        self.require(not isinstance(self.options, int) or self.options > 0, "the number of draws starts at 1")

    def _columns(self) -> list[str]:
        if isinstance(self.options, Mapping):
            return list(self.options)
        return [self.to] if self.to else [self.options] * isinstance(self.options, str)  # type: ignore[list-item]

    def declare(self) -> Declaration:
        return Declaration([self.options] if isinstance(self.options, str) else [], self._columns(), branches=True)

    def noise_key(self) -> Sequence[str]:
        return [self.stage_name(), *self._columns()]

    def axes(self, occurrence: int) -> list[Axis]:
        return [Axis(name, isinstance(self.options, int)) for name in self._columns() or [f"__draw_{occurrence}__"]]

    def counts(self, axis: str, table: Table, rows: Ints) -> Ints:
        if isinstance(self.options, str):
            self.require(
                self.options in table.names,
                f"the table has no column {self.options!r}, only {table.names}. Variants are counted before any "
                "file is loaded; to pick from a list that a stage loads, use choose",
            )
            parts = (table.values(self.options, rows[start : start + CHUNK]) for start in range(0, len(rows), CHUNK))
            # A sample with an empty list has one variant, which fails when it is made.
            return np.fromiter((len(_items(value)) or 1 for part in parts for value in part), np.int64, len(rows))
        return np.full(len(rows), self.options if isinstance(self.options, int) else len(self.options[axis]))

    def values(self, axis: str, table: Table, rows: Ints, indices: Ints) -> list[Any]:
        if isinstance(self.options, str):
            lists = (_items(value) or [None] for value in table.values(self.options, rows))
            return [items[index] for items, index in zip(lists, indices.tolist(), strict=True)]
        options = range(self.options) if isinstance(self.options, int) else self.options[axis]
        return [options[index] for index in indices.tolist()]

    def run(self, rows: Rows) -> None:
        self.require(WHOLE not in rows.columns, "the sample is no longer a dict here, so move this stage earlier")
        for name, is_draws in self.axes(rows.occurrence):
            counts = self.counts(name, rows.table, rows.picks.rows).tolist()
            indices = pick_variants(rows, name, counts)
            if isinstance(self.options, Mapping):
                rows[name] = [copy.deepcopy(self.options[name][index]) for index in indices]
            elif isinstance(self.options, str):
                lists = self._take_lists(rows, self.options, counts)
                rows[name] = [items[index] for items, index in zip(lists, indices, strict=True)]
            elif self.to:
                rows[name] = indices
            rows.picks = replace(rows.picks, picked={**rows.picks.picked, name: np.array(indices)})
            rows.repeats_draws |= is_draws

    def _take_lists(self, rows: Rows, name: str, counts: list[int]) -> list[Sequence[Any]]:
        lists = [_items(value) for value in rows[name]]
        if not all(lists):
            raise SampleError(f"{name!r} has no item. Add one, or filter such samples out.", kind="missing_key")
        self.require(
            list(map(len, lists)) == counts,
            f"an earlier stage has changed the length of {name!r}, which is counted in the table. Move this stage "
            "before that one, or make the list with derive",
        )
        del rows.columns[name]
        return lists


def _items(cell: Any) -> Sequence[Any]:
    return [item for item in items_in(cell) if item is not None]
