"""Leaving out what a check reported."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...core.context import TableContext
from ...core.stage import TableStage
from ...core.table import NAME, TEXT, Mask, Table
from ...errors import warn
from ...formats.report import read_report
from ...storage import Storage, paths


@dataclass(frozen=True)
class Exclude(TableStage):
    """Leave out samples that are known to be bad.

        pipe.exclude("bad.jsonl")

    Args:
        report: a report of `latentpipes check`, or a file that lists keys

    Earlier stages no longer refuse those samples. The key of a shard stands for all of its rows. Of a key that is
    reported only as a duplicate, the first sample stays.
    """

    report: paths.PathLike

    is_repeatable = True

    def excused(self, storage: Storage, source: int) -> list[dict[str, Any]]:
        return [line for line in read_report(storage, self.report) if line.get("source") in (None, source)]

    def apply(self, table: Table, context: TableContext) -> Table:
        lines = self.excused(context.storage, context.source)
        entries = [(line["key"], line.get("kind") == "duplicate") for line in lines if line["key"]]
        out = _with_keys(table, [key for key, is_repeat in entries if not is_repeat])
        repeated = np.flatnonzero(_with_keys(table, [key for key, is_repeat in entries if is_repeat]))
        _, firsts = np.unique(np.array(table.keys(repeated), str), return_index=True)
        out[np.delete(repeated, firsts)] = True
        if out.any() or context.forgiven:
            earlier = f" Faults at start that it excuses: {len(context.forgiven):,}." if context.forgiven else ""
            warn(f"Left out {out.sum():,} samples of {table.where_from()} that {self.describe()} names.{earlier}")
            context.forgiven.clear()
        return table.keep(~out)


def _with_keys(table: Table, keys: list[str]) -> Mask:
    rows = table.row_numbers()
    if rows is None:
        found = pc.is_in(table.text(NAME), pa.array(keys, TEXT))
        mask: Mask = found.to_numpy(zero_copy_only=False).copy()
        return mask
    codes, names = table.codes(NAME)
    places = {name: code for code, name in enumerate(names)}
    split = [key.rpartition("#") for key in keys]
    pairs = [places[name] << 40 | int(row) for name, _, row in split if name in places and row.isdecimal()]
    whole = np.isin(codes, [places[key] for key in keys if key in places])
    return whole | np.isin(codes.astype(np.int64) << 40 | rows, pairs)
